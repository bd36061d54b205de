"""Futures, streams, hangs and timeouts."""

import asyncio
import gc
import threading
import weakref

import grpc
import pytest
import structlog
from grpc import StatusCode

from tests.contract import call_logs, call_spans
from tests.grpc.forms import UNARY, at_once, forms, reported, resolved, until
from tests.support import counts, fail
from tripwatch import CircuitBreaker, CircuitOpenError
from tripwatch.testing import FakeClock

futures = forms(lambda form: form.style == "future")
streams = forms(lambda form: form.streams)


@futures
async def test_a_future_is_returned_while_the_server_still_works(
    form, server, open_channel, make_breaker, signals
):
    breaker, release = make_breaker(), threading.Event()
    server.during = release.wait
    future = await form.start(open_channel(breaker), "succeed")
    assert isinstance(future, grpc.Future) and isinstance(future, grpc.Call)
    assert (future.done(), breaker.snapshot().active, call_spans(signals)) == (False, 1, [])
    release.set()
    future.result()
    assert counts(breaker) == {"success": 1}


@futures
async def test_a_dropped_future_with_a_callback_runs_to_its_end(
    form, server, open_channel, make_breaker
):
    release, codes = threading.Event(), []
    server.during = release.wait
    future = await form.start(open_channel(make_breaker()), "succeed")
    future.add_done_callback(lambda done: codes.append(done.code()))
    del future
    gc.collect()
    release.set()
    assert await until(lambda: codes) == [StatusCode.OK]


@forms(lambda form: not form.blocks)
async def test_a_call_is_logged_in_its_own_context(
    form, server, open_channel, make_breaker, signals
):
    channel, release, calls = open_channel(make_breaker()), threading.Event(), []
    server.during = release.wait
    for behaviour in ("fail", "decline"):
        with structlog.contextvars.bound_contextvars(asked=behaviour):
            calls.append(await form.start(channel, behaviour))
    release.set()
    await reported(signals, 2)
    logged = {record["asked"]: record["rpc.status_code"] for record in call_logs(signals)}
    assert logged == {"fail": "UNAVAILABLE", "decline": "NOT_FOUND"}


@streams
async def test_an_endless_stream_passes_as_a_probe_at_its_first_message(
    form, open_channel, make_breaker, clock, signals
):
    breaker = make_breaker(slow_after=1)
    fail(breaker, 3)
    clock.advance(10)
    call = await form.start(open_channel(breaker), "flood")
    await form.read(call)
    assert (breaker.state, breaker.snapshot().active) == ("closed", 1)
    clock.advance(3600)
    await form.read(call)
    assert len(call_spans(signals)) == 3
    call.cancel()
    assert counts(breaker) == {"failure": 3, "ignored": 1}


@at_once(lambda form: form.streams)
async def test_a_deadline_that_ends_a_stream_which_delivered_is_ignored(
    form, server, open_channel, make_breaker
):
    breaker = make_breaker()
    fail(breaker, 2)
    with pytest.raises(grpc.RpcError) as raised:
        await form.finish(await form.start(open_channel(breaker), "stall", timeout=1), got := [])
    assert (len(got), raised.value.code()) == (1, StatusCode.DEADLINE_EXCEEDED)
    assert counts(breaker) == {"ignored": 1, "failure": 2}
    assert breaker.snapshot().pressure == 0  # The trip rule took it for a success.


@streams
async def test_a_stream_cancelled_unread_is_no_hang(
    form, server, open_channel, make_breaker, clock
):
    breaker = make_breaker()
    call = await form.start(open_channel(breaker), "flood")
    await until(lambda: server.calls)
    clock.advance(60)
    call.cancel()
    assert counts(breaker) == {"ignored": 1}


@forms(lambda form: form.is_aio)
async def test_a_hung_server_under_wait_for_trips_the_circuit(
    form, server, open_channel, make_breaker, clock, while_waiting
):
    breaker = make_breaker()
    channel = open_channel(breaker)
    for sent in range(1, 4):
        while_waiting(lambda: clock.advance(1))
        calling = asyncio.ensure_future(form.call(channel, "hang"))
        await until(lambda: len(server.calls) == sent and clock() == sent)  # noqa: B023
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(calling, 0.05)
        await until(server.calls[-1].ended.is_set)
    assert (breaker.state, counts(breaker)) == ("open", {"timeout": 3})


@forms(lambda form: form.is_aio, among=UNARY)
async def test_wait_for_trips_a_breaker_with_default_settings(form, open_channel):
    changes = []
    channel = open_channel(CircuitBreaker("test", on_state_change=changes.append))
    for _ in range(20):
        calls = [asyncio.wait_for(form.call(channel, "hang"), 0.6) for _ in range(4)]
        errors = await asyncio.gather(*calls, return_exceptions=True)
        assert all(isinstance(error, TimeoutError | CircuitOpenError) for error in errors)
        if changes:
            break
    assert changes[0].is_trip


@futures
async def test_a_future_given_up_on_after_a_hang_is_a_timeout(
    form, server, open_channel, make_breaker, clock
):
    breaker = make_breaker()
    future = await form.start(open_channel(breaker), "hang")
    await until(lambda: server.calls)
    clock.advance(1)
    future.cancel()
    assert counts(breaker) == {"timeout": 1}


@forms(among=UNARY)
@pytest.mark.parametrize(
    ("usual", "outcome"), [(None, "timeout"), (0.01, "timeout"), (1, "ignored")]
)
async def test_a_deadline_shorter_than_a_usual_call_is_ignored(
    form, open_channel, make_breaker, clock, usual, outcome
):
    breaker = make_breaker()
    for _ in range(10 if usual else 0):
        breaker.call(clock.advance, usual)
    await form.attempt(open_channel(breaker), "hang", timeout=0.1)
    assert counts(breaker)[outcome] == 1


@forms(lambda form: form.shape == "unary_unary")
@pytest.mark.parametrize(("ours", "callers"), [(100, None), (100, 900), (900, 100)])
async def test_the_shorter_deadline_is_sent(
    form, server, open_channel, make_breaker, ours, callers
):
    await form.call(open_channel(make_breaker(timeout=ours)), timeout=callers)
    assert 50 < server.calls[0].time_remaining < 102
    assert "secret" in server.calls[0].metadata


@at_once()
async def test_the_breakers_timeout_ends_the_wait_for_a_hung_server(
    form, server, open_channel, make_breaker
):
    breaker = make_breaker(clock=(clock := FakeClock()))
    channel = open_channel(breaker)
    breaker.call(clock.advance, 5)  # Our own timeout counts even if calls usually take longer.
    breaker.reconfigure(timeout=0.2)
    assert await form.attempt(channel, "hang") is StatusCode.DEADLINE_EXCEEDED
    assert counts(breaker) == {"success": 1, "timeout": 1}
    await until(lambda: all(call.ended.is_set() for call in server.calls))


@streams
async def test_a_stream_that_timed_out_keeps_saying_so(form, open_channel, make_breaker):
    call = await form.start(open_channel(make_breaker(timeout=0.05)), "hang")
    with pytest.raises(grpc.RpcError, match=r"no first message .* 0\.05 s"):
        await form.read(call)
    assert await resolved(call.code()) is StatusCode.DEADLINE_EXCEEDED
    assert (call.done(), call.cancelled()) == (True, False)


@forms(lambda form: form.shape == "unary_stream" and form.is_aio)
async def test_a_first_message_that_races_the_timeout_never_cancels_the_caller(
    form, open_channel, make_breaker, monkeypatch
):
    loop, actions = asyncio.get_running_loop(), []
    call_later = loop.call_later
    monkeypatch.setattr(
        loop, "call_later", lambda *timer: actions.append(timer[1]) or call_later(*timer)
    )
    watch = open_channel(make_breaker(timeout=60)).unary_stream(
        "/test.Shop/unary_stream", response_deserializer=lambda message: actions[0]() or message
    )
    with pytest.raises((grpc.RpcError, asyncio.CancelledError), match="no first message"):
        await form.finish(watch(b"stall"), [])


@at_once(lambda form: form.streams)
async def test_the_breakers_timeout_does_not_cut_a_stream_short(
    form, server, open_channel, make_breaker
):
    breaker = make_breaker(timeout=1)
    call = await form.start(open_channel(breaker), "stall")
    await until(lambda: server.calls)
    await form.read(call)
    threading.Timer(1.1, server.calls[0].resume.set).start()
    assert await form.finish(call, []) == [b"last"]
    assert counts(breaker) == {"success": 1}


@forms(lambda form: form.streams and not form.is_aio and not form.uploads)
async def test_a_sync_stream_is_read_on_the_callers_thread_under_a_timeout(
    form, server, open_channel, make_breaker, monkeypatch
):
    channel, started = open_channel(make_breaker(timeout=60)), []
    start = threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda it: (started.append(it.name), start(it)))
    for _ in range(10):
        await form.call(channel)
    assert sum(name.startswith("tripwatch") for name in started) <= 1


@forms(lambda form: not form.blocks and not form.is_aio)
async def test_a_call_that_the_collector_finalises_is_cancelled_and_reported_later(
    form, server, open_channel, make_breaker, signals
):
    breaker = make_breaker(timeout=60)
    channel = open_channel(breaker)
    cycle = [await form.start(channel, "hang")]
    cycle.append(cycle)
    await until(lambda: server.calls)
    del cycle
    gc.collect()
    await until(server.calls[0].ended.is_set)
    assert await until(lambda: counts(breaker)) == {"ignored": 1}
    await reported(signals)


@streams
async def test_a_stream_holds_its_place_until_it_ends(form, open_channel, make_breaker):
    channel = open_channel(make_breaker(max_concurrent=1))
    call = await form.start(channel, "flood")
    await form.read(call)
    with pytest.raises(grpc.RpcError, match="limit of 1"):
        await form.call(channel)
    call.cancel()
    await form.call(channel)


@forms(lambda form: not form.is_aio)
async def test_a_call_on_a_closed_channel_is_ignored(form, open_channel, make_breaker):
    breaker = make_breaker()
    channel = open_channel(breaker)
    channel.close()
    with pytest.raises(ValueError, match="closed"):
        await form.call(channel)
    assert counts(breaker) == {"ignored": 1}


@forms(lambda form: form.is_aio, among=UNARY)
async def test_a_call_awaited_late_is_judged_when_it_ends(form, open_channel, make_breaker):
    breaker = make_breaker(failure_if=lambda response: response.endswith(b"last"))
    call = await form.start(open_channel(breaker), "succeed")
    assert await until(lambda: counts(breaker)) == {"failure": 1}
    assert (await call).endswith(b"last")


@forms(lambda form: not form.blocks)
async def test_a_finished_call_is_not_kept(form, open_channel, make_breaker):
    call = await form.start(open_channel(make_breaker(timeout=60)), "succeed")
    await form.finish(call, [])
    kept = weakref.ref(call)
    del call
    await until(lambda: (gc.collect(), kept() is None)[1])
