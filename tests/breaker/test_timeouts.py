import asyncio
import threading
from concurrent.futures import Future
from contextlib import suppress

import pytest
import structlog
from opentelemetry.trace import get_current_span

from tests.contract import call_spans
from tests.support import boom, counts, eventually, run_python
from tripwatch import CallTimeoutError, CircuitOpenError, ConcurrencyLimitError, ConsecutiveFailures
from tripwatch.breaker.engine import DEFAULT_WORKERS


@pytest.fixture
def release():
    event = threading.Event()
    yield event
    event.set()


async def test_a_coroutine_is_cancelled(make_breaker):
    breaker, cancelled = make_breaker(timeout=0.01), []

    @breaker
    async def hang():
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.append(True)

    for _ in range(3):
        with pytest.raises(CallTimeoutError, match=r"'test' timed out after 0\.01 s"):
            await hang()
    assert (len(cancelled), breaker.state, counts(breaker)) == (3, "open", {"timeout": 3})
    assert asyncio.current_task().cancelling() == 0


async def test_an_async_block_is_cancelled(make_breaker):
    breaker = make_breaker(timeout=0.01)
    with pytest.raises(CallTimeoutError):
        async with breaker.guard():
            await asyncio.Event().wait()
    assert counts(breaker) == {"timeout": 1}


async def test_the_codes_own_timeout_error_is_not_mistaken_for_ours(make_breaker):
    breaker, error = make_breaker(timeout=60), TimeoutError()

    async def impatient():
        raise error

    with pytest.raises(TimeoutError) as raised:
        await breaker.acall(impatient)
    assert raised.value is error
    with pytest.raises(TimeoutError) as raised:
        breaker.call(boom, error)
    assert raised.value is error
    assert counts(breaker) == {"failure": 2}


async def test_only_a_streams_first_item_is_timed(make_breaker):
    breaker = make_breaker(timeout=0.01)

    @breaker
    async def rows(first, second):
        await first
        yield 1
        await second
        yield 2

    assert [row async for row in rows(asyncio.gather(), asyncio.sleep(0.03))] == [1, 2]
    with pytest.raises(CallTimeoutError):
        await anext(rows(asyncio.Event().wait(), None))
    assert counts(breaker) == {"success": 1, "timeout": 1}


def test_a_worker_has_the_callers_span_and_log_context(make_breaker, signals, release):
    seen = []

    def late():
        release.wait()
        seen.append((get_current_span().context, structlog.contextvars.get_contextvars()))

    with structlog.contextvars.bound_contextvars(request="r1"), pytest.raises(CallTimeoutError):
        make_breaker(timeout=0.01).call(late)
    release.set()
    assert eventually(lambda: seen) == [(call_spans(signals)[0].context, {"request": "r1"})]


def test_a_timed_out_call_keeps_its_place_until_it_ends(make_breaker, release):
    breaker = make_breaker(timeout=0.01, max_concurrent=1)
    with pytest.raises(CallTimeoutError):
        breaker.call(release.wait)
    with pytest.raises(ConcurrencyLimitError):
        breaker.call(int)
    release.set()
    eventually(lambda: breaker.snapshot().active == 0)
    breaker.reconfigure(timeout=60)
    breaker.call(int)
    assert counts(breaker) == {"timeout": 1, "rejected": 1, "success": 1}


def test_a_full_pool_rejects(make_breaker, release):
    breaker = make_breaker("full", timeout=0.001, trip=ConsecutiveFailures(1000))
    for _ in range(DEFAULT_WORKERS + 5):
        with suppress(CallTimeoutError, ConcurrencyLimitError):
            breaker.call(release.wait)
    assert counts(breaker) == {"timeout": DEFAULT_WORKERS, "rejected": 5}
    assert [each.name for each in threading.enumerate()].count("tripwatch-full") == DEFAULT_WORKERS


def test_a_full_pool_in_shadow_runs_the_call_on_the_callers_thread(make_breaker, release):
    breaker = make_breaker(timeout=0.01, max_concurrent=1, shadow=True)
    with pytest.raises(CallTimeoutError):
        breaker.call(release.wait)
    assert breaker.call(threading.current_thread) is threading.current_thread()


def test_workers_are_reused(make_breaker):
    breaker = make_breaker(timeout=60)
    assert len({breaker.call(threading.current_thread) for _ in range(50)}) == 1


def test_an_idle_worker_ends(make_breaker, monkeypatch):
    monkeypatch.setattr("tripwatch.breaker.workers.IDLE_SECONDS", 0.001)
    breaker = make_breaker(timeout=60)
    for _ in range(3):
        worker = breaker.call(threading.current_thread)
        worker.join(20)
        assert not worker.is_alive()


def test_a_hung_worker_does_not_block_exit():
    run_python("""
        import contextlib, threading, tripwatch
        with contextlib.suppress(tripwatch.CallTimeoutError):
            tripwatch.CircuitBreaker("b", timeout=0.01).call(threading.Event().wait)
    """)


def test_forms_that_cannot_honour_a_timeout_say_so(make_breaker):
    def rows():
        yield

    breaker = make_breaker()
    decorated_earlier = breaker(rows)
    breaker.reconfigure(timeout=1)
    for use in (
        breaker.admit,
        breaker.guard().__enter__,
        lambda: breaker(rows),
        lambda: breaker.call(rows),
        lambda: breaker.call(Future),
        lambda: next(decorated_earlier()),
    ):
        with pytest.raises(TypeError, match="timeout=1, which .* cannot honour"):  # noqa: RUF043
            use()
    assert breaker.snapshot().active == 0


def test_probes_that_hang_in_workers_do_not_pile_up(make_ready, clock, release):
    breaker = make_ready()
    breaker.reconfigure(timeout=0.001)
    for _ in range(10):
        with suppress(CallTimeoutError, CircuitOpenError):
            breaker.call(release.wait)
        clock.advance(10)
    assert counts(breaker)["timeout"] == 6  # The more of them hang, the longer the next one waits.
    release.set()
    eventually(lambda: breaker.snapshot().active == 0)
    breaker.reconfigure(timeout=60)
    breaker.call(int)
    assert breaker.state == "closed"


async def test_a_coroutine_that_catches_its_cancellation_has_still_timed_out(make_breaker):
    @make_breaker(timeout=0.001)
    async def stubborn():
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        return "partial"

    assert (await stubborn(), counts(stubborn.circuit_breaker)) == ("partial", {"timeout": 1})


def test_a_timeout_works_when_gevent_patches_after_a_fork():
    # This is the order of events under `gunicorn -k gevent --preload`.
    run_python("""
        import os, sys, time, tripwatch
        breaker = tripwatch.CircuitBreaker("preloaded", timeout=5)
        breaker.call(int)
        if os.fork():
            sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
        import signal; signal.alarm(30)
        from gevent import monkey, spawn
        monkey.patch_all()
        for _ in range(2):
            calls = [spawn(breaker.call, time.sleep, 0.01) for _ in range(20)]
            assert [call.get() for call in calls] == [None] * 20
        breaker.reconfigure(timeout=0.05)
        try:
            breaker.call(time.sleep, 20)
        except tripwatch.CallTimeoutError:
            os._exit(0)
        os._exit(1)
    """)
