import asyncio
import itertools
import sqlite3
import urllib.error
from contextlib import suppress
from types import SimpleNamespace

import aiohttp
import grpc
import httpx
import pytest
import requests
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import boom, counts, fail, run_python
from tripwatch import CircuitBreaker, CircuitOpenError, ConsecutiveFailures, RejectedError, State
from tripwatch.breaker.classify import (
    MAX_CHAINS,
    MAX_DEPTH,
    as_test,
    find_rejection,
    judge_error,
    recognise,
    selects,
)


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


def test_a_result_that_failure_if_selects_is_still_returned(make_breaker):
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


# Causes and groups


def chain(*errors):
    """The first error, raised from the second, and so on."""
    for error, cause in itertools.pairwise(errors):
        error.__cause__ = cause
    return errors[0]


def group(*errors):
    return BaseExceptionGroup("", errors)


def rejection():
    return CircuitOpenError("inner", State.OPEN, "")


def no():
    return httpx_error(404)


def throttle(wait):
    error = Exception()
    error.response = SimpleNamespace(status_code=429, headers={"Retry-After": wait})
    return error


def in_a_handler_of(handled, error):
    error.__context__ = handled
    return error


class NotFound(Exception):
    pass


class Duplicate(sqlite3.IntegrityError):
    pass


class IntegrityError(Exception):
    """It has the name of a driver's error, and nothing else."""


class Gone(ConnectionError):
    status = 410


def is_not_not_found(error):
    return not isinstance(error, NotFound)


CONNECTIONS = {"failure_on": ConnectionError}


@pytest.mark.parametrize(
    ("error", "options", "outcome"),
    [
        (chain(NotFound(), no()), {}, "success"),
        (chain(NotFound(), KeyError()), {}, "failure"),
        (in_a_handler_of(no(), AttributeError()), {}, "failure"),
        (in_a_handler_of(rejection(), AttributeError()), {}, "failure"),
        (chain(no(), ConnectionError()), {}, "success"),
        (chain(httpx_error(503), no()), {}, "failure"),
        (chain(TimeoutError(), no()), {}, "failure"),
        (Duplicate(), {}, "success"),
        (Gone(), {}, "success"),
        (IntegrityError(), {}, "failure"),
        (chain(ValueError(), rejection()), {}, "ignored"),
        (chain(httpx_error(503), rejection()), {}, "ignored"),
        (chain(no(), rejection()), {}, "ignored"),
        (chain(ValueError(), rejection()), {"failure_on": Exception}, "ignored"),
        (chain(ValueError(), group(rejection(), rejection())), {}, "ignored"),
        (group(no(), group(no())), {}, "success"),
        (group(no(), rejection()), {}, "success"),
        (group(no(), rejection(), group(ValueError())), {}, "failure"),
        (group(asyncio.CancelledError(), ConnectionError()), {}, "failure"),
        (group(KeyboardInterrupt(), rejection()), {}, "ignored"),
        (group(ValueError(), ConnectionError()), CONNECTIONS, "failure"),
        (group(ValueError(), httpx_error(503)), CONNECTIONS, "success"),
        (chain(ValueError(), group(chain(KeyError(), ConnectionError()))), CONNECTIONS, "failure"),
        (chain(httpx_error(503), ConnectionError()), CONNECTIONS, "failure"),
        (chain(no(), ConnectionError()), CONNECTIONS, "success"),
        (no(), {"failure_on": httpx.HTTPError}, "failure"),
        (group(no()), {"failure_on": ExceptionGroup}, "failure"),
        (
            chain(TimeoutError(), asyncio.CancelledError()),
            {"failure_on": asyncio.CancelledError},
            "success",
        ),
        (chain(NotFound(), KeyError()), {"failure_on": is_not_not_found}, "success"),
        (group(NotFound(), NotFound()), {"failure_on": is_not_not_found}, "success"),
        (group(NotFound(), KeyError()), {"failure_on": is_not_not_found}, "failure"),
        (group(KeyError(), group(KeyError())), {"ignore": KeyError}, "ignored"),
        (group(KeyError(), ValueError()), {"ignore": KeyError}, "failure"),
        (group(KeyError()), {"ignore": lambda error: type(error) is KeyError}, "ignored"),
        (group(KeyError()), {"ignore": ExceptionGroup}, "ignored"),
        (chain(ValueError(), KeyError()), {"ignore": KeyError}, "failure"),
        (chain(ValueError(), group(KeyError())), {"ignore": KeyError}, "failure"),
    ],
)
def test_causes_and_groups(make_breaker, error, options, outcome):
    assert outcome_of(make_breaker(**options), error) == outcome


@pytest.mark.parametrize(
    ("error", "name"),
    [
        (group(no(), group(ConnectionResetError())), "ConnectionResetError"),
        (group(KeyError()), "KeyError"),
        (chain(ValueError(), httpx_error(503)), "503"),
        (chain(ValueError(), ConnectionResetError()), "ConnectionResetError"),
        (chain(RuntimeError(), KeyError()), "KeyError"),
        (chain(ValueError(), KeyError()), "ValueError"),
        (RuntimeError(), "RuntimeError"),
    ],
)
def test_signals_name_the_error_that_decided(make_breaker, signals, error, name):
    breaker = make_breaker(trip=ConsecutiveFailures(1))
    outcome_of(breaker, error)
    assert breaker.snapshot().reason.endswith(f"last: {name}")
    assert name in [span.attributes.get("error.type") for span in signals.spans]


@pytest.mark.parametrize(
    "options", [{}, {"failure_on": Exception}, {"failure_on": is_not_not_found}]
)
@pytest.mark.parametrize(
    "error",
    [
        throttle("20"),
        chain(ValueError(), throttle(20)),
        group(throttle("5"), OSError(), throttle("20")),
    ],
)
def test_the_wait_that_the_server_asked_for_lengthens_the_circuits(clock, error, options):
    breaker = CircuitBreaker("b", clock=clock, **options)
    for _ in range(8):
        with suppress(Exception):
            breaker.call(boom, error)
    assert breaker.snapshot().retry_after == pytest.approx(20, rel=0.25)


def test_a_rejection_is_found_only_if_nothing_else_went_wrong():
    ours = rejection()
    assert find_rejection(group(chain(ValueError(), ours), rejection())) is ours
    assert find_rejection(group(ours, no())) is None
    assert find_rejection(in_a_handler_of(ours, ValueError())) is None


@pytest.mark.parametrize(
    ("on", "error", "selected"),
    [
        (RejectedError, chain(no(), rejection()), True),
        (RejectedError, group(rejection(), ValueError()), False),
        ((RejectedError, OSError), group(rejection(), chain(ValueError(), OSError())), True),
        (OSError, chain(no(), OSError()), False),
        (lambda error: isinstance(error, RejectedError), chain(ValueError(), rejection()), True),
    ],
)
def test_a_filter_must_select_every_member(on, error, selected):
    assert selects(as_test("on", on), error) is selected


def test_a_group_with_an_unknown_member_is_not_known_to_be_healthy():
    assert recognise(group(no(), no())).outcome == "success"
    assert recognise(group(no(), ValueError())) is None
    assert recognise(group(ValueError(), ConnectionError())).outcome == "failure"


# Errors of any shape


def test_causes_that_loop(make_breaker):
    first, answer = ValueError(), no()
    assert outcome_of(make_breaker(), chain(first, KeyError(), first)) == "failure"
    assert outcome_of(make_breaker(), chain(answer, group(answer, no()))) == "success"


def test_the_work_is_bounded(make_breaker):
    deep = chain(*(ValueError() for _ in range(5000)), no())
    assert outcome_of(make_breaker(), deep) == "failure"
    within_reach = chain(*(ValueError() for _ in range(MAX_DEPTH - 1)), no())
    assert outcome_of(make_breaker(), within_reach) == "success"

    wide, asked = KeyError(), []
    for _ in range(25):
        wide = group(wide, wide)
    judge_error(wide, asked.append, bool, print)
    assert len(asked) == MAX_CHAINS


@pytest.mark.parametrize("attribute", ["response", "status_code", "headers", "__str__"])
def test_an_attribute_that_raises_changes_nothing_for_the_caller(make_breaker, attribute):
    def explode(self):
        raise OSError

    members = {"status": 503, attribute: property(explode), "__eq__": explode, "__bool__": explode}
    error, breaker = type("Odd", (Exception,), members)(), make_breaker()
    try:
        breaker.call(boom, error)
    except Exception as caught:
        assert caught is error
    assert counts(breaker) == {"failure": 1}


LEAVES = {"ignored": rejection, "success": no, "failure": ConnectionError}
SHAPES = st.recursive(
    st.sampled_from(list(LEAVES)).map(lambda outcome: (LEAVES[outcome](), {outcome})),
    lambda inner: (
        inner.map(lambda each: (chain(ValueError(), each[0]), each[1]))
        | st.lists(inner, min_size=1, max_size=3).map(
            lambda members: (
                group(*(error for error, _ in members)),
                set().union(*(outcomes for _, outcomes in members)),
            )
        )
    ),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(SHAPES)
def test_however_errors_are_wrapped_the_worst_decides(shape):
    error, outcomes = shape
    assert outcome_of(CircuitBreaker("b"), error) == max(outcomes, key=list(LEAVES).index)
    assert (find_rejection(error) is not None) == (outcomes == {"ignored"})


def test_judging_imports_none_of_the_libraries():
    run_python(
        """
        import sys
        from tripwatch.breaker.classify import recognise
        from tripwatch.breaker.libraries import LIBRARIES

        assert recognise(ExceptionGroup("", [ValueError()])) is None
        # `google` is a namespace, which installed packages may set up when Python starts.
        loaded = sys.modules.keys() & LIBRARIES.keys() - sys.stdlib_module_names - {"google"}
        assert not loaded and "google.api_core" not in sys.modules, loaded
        """
    )
