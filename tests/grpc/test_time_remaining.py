"""`time_remaining()` on asyncio calls, and the private names of grpcio that it needs."""

import asyncio
import inspect

import grpc
import pytest

from tests.grpc.forms import UNARY, forms, until
from tests.grpc.test_neighbours import neighbour

shapes = forms(lambda form: form.is_aio and form.style in ("await", "iterate"))
unary = forms(lambda form: form.is_aio, among=UNARY)


@shapes
async def test_grpcio_still_has_the_private_names_that_we_use(form, open_channel, make_breaker):
    call = await form.start(open_channel(make_breaker()), "succeed", timeout=100)
    fix = "grpcio has changed: update tripwatch/grpc/time_remaining.py"
    assert type(call).time_remaining.__module__ == "tripwatch.grpc.time_remaining", fix
    assert isinstance(task := getattr(call, "_interceptors_task", None), asyncio.Task), fix
    assert inspect.getcoroutinelocals(task.get_coro()).get("timeout") == 100, fix
    await form.finish(call, [])


@shapes
@pytest.mark.parametrize("timeout", [None, 100, -1])
@pytest.mark.parametrize("rules", [{}, {"bypass": ["test.Shop"]}])
async def test_it_is_what_a_bare_channel_gives_before_during_and_after_the_call(
    form, open_channel, make_breaker, timeout, rules
):
    async def readings(channel):
        call = await form.start(channel, "hang", timeout=timeout)
        before = call.time_remaining()
        await asyncio.sleep(0.01)
        during = call.time_remaining()
        call.cancel()
        assert timeout != 100 or during < before
        return [before, during, call.time_remaining()]

    bare = await readings(open_channel())
    expected = bare if timeout != 100 else pytest.approx(bare, abs=20)
    assert await readings(open_channel(make_breaker(), **rules)) == expected


@unary
async def test_it_follows_the_breakers_timeout_once_the_call_is_sent(
    form, server, open_channel, make_breaker
):
    call = await form.start(open_channel(make_breaker(timeout=100)), "hang", timeout=900)
    await until(lambda: server.calls)
    assert 50 < call.time_remaining() < 100


@unary
async def test_a_rejected_call_has_none(form, open_channel, make_breaker):
    breaker = make_breaker()
    breaker.force_open()
    call = await form.start(open_channel(breaker), "succeed", timeout=100)
    assert await call.code() is grpc.StatusCode.UNAVAILABLE
    assert call.time_remaining() is None


@unary
async def test_it_is_right_on_a_channel_that_has_only_other_interceptors(
    form, server, open_channel, make_breaker
):
    open_channel(make_breaker())
    other = neighbour(form, lambda continuation, *call: continuation(*call))
    call = await form.start(open_channel(interceptors=[other]), "hang", timeout=100)
    await until(lambda: server.calls)
    assert 50 < call.time_remaining() < 100
