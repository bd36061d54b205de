"""A fault of ours is logged, and the client goes on as if it were not guarded."""

import re
import tomllib
from pathlib import Path

import pytest
import requests
from requests.adapters import HTTPAdapter

import tripwatch
from tests.auto.clients import CLIENTS, breaker_of, counted
from tests.auto.test_clients import outcome_of
from tests.support import boom
from tripwatch import Permit
from tripwatch.auto import patches, state
from tripwatch.telemetry.emitter import Emitter


@pytest.fixture
def records(signals, monkeypatch):
    # A new emitter has not logged a fault in the last minute.
    monkeypatch.setattr(state, "_emitter", Emitter(tripwatch.Telemetry(), {}))
    return lambda: [record["circuit_breaker.reason"] for record in signals.logs]


def break_(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: boom(ZeroDivisionError()))


def test_a_fault_before_the_request(server, call, records, monkeypatch):
    bare = call()
    tripwatch.instrument(shadow=False)
    break_(monkeypatch, tripwatch.CircuitBreaker, "admit")
    assert call() == call() == bare
    assert len(server.calls) == 3 and records() == ["automatic guarding raised"]


# An asyncio gRPC call is judged while its caller awaits it, when the patch has already returned.
@pytest.mark.parametrize("kind", sorted(CLIENTS.keys() - {"grpc-async"}))
@pytest.mark.parametrize("fails", [False, True])
def test_a_fault_after_the_request(server, call, fails, monkeypatch):
    if fails:
        server.fails()
    bare = outcome_of(call)
    tripwatch.instrument(shadow=False)
    break_(monkeypatch, Permit, "set_attributes")
    assert outcome_of(call) == bare and len(server.calls) == 2


def test_a_fault_while_judging_an_error_leaves_the_error(web, records, monkeypatch):
    tripwatch.instrument()
    break_(monkeypatch, Permit, "record_error")
    web.does(lambda handler: handler.hang_up())
    with pytest.raises(requests.ConnectionError):
        requests.get(web.url)
    assert len(web.calls) == 1 and records() == ["automatic guarding raised"]


def test_a_library_that_cannot_be_patched_is_left_whole(web, rpc, records, monkeypatch):
    send = HTTPAdapter.send
    monkeypatch.setitem(patches.PATCHES["requests"], "adapters.HTTPAdapter.gone", None)
    tripwatch.instrument()
    assert HTTPAdapter.send is send and records() == ["automatic guarding raised"]


@pytest.mark.parametrize("version", ["2.31.0", "3.0.0a1"])
def test_an_unsuitable_version_is_named_and_left_alone(web, records, version, monkeypatch):
    monkeypatch.setattr(requests, "__version__", version)
    tripwatch.instrument()
    assert requests.get(web.url).ok and breaker_of(web) is None
    assert records() == [
        f"requests is not guarded: it needs requests>=2.32.2,<3, and {version} is installed"
    ]


def test_the_suitable_versions_are_those_of_the_extras():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    for module, packages in patches.VERSIONS.items():
        extra = project["optional-dependencies"][module.partition(".")[0]]
        declared = [re.fullmatch(r"(\w+)>=(.*),<(.*)", each).groups() for each in extra]
        assert packages == {
            name: tuple(tuple(map(int, bound.split("."))) for bound in bounds)
            for name, *bounds in declared
        }


def test_a_patch_that_another_library_has_wrapped_stops_and_never_counts_twice(web):
    original = HTTPAdapter.send
    tripwatch.instrument()
    ours = HTTPAdapter.send
    HTTPAdapter.send = theirs = lambda *args, **kwargs: ours(*args, **kwargs)
    try:
        tripwatch.uninstrument()
        requests.get(web.url)
        assert HTTPAdapter.send is theirs and breaker_of(web) is None
        tripwatch.instrument()
        requests.get(web.url)
        assert counted(web) == {"success": 1}
    finally:
        tripwatch.uninstrument()
        HTTPAdapter.send = original
