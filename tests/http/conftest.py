import os
import socket
import ssl
from functools import cache

import boto3
import pytest
from botocore.config import Config

from tests.http.clients import CLIENTS, clients_of
from tests.http.providers import aws_variables
from tests.http.server import Server


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture(autouse=True)
def no_certificates(monkeypatch):
    """No server here has a certificate, and loading the usual ones is most of a client's cost."""
    monkeypatch.setattr(ssl.SSLContext, "load_verify_locations", lambda *args, **kwargs: None)
    monkeypatch.setattr(ssl.SSLContext, "set_default_verify_paths", lambda self: None)


@pytest.fixture
def server():
    with Server() as running:
        yield running


@pytest.fixture
def dead_url():
    """A port that is ours, so no other test takes it, and on which nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}/"


@pytest.fixture
def unreachable_url():
    """A port whose queue of connections is full, so that connecting to it hangs."""
    with (
        socket.create_server(("127.0.0.1", 0), backlog=0) as listener,
        socket.create_connection(listener.getsockname()),
    ):
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/"


@pytest.fixture
def aws_environment(monkeypatch, server):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in aws_variables(server.url).items():
        monkeypatch.setenv(name, value)


# A session keeps the service models that it has loaded, which is most of the cost of a client.
aws_session = cache(boto3.Session)


@pytest.fixture
def aws_client(aws_environment, server):
    def aws_client(service, url=server.url, **options):
        config = Config(**{"retries": {"total_max_attempts": 1}} | options)
        return aws_session().client(service, endpoint_url=url, config=config)

    return aws_client


@pytest.fixture(params=CLIENTS)
async def client_for(request):
    async with clients_of(request.param) as client_for:
        yield client_for
