"""The command, run as a newcomer would run it."""

import os
import re
import select
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from xml.etree import ElementTree

import grpc
import httpx
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.grafana.receiver import receiving
from tests.support import free_port
from tripwatch.demo import inventory_pb2
from tripwatch.demo.service import SERVICE, Inventory, InventoryStub

EXTRAS = ("opentelemetry.exporter", "prometheus_client", "httpx", "requests", "aiohttp", "redis")
WITHOUT_EXTRAS = f"sys.modules.update(dict.fromkeys({(*EXTRAS, 'pika')}))"


@contextmanager
def demo(*arguments, first="pass", env=(), stdout=subprocess.PIPE):
    code = f"import sys; {first}; from tripwatch.cli import main; sys.exit(main())"
    with subprocess.Popen(
        [sys.executable, "-c", code, "demo", *map(str, arguments)],
        env={"PYTHONPATH": os.pathsep.join(sys.path), "LC_ALL": "C.UTF-8", **dict(env)},
        stdin=subprocess.DEVNULL,
        stdout=stdout,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def finish(process, stop=None):
    if stop:
        process.send_signal(stop)
    output, errors = process.communicate(timeout=60)
    assert (process.returncode, errors) == (0, "")
    return output


def read_until(process, words):
    assert any(words in line for line in process.stdout), process.stderr.read()


@pytest.fixture
def collector():
    with receiving() as server:
        yield server


@pytest.fixture(scope="module")
def long_run_on_a_terminal():
    """It goes on in the background, since it mostly waits."""
    with ThreadPoolExecutor(1) as background:
        yield background.submit(on_a_terminal, duration=12, columns=80)


@pytest.mark.usefixtures("long_run_on_a_terminal")
def test_a_plain_install_shows_the_whole_story(collector, tmp_path):
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url,
        "OTEL_TRACES_SAMPLER": "always_off",
        "http_proxy": collector.url,
    }
    picture = tmp_path / "demo.svg"
    with demo("--duration", 14, "--svg", picture, first=WITHOUT_EXTRAS, env=env) as process:
        output = finish(process)

    assert output.isascii() and "\x1b" not in output
    acts = re.findall(r"The server \w+ (\w+)\.", output)
    assert acts == [
        "healthy",
        *("failing", "recovered", "slow", "recovered", "overloaded", "recovered"),
        "flaky",
    ]
    assert " warn " not in output.partition("is flaky")[2]
    for circuit in ("stock", "feed", "prices"):
        trip, recovery = rf"warn {circuit} +closed -> open", rf"{circuit} +half-open -> closed"
        assert re.search(rf"{trip}[^\n]*Unavailable.*{recovery}", output, re.S | re.I)
        assert re.search(rf"{trip}[^\n]*slower than.*{recovery}", output, re.S)
        throttling = rf"warn {circuit} +closed -> throttled.*{circuit} +throttled -> closed"
        assert re.search(rf"is overloaded.*{throttling}", output, re.S)
        [row] = re.findall(rf"^{circuit} .* closed +([\d ]+)$", output, re.M)
        *outcomes, cached = map(int, row.split())
        assert all(outcomes)
        assert bool(cached) == (circuit == "prices")
    [trip_span] = re.findall(r"state_change prices .*\n +span (\w{16})", output)
    assert re.search(rf"call prices .* rejected\n.*links to span {trip_span}\n.*LastGood", output)
    assert trip_span in "".join(ElementTree.parse(picture).getroot().itertext())
    assert not collector.posts, "a first look must send nothing anywhere"


def on_a_terminal(duration, columns):
    """What is shown before and after the screen is given back."""
    ours, theirs = os.openpty()
    env, shown = {"TERM": "xterm", "COLUMNS": str(columns), "LINES": "24"}, b""
    with demo("--duration", duration, env=env, stdout=theirs) as process:
        os.close(theirs)
        with suppress(OSError):  # How Linux says that the other side has gone.
            while select.select([ours], [], [], 60)[0] and (chunk := os.read(ours, 65536)):
                shown += chunk
        os.close(ours)
        finish(process)
    return shown.decode().split("\x1b[?1049l")


def test_a_narrow_terminal_is_shown_where_a_line_was_cut():
    _, ending = on_a_terminal(duration=2, columns=40)
    assert re.search(r"circuit +guards a.*…", ending)


def test_a_terminal_gets_a_live_timeline_that_fits_and_is_given_back(long_run_on_a_terminal):
    live, ending = long_run_on_a_terminal.result()
    assert "\x1b[?25h" in live[-20:] + ending, "the cursor is still hidden"
    live, ending = (re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]|\r", "", part) for part in (live, ending))
    assert len(set(re.findall(r"^stock +([▁▃▆]+)", live, re.M))) > 10
    assert "State changes" in live
    assert re.search(r"^prices +▁+[▆▃]+▁+[▆▃]+▁.*\n calls +•.*x.*c.*•.*~.*c.*•", ending, re.M)
    assert "links to span" in ending
    assert "…" not in live + ending
    assert max(map(len, ending.splitlines())) == 80


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_ends_it_cleanly_with_the_totals_so_far(stop):
    with demo("--duration", 600) as process:
        read_until(process, "healthy")
        assert re.search(r"^stock .* closed", finish(process, stop), re.M)


def test_a_reader_that_leaves_ends_it_quietly():
    with demo("--duration", 2, "--loop") as process:
        read_until(process, "healthy")
        process.stdout.close()
        assert (process.wait(60), process.stderr.read()) == (0, "")


def test_a_loop_repeats_and_exports(collector):
    port, env = free_port(), {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url}
    with demo("--loop", "--duration", 3, "--prometheus-port", port, env=env) as process:
        read_until(process, "closed -> open")
        read_until(process, "The server is healthy")
        metrics = httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text
        finish(process, signal.SIGINT)

    assert re.search(r'^circuit_breaker_calls_total\{.*"feed".*"rejected".*\} [1-9]', metrics, re.M)
    assert {post.path for post in collector.posts} == {"/v1/traces", "/v1/metrics", "/v1/logs"}
    assert "circuit_breaker.state_change stock" in {
        span.name
        for post in collector.posts
        if post.path == "/v1/traces"
        for resource in ExportTraceServiceRequest.FromString(post.body).resource_spans
        for scope in resource.scope_spans
        for span in scope.spans
    }


def test_what_cannot_be_done_is_said_in_a_line(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for arguments, first, words in [
            (("--duration", "nan"), "pass", "not seconds from 2 to 600"),
            (
                ("--prometheus-port", port, "--svg", tmp_path / "a.svg"),
                "pass",
                f"cannot serve metrics on 127.0.0.1:{port}",
            ),
            (("--prometheus-port", port), WITHOUT_EXTRAS, "tripwatch[prometheus]"),
            (("--svg", tmp_path / "no" / "demo.svg"), "pass", "No such file"),
        ]:
            with demo(*arguments, first=first) as process:
                output, errors = process.communicate(timeout=60)
            assert process.returncode and not output
            assert words in errors and "Traceback" not in errors
    assert not list(tmp_path.iterdir())


def test_the_server_and_the_stub_follow_the_proto_file():
    service = inventory_pb2.DESCRIPTOR.services_by_name["Inventory"]
    with Inventory(time_scale=0).serving() as target, grpc.insecure_channel(target) as channel:
        stub = InventoryStub(channel)
        assert (SERVICE, vars(stub).keys()) == (service.full_name, set(service.methods_by_name))
        for method in service.methods:
            answer = getattr(stub, method.name)(inventory_pb2.Item(sku="tea"))
            answer = next(answer) if method.server_streaming else answer
            assert method.output_type == answer.DESCRIPTOR
