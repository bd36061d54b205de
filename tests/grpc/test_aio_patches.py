"""Asyncio calls behave as on a bare channel, which needs private names of grpcio."""

import asyncio
import inspect

import grpc
import pytest

from tests.grpc.forms import UNARY, forms, until
from tests.grpc.test_neighbours import neighbour
from tripwatch import CircuitOpenError

shapes = forms(lambda form: form.is_aio and form.style in ("await", "iterate"))
unary = forms(lambda form: form.is_aio, among=UNARY)
readers = forms(lambda form: form.style == "read")


@shapes
async def test_grpcio_still_has_the_private_names_that_we_use(form, open_channel, make_breaker):
    call = await form.start(open_channel(make_breaker()), "succeed", timeout=100)
    fix = "grpcio has changed: update tripwatch/grpc/aio_patches.py"
    assert type(call).time_remaining.__module__ == "tripwatch.grpc.aio_patches", fix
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


async def cancelled_as_it_starts(use):
    """The cancellation comes after the interceptors have run, and before the caller wakes."""
    task = asyncio.create_task(use())
    for _ in range(2):
        await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task], timeout=20)
    return task.cancelled()


@forms(lambda form: form.is_aio)
async def test_a_call_that_is_cancelled_as_it_starts_does_not_run_on(
    form, open_channel, make_breaker
):
    breaker, calls = make_breaker(), []
    channel = open_channel(breaker)

    async def use():
        if form.style == "write":
            calls.append(getattr(channel, form.shape)(f"/test.Shop/{form.shape}")())
            await calls[0].write(b"hang")
        else:
            calls.append(await form.start(channel, "hang"))
        await form.finish(calls[0], [])

    assert await cancelled_as_it_starts(use)
    assert calls[0].cancelled()
    await until(lambda: not breaker.snapshot().active)


@unary
@pytest.mark.parametrize("getter", ["code", "details", "initial_metadata", "trailing_metadata"])
async def test_a_getter_does_not_swallow_its_callers_cancellation(
    form, open_channel, make_breaker, getter
):
    channel, calls = open_channel(make_breaker()), []

    async def use():
        calls.append(await form.start(channel, "hang"))
        await getattr(calls[0], getter)()

    assert await cancelled_as_it_starts(use)
    assert not calls[0].done()


@readers
async def test_every_read_of_a_failed_stream_raises(form, open_channel, make_breaker):
    for channel in open_channel(), open_channel(make_breaker()):
        call = await form.start(channel, "fail")
        for _ in range(3):
            with pytest.raises(grpc.aio.AioRpcError) as error:
                await call.read()
            assert error.value.code() is grpc.StatusCode.UNAVAILABLE


@readers
async def test_every_read_of_a_rejected_stream_raises(form, open_channel, make_breaker):
    breaker = make_breaker()
    breaker.force_open()
    call = await form.start(open_channel(breaker), "succeed")
    for _ in range(3):
        with pytest.raises(CircuitOpenError):
            await call.read()


@readers
async def test_a_stream_that_a_timeout_cut_off_does_not_look_complete(
    form, open_channel, make_breaker
):
    for channel in open_channel(), open_channel(make_breaker()):
        call = await form.start(channel, "stall")
        await call.read()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(call.read(), 0.01)
        with pytest.raises(asyncio.CancelledError):
            await call.read()


@forms(lambda form: form.style == "read" and not form.uploads)
async def test_every_read_raises_an_interceptors_own_error(form, open_channel, make_breaker):
    class OutOfStock(grpc.RpcError):
        def __init__(self, sku, shop):
            super().__init__(f"{sku} in {shop}")

    class Checker(grpc.aio.UnaryStreamClientInterceptor):
        async def intercept_unary_stream(self, continuation, details, request):
            async def checked(call):
                yield await call.read()
                raise OutOfStock("tea", "Leeds")

            return checked(await continuation(details, request))

    call = await form.start(open_channel(make_breaker(), interceptors=[Checker()]), "succeed")
    await call.read()
    for _ in range(2):
        with pytest.raises(OutOfStock):
            await call.read()
