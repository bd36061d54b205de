import asyncio
import gc
import threading
from contextlib import suppress
from contextvars import ContextVar

import pytest
import structlog
from opentelemetry.sdk.trace import SpanProcessor
from opentelemetry.trace import get_current_span

from tests.contract import call_logs, call_spans
from tests.support import counts, fail
from tripwatch import Adaptive, CircuitOpenError, ConsecutiveFailures, FailureRate, When


def numbers():
    yield from range(3)


async def async_numbers():
    for number in range(3):
        yield number


def test_an_error_after_the_first_item_is_a_failure(make_breaker):
    breaker = make_breaker()

    @breaker
    def rows():
        yield 1
        raise OSError

    for _ in range(3):
        with pytest.raises(OSError):
            list(rows())
    assert (breaker.state, counts(breaker)) == ("open", {"failure": 3})


@pytest.mark.parametrize("trip", [Adaptive(), ConsecutiveFailures(3), FailureRate(0.5, last=20)])
def test_streams_that_are_left_early_still_show_that_the_dependency_works(make_breaker, trip):
    breaker = make_breaker(trip=trip)

    @breaker
    def rows(fails):
        if fails:
            raise OSError
        yield from range(3)

    for number in range(300):
        with suppress(OSError):
            next(rows(fails=number % 10 == 0))
    assert (breaker.state, counts(breaker)) == ("closed", {"ignored": 270, "failure": 30})


async def test_an_async_stream_that_is_closed_shows_that_but_a_cancelled_one_does_not(make_breaker):
    async def stalls():
        yield 1
        raise asyncio.CancelledError

    async def state_after(ending):
        breaker = make_breaker()
        fail(breaker, 2)
        await anext(stream := breaker(stalls)())
        with suppress(asyncio.CancelledError):
            await ending(stream)
        fail(breaker)
        return breaker.state

    assert await state_after(lambda stream: stream.aclose()) == "closed"
    assert await state_after(anext) == "open"


def test_send_throw_close_and_the_return_value_pass_through(make_breaker):
    breaker, closed = make_breaker(), []

    @breaker
    def talk():
        try:
            yield (yield "hello")
        except KeyError:
            yield "caught"
            return "bye"
        finally:
            closed.append(True)

    talker = talk()
    assert [next(talker), talker.send("echo"), talker.throw(KeyError())] == [
        "hello",
        "echo",
        "caught",
    ]
    with pytest.raises(StopIteration, match="bye"):
        next(talker)
    talker = talk()
    next(talker)
    talker.close()
    assert (closed, counts(breaker)) == ([True, True], {"success": 1, "ignored": 1})


async def test_asend_athrow_and_aclose_pass_through(make_breaker):
    breaker, closed = make_breaker(), []

    @breaker
    async def talk():
        try:
            yield (yield "hello")
        except KeyError:
            yield "caught"
        finally:
            await asyncio.sleep(0)
            closed.append(True)

    talker = talk()
    said = [await anext(talker), await talker.asend("echo"), await talker.athrow(KeyError())]
    await talker.aclose()
    assert (said, closed, counts(breaker)) == (["hello", "echo", "caught"], [True], {"ignored": 1})


def test_nothing_happens_before_the_first_step(make_breaker):
    breaker = make_breaker()
    rows = breaker(numbers)()
    fail(breaker, 3)
    with pytest.raises(CircuitOpenError):
        next(rows)


def test_generators_left_early_trip_nothing(make_breaker, clock):
    breaker = make_breaker(slow_after=1)
    for _ in range(10):
        for _ in breaker(numbers)():
            clock.advance(5)
            break
    assert (breaker.state, counts(breaker)) == ("closed", {"ignored": 10})


def test_interleaved_generators_are_timed_apart_on_any_thread(make_breaker, clock, signals, caplog):
    breaker = make_breaker(slow_after=1)
    first, second = breaker(numbers)(), breaker(numbers)()
    for rows in (first, second):
        next(rows)
        clock.advance(5)
    list(first)
    thread = threading.Thread(target=list, args=(second,))
    thread.start()
    thread.join()
    assert [record["circuit_breaker.duration"] for record in call_logs(signals)] == [10, 5]
    assert counts(breaker) == {"success": 2}
    assert not caplog.records


def test_the_first_item_passes_a_probe(make_ready):
    breaker = make_ready()
    rows = breaker(numbers)()
    next(rows)
    assert (breaker.state, breaker.snapshot().active) == ("closed", 1)


def test_one_stream_is_one_probe(make_ready):
    breaker = make_ready(probes=2)
    list(breaker(numbers)())
    assert breaker.state == "half_open"


def test_a_span_is_never_current_across_a_yield(make_breaker, signals):
    tracer = signals.tracer_provider.get_tracer("app")

    @make_breaker()
    def spans():
        yield get_current_span().name
        with tracer.start_as_current_span("inner"):
            yield get_current_span().name
            yield get_current_span().name
        yield get_current_span().name

    with tracer.start_as_current_span("consumer"):
        seen = [(name, get_current_span().name) for name in spans()]
    ours = "circuit_breaker.call test"
    assert seen == [(name, "consumer") for name in (ours, "inner", "inner", ours)]


async def test_an_async_generator_may_be_closed_from_another_task(make_breaker, signals, caplog):
    rows = make_breaker()(async_numbers)()
    with signals.tracer_provider.get_tracer("app").start_as_current_span("consumer") as consumer:
        await anext(rows)
        assert get_current_span() is consumer
        await asyncio.create_task(rows.aclose())
        assert get_current_span() is consumer
    assert len(call_spans(signals)) == 1
    assert not caplog.records


async def test_a_guard_inside_a_generator_may_end_in_another_task(make_breaker, signals, caplog):
    breaker = make_breaker()

    async def rows():
        async with breaker.guard():
            yield 1

    stream = rows()
    await asyncio.ensure_future(anext(stream))
    await stream.aclose()
    assert (counts(breaker), caplog.records) == ({"ignored": 1}, [])


def test_the_loop_closes_an_unfinished_async_generator_quietly(make_breaker, caplog):
    breaker, kept, closed = make_breaker(), [], []

    @breaker
    async def rows():
        try:
            yield 1
        finally:
            await asyncio.sleep(0)
            closed.append(True)

    async def main():
        kept.extend(rows() for _ in range(20))
        for stream in kept:
            await anext(stream)

    asyncio.run(main())
    assert (len(closed), counts(breaker), caplog.records) == (20, {"ignored": 20}, [])


async def test_cancellation_counts_only_before_the_first_item(make_breaker, clock):
    breaker = make_breaker()

    @breaker
    async def rows(items):
        for item in items:
            yield item
        clock.advance(60)
        raise asyncio.CancelledError

    for items in ([], [1]):
        with pytest.raises(asyncio.CancelledError):
            [row async for row in rows(items)]
    assert counts(breaker) == {"timeout": 1, "ignored": 1}


def test_the_collector_may_finalise_a_generator_under_the_lock(make_breaker):
    breaker = make_breaker(trip=When(lambda _: gc.collect() < 0))
    gc.disable()
    try:
        cycle = [breaker(numbers)()]
        cycle.append(cycle)
        next(cycle[0])
        del cycle
        fail(breaker)
        assert counts(breaker) == {"ignored": 1, "failure": 1}
    finally:
        gc.enable()


def test_a_generator_finalised_by_the_collector_changes_no_context_variable(make_breaker, signals):
    """The collector can interrupt `ContextVar.set`, and another set then crashes Python 3.11."""
    touched, seen = ContextVar("touched", default=False), []

    class Touching(SpanProcessor):
        def on_end(self, span):
            touched.set(True)

    @make_breaker()
    def rows():
        try:
            yield 1
        finally:
            seen.append(get_current_span())

    signals.tracer_provider.add_span_processor(Touching())
    cycle = [rows()]
    cycle.append(cycle)
    next(cycle[0])
    del cycle
    with structlog.contextvars.bound_contextvars(user="a bystander"):
        gc.collect()
    # Nor may it log, since it could have interrupted the logger.
    assert (seen, signals.logs) == ([get_current_span()], [])
    assert counts(rows.circuit_breaker) == {"ignored": 1}
    assert (touched.get(), len(call_spans(signals)), len(call_logs(signals))) == (False, 1, 1)
    assert "user" not in call_logs(signals)[0]


def test_a_stream_with_a_slow_first_item_is_slow_even_if_left_early(make_breaker, clock):
    @make_breaker(slow_after=1)
    def rows():
        yield clock.advance(2)

    next(rows())
    assert counts(rows.circuit_breaker) == {"slow": 1}
