import os
import socket

import pytest

import tripwatch
from tests.auto.clients import CLIENTS
from tests.grpc.server import Server as BaseGrpcServer
from tests.http.server import Server as BaseHttpServer


class HttpServer(BaseHttpServer):
    calls = property(lambda self: self.peers)
    circuit = property(lambda self: f"http/127.0.0.1:{self.port}")

    def replies(self, *args):
        def read_body(handler):
            handler.rfile.read(int(handler.headers.get("Content-Length", 0)))

        self.does(read_body, lambda handler: handler.reply(*args))

    def fails(self):
        self.replies(503, b"")

    def hangs_for(self, seconds):
        self.does(lambda handler: self.released.wait(seconds), lambda handler: handler.reply())


class GrpcServer(BaseGrpcServer):
    request = b"succeed"
    circuit = property(lambda self: f"grpc/{self.target}/test.Shop")

    def fails(self):
        self.request = b"fail"

    def hangs_for(self, seconds):
        self.during = lambda: self.calls[-1].ended.wait(seconds)


@pytest.fixture(autouse=True)
def _isolated(monkeypatch):
    """No variable of the developer's may point a client or an exporter at a real address."""
    for name in list(os.environ):
        is_read = name.startswith(("OTEL_", "TRIPWATCH_", "AWS_", "AZURE_", "GOOGLE_", "OPENAI_"))
        if (is_read and name != "TRIPWATCH_RUN_DIR") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, os.devnull)
    for signal in ("TRACES", "METRICS", "LOGS"):
        monkeypatch.setenv(f"OTEL_{signal}_EXPORTER", "none")
    resolve = socket.getaddrinfo

    def resolve_loopback(host, *args, **kwargs):
        assert host in ("127.0.0.1", b"127.0.0.1"), f"a test tried to reach {host}"
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback)
    yield
    tripwatch.uninstrument()


@pytest.fixture
def web():
    with HttpServer() as server:
        yield server


@pytest.fixture
def rpc():
    with GrpcServer() as server:
        yield server


@pytest.fixture(params=CLIENTS)
def kind(request):
    return request.param


@pytest.fixture
def server(kind, request):
    return request.getfixturevalue("rpc" if kind.startswith("grpc") else "web")


@pytest.fixture
def call(kind, server):
    return lambda: CLIENTS[kind](server)


@pytest.fixture
def settings(tmp_path):
    def write(text):
        (path := tmp_path / "breakers.toml").write_text(text)
        return path

    return write
