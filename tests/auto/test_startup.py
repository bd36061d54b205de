"""Imports, variables and forks, each in a new process."""

import os
import socket
import subprocess
import sys
from pathlib import Path

from tests.support import run_python
from tripwatch.control.folder import service_names

_PROGRAM = """
import sys, requests, tripwatch
requests.get(sys.argv[1])
print(hasattr(requests.Session.send, "opentelemetry_instrumentation_requests_applied"))
print(*(each.snapshot().mode for each in tripwatch.breakers()))
"""


def launch(web, **variables):
    """The mode of each breaker, and the log, of a program under `opentelemetry-instrument`."""
    launcher = Path(sys.executable).with_name("opentelemetry-instrument")
    slow = "grpc_client,grpc_server,grpc_aio_client,grpc_aio_server,httpx,httpx2,aiohttp-client"
    variables["OTEL_PYTHON_DISABLED_INSTRUMENTATIONS"] = f"{slow},botocore,aiobotocore"
    done = subprocess.run(
        [launcher, sys.executable, "-c", _PROGRAM, web.url],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=90,
    )
    assert done.returncode == 0, done.stderr
    others_are_loaded, modes = done.stdout.splitlines()
    assert others_are_loaded == "True"
    return modes, done.stderr


def test_without_the_variable_nothing_happens(web, tmp_path):
    assert launch(web, TRIPWATCH_RUN_DIR=str(tmp_path), OTEL_SERVICE_NAME="shop") == ("", "")
    assert not list(tmp_path.iterdir())


def test_services_with_no_name_are_told_apart_by_their_folders(web, tmp_path, monkeypatch):
    monkeypatch.setenv("TRIPWATCH_RUN_DIR", str(tmp_path / "run"))
    for name in ("billing", "shop"):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        launch(web, TRIPWATCH_AUTO="shadow")
    assert service_names() == ["unknown_service:billing", "unknown_service:shop"]


def test_a_bad_mode_is_logged(web):
    modes, log = launch(web, TRIPWATCH_AUTO="yes")
    assert not modes and "TRIPWATCH_AUTO='yes' is neither shadow nor enforce" in log


def test_a_missing_file_and_a_bad_port_do_not_stop_the_service(web):
    variables = {"TRIPWATCH_CONFIG": "missing.toml", "TRIPWATCH_PROMETHEUS_PORT": "http"}
    modes, log = launch(web, TRIPWATCH_AUTO=" Enforce ", **variables)
    assert modes == "normal"
    assert "missing.toml: No such file" in log and "'http' is not a port" in log


def test_a_bad_file_and_a_taken_port_do_not_stop_the_service(web, settings):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        modes, log = launch(
            web,
            TRIPWATCH_AUTO="shadow",
            TRIPWATCH_CONFIG=str(settings("[defaults]\nshadow = no")),
            TRIPWATCH_PROMETHEUS_PORT=str(taken.getsockname()[1]),
        )
    assert modes == "shadow" and "is not TOML" in log and "cannot serve metrics" in log


def test_it_imports_no_client_and_guards_those_that_come_later(web, rpc):
    program = """
        import sys

        sys.modules["opentelemetry.instrumentation"] = None  # The extra is not needed.
        import tripwatch

        def loaded():
            clients = {"grpc", "httpx", "httpx2", "requests", "urllib3", "aiohttp", "botocore"}
            return clients & sys.modules.keys()

        tripwatch.instrument()
        assert not loaded()
        from httpx2 import get
        from grpc import insecure_channel

        get(sys.argv[1], verify=False)
        insecure_channel(sys.argv[2]).unary_unary("/test.Shop/unary_unary")(b"succeed")
        assert loaded() == {"httpx2", "grpc"}
        import tripwatch.http.requests, requests  # Here it is the adapter that imports the client.

        requests.get(sys.argv[1])
        assert [each.snapshot().calls["success"] for each in tripwatch.breakers()] == [2, 1]

        tripwatch.uninstrument()
        import httpx

        assert not hasattr(httpx.HTTPTransport.handle_request, "__wrapped__")
    """
    assert not run_python(program, web.url, rpc.target).stderr


def test_httpx2_under_the_name_of_httpx_counts_once(web):
    program = """
        import sys, tripwatch, httpx2

        httpx2.alias_httpx()
        tripwatch.instrument()
        import httpx

        httpx.get(sys.argv[1], verify=False)
        assert [each.snapshot().calls["success"] for each in tripwatch.breakers()] == [1]
    """
    assert not run_python(program, web.url).stderr


def test_a_crawler_holds_a_bounded_number_of_circuits(web):
    program = """
        import gc, sys, httpx, tripwatch

        tripwatch.instrument()
        with httpx.Client(proxy=sys.argv[1], verify=False) as client:
            for number in range(400):
                client.get(f"http://host-{number}.invalid/")
        gc.collect()
        print(len(tripwatch.breakers()))
    """
    assert run_python(program, web.url).stdout == "256\n"
