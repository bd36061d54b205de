"""An upload with a single response: the timeout bounds each wait for the server, not its life."""

import asyncio
import itertools
import time

import grpc
import pytest
from grpc import StatusCode

from tests.contract import call_spans
from tests.grpc.forms import at_once, forms, reported, resolved, until
from tests.support import counts

uploads = forms(lambda form: form.shape == "stream_unary")
aio_upload = forms(lambda form: str(form) == "aio-stream_unary-await")


@at_once(lambda form: form.shape == "stream_unary" and form.style not in ("with_call", "write"))
async def test_the_timeout_does_not_cut_an_upload_short(form, server, open_channel, make_breaker):
    def requests():
        yield b"succeed"
        time.sleep(1.1)
        yield b"more"

    breaker = make_breaker(timeout=1)
    await form.call(open_channel(breaker), requests=requests())
    assert counts(breaker) == {"success": 1}


# It runs alone, because the iterator above blocks the event loop.
@forms(lambda form: form.shape == "stream_unary" and form.style == "write")
async def test_the_timeout_does_not_cut_a_written_upload_short(form, open_channel, make_breaker):
    breaker = make_breaker(timeout=1)
    call = open_channel(breaker).stream_unary("/test.Shop/stream_unary")()
    await call.write(b"succeed")
    await asyncio.sleep(1.1)
    await call.done_writing()
    await call
    assert counts(breaker) == {"success": 1}


@uploads
async def test_the_timeout_ends_an_upload_that_the_server_stops_reading(
    form, server, open_channel, make_breaker, signals
):
    breaker = make_breaker(timeout=0.2)
    endless = itertools.chain([b"choke"], itertools.repeat(bytes(100_000)))
    with pytest.raises(grpc.RpcError, match=r"no progress .* 0\.2 s") as raised:
        await form.call(open_channel(breaker), requests=endless)
    assert raised.value.code() is StatusCode.DEADLINE_EXCEEDED
    assert counts(breaker) == {"timeout": 1}
    await reported(signals)
    assert call_spans(signals)[0].attributes["rpc.status_code"] == "DEADLINE_EXCEEDED"
    await until(lambda: all(call.ended.is_set() for call in server.calls))


@forms(lambda form: form.shape == "stream_unary" and not form.blocks)
async def test_an_upload_that_timed_out_looks_so_to_waiters_and_callbacks(
    form, open_channel, make_breaker
):
    call, seen = await form.start(open_channel(make_breaker(timeout=0.1)), "hang"), []
    call.add_done_callback(lambda done: seen.append(done.cancelled()))
    assert await resolved(call.code()) is StatusCode.DEADLINE_EXCEEDED
    assert "no progress" in await resolved(call.details())
    assert await until(lambda: seen) == [False]


@uploads
@pytest.mark.parametrize("ours", [10, 900])
async def test_the_callers_deadline_is_sent(form, server, open_channel, make_breaker, ours):
    await form.call(open_channel(make_breaker(timeout=ours)), timeout=100)
    assert 50 < server.calls[0].time_remaining < 102


@forms(lambda form: form.shape == "stream_unary" and not form.is_aio)
async def test_a_bare_sync_interceptor_makes_the_timeout_the_deadline(
    form, server, open_channel, make_breaker
):
    ours = form.ours.interceptors(make_breaker(timeout=100))
    await form.call(grpc.intercept_channel(open_channel(), *ours))
    assert 50 < server.calls[0].time_remaining < 102


@aio_upload
async def test_a_list_of_requests_is_under_the_timeout_too(form, open_channel, make_breaker):
    channel = open_channel(make_breaker(timeout=0.1))
    assert await form.attempt(channel, "", requests=[b"hang"]) is StatusCode.DEADLINE_EXCEEDED


@aio_upload
async def test_a_long_upload_that_is_cancelled_is_no_hang(form, open_channel, make_breaker, clock):
    breaker, paused = make_breaker(), asyncio.Event()

    async def requests():
        yield b"succeed"
        paused.set()
        await asyncio.Future()

    call = await form.start(open_channel(breaker), "", requests=requests())
    await paused.wait()
    clock.advance(60)
    call.cancel()
    assert counts(breaker) == {"ignored": 1}


@aio_upload
async def test_a_long_upload_that_is_cancelled_while_it_flows_is_no_hang(
    form, open_channel, make_breaker, clock
):
    def requests():
        while True:
            clock.advance(1)
            yield b"succeed"

    breaker = make_breaker()
    call = await form.start(open_channel(breaker), "", requests=requests())
    await until(lambda: clock() > 60)
    call.cancel()
    assert counts(breaker) == {"ignored": 1}
