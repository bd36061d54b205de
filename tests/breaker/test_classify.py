import asyncio
import urllib.error
from contextlib import suppress

import aiohttp
import grpc
import httpx
import pytest
import requests

from tests.support import boom, counts, fail
from tripwatch import CircuitBreaker, CircuitOpenError, State


def httpx_error(status):
    return httpx.HTTPStatusError("", request=None, response=httpx.Response(status))


def requests_error(status):
    response = requests.Response()
    response.status_code = status
    return requests.HTTPError(response=response)


def aiohttp_error(status):
    return aiohttp.ClientResponseError(None, (), status=status)


def urllib_error(status):
    return urllib.error.HTTPError("", status, "", None, None)


def outcome_of(breaker, error):
    with pytest.raises(type(error)):
        breaker.call(boom, error)
    [outcome] = counts(breaker)
    return outcome


@pytest.mark.parametrize("make", [httpx_error, requests_error, aiohttp_error, urllib_error])
@pytest.mark.parametrize(
    ("status", "outcome"),
    [(404, "success"), (501, "success"), (429, "failure"), (500, "failure"), (503, "failure")],
)
def test_an_http_error_is_judged_by_its_status(make_breaker, make, status, outcome):
    assert outcome_of(make_breaker(), make(status)) == outcome


@pytest.mark.parametrize(
    ("code", "outcome"),
    [("NOT_FOUND", "success"), ("UNAVAILABLE", "failure"), ("DEADLINE_EXCEEDED", "failure")],
)
def test_a_grpc_error_is_judged_by_its_status(make_breaker, code, outcome):
    error = grpc.aio.AioRpcError(grpc.StatusCode[code], grpc.aio.Metadata(), grpc.aio.Metadata())
    assert outcome_of(make_breaker(), error) == outcome


def test_a_grpc_error_without_a_status_is_a_failure(make_breaker):
    assert outcome_of(make_breaker(), grpc.RpcError()) == "failure"


def test_a_hundred_not_founds_leave_the_defaults_closed():
    breaker = CircuitBreaker("b")
    for _ in range(100):
        with suppress(httpx.HTTPError):
            breaker(boom)(httpx_error(404))
    assert counts(breaker) == {"success": 100}


def test_ignore_is_checked_first(make_breaker):
    breaker = make_breaker(failure_on=(OSError, KeyError), ignore=LookupError)
    assert outcome_of(breaker, KeyError()) == "ignored"


@pytest.mark.parametrize("wrap", [lambda error: error, lambda error: ExceptionGroup("", [error])])
def test_another_breakers_rejection_is_ignored(make_breaker, wrap):
    assert outcome_of(make_breaker(), wrap(CircuitOpenError("b", State.OPEN, ""))) == "ignored"


def test_a_result_that_failure_if_condemns_is_still_returned(make_breaker):
    breaker = make_breaker(failure_if=lambda result: result < 0)
    assert [breaker.call(int, number) for number in (1, -1, -2, -3)] == [1, -1, -2, -3]
    assert breaker.state == "open"


async def cancel_after(breaker, clock, seconds, meanwhile=lambda: None):
    task = asyncio.create_task(breaker.acall(asyncio.Event().wait))
    await asyncio.sleep(0)
    clock.advance(seconds)
    meanwhile()
    task.cancel()
    with suppress(asyncio.CancelledError):
        await task


async def test_young_cancelled_calls_do_not_break_a_run_of_failures(make_breaker, clock):
    breaker = make_breaker()
    fail(breaker, 2)
    for _ in range(10):
        await cancel_after(breaker, clock, 0.01)
    assert breaker.state == "closed"
    fail(breaker)
    assert breaker.state == "open"


@pytest.mark.parametrize("healthy_calls", [0, 50])
async def test_a_hung_dependency_under_an_outer_timeout_trips_the_defaults(clock, healthy_calls):
    breaker = CircuitBreaker("b", clock=clock)
    for _ in range(healthy_calls):
        breaker.call(clock.advance, 0.2)

    @breaker
    async def hang():
        clock.advance(0.5)
        await asyncio.Event().wait()

    for _ in range(8):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(hang(), 0.005)
    assert (breaker.state, counts(breaker)["timeout"]) == ("open", 8)


async def test_hedged_requests_leave_the_defaults_closed(clock):
    breaker = CircuitBreaker("b", clock=clock)
    for _ in range(30):
        await cancel_after(breaker, clock, 1, lambda: breaker.call(clock.advance, 0.02))
    assert counts(breaker) == {"success": 30, "ignored": 30}


@pytest.mark.parametrize(("seconds", "outcome"), [(1.9, "ignored"), (2.1, "timeout")])
async def test_slow_after_decides_what_a_cancellation_was(make_breaker, clock, seconds, outcome):
    breaker = make_breaker(slow_after=2)
    await cancel_after(breaker, clock, seconds)
    assert counts(breaker) == {outcome: 1}


@pytest.mark.parametrize(
    ("options", "outcome"),
    [
        ({"ignore": asyncio.CancelledError}, "ignored"),
        ({"failure_on": (OSError, asyncio.CancelledError)}, "failure"),
        ({"failure_on": BaseException}, "timeout"),
        ({"ignore": lambda error: error.errno == 2}, "timeout"),
    ],
)
async def test_a_cancellation_matches_only_by_its_class(make_breaker, clock, options, outcome):
    breaker = make_breaker(**options)
    await cancel_after(breaker, clock, 5)
    assert counts(breaker) == {outcome: 1}
