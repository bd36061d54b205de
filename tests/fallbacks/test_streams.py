"""A fallback on a generator answers if the error comes before the first item."""

import asyncio
import inspect

import pytest

from tests.support import counts
from tripwatch import CircuitOpenError, fallback
from tripwatch.fallbacks import Defer, LastGood, SQLiteQueue, names


def sync_stream(*steps):
    def stream(*args):
        for step in steps:
            if isinstance(step, Exception):
                raise step
            yield step(*args) if callable(step) else step

    return stream


def async_stream(*steps):
    async def stream(*args):
        for item in sync_stream(*steps)(*args):
            await asyncio.sleep(0)
            yield item

    return stream


async def read(items):
    return [item async for item in items] if inspect.isasyncgen(items) else list(items)


def passes(error, *args):
    raise error


@pytest.fixture(params=[sync_stream, async_stream])
def stream(request):
    return request.param


@pytest.fixture
def breaker(make_breaker):
    return make_breaker()


async def test_a_second_provider_takes_over_while_the_circuit_is_open(stream, breaker, signals):
    second = stream("second", lambda error, prompt: f"{type(error).__name__} {prompt}")
    chat = fallback(stream(passes), second)(breaker(stream("first", str)))
    assert await read(chat("hi")) == ["first", "hi"]
    breaker.force_open()
    assert await read(chat("hi")) == ["second", "CircuitOpenError hi"]
    for outcome in ("passed", "answered"):
        assert signals.value("fallbacks", name="test", **{names.OUTCOME: outcome}) == 1
    assert inspect.isasyncgenfunction(chat) == inspect.isasyncgenfunction(second)
    assert inspect.isgeneratorfunction(chat) == inspect.isgeneratorfunction(second)


async def test_only_an_error_before_the_first_item_is_answered(stream, breaker):
    spare = fallback(stream("spare"), on=OSError)
    assert await read(spare(breaker(stream(OSError())))()) == ["spare"]
    assert await read(spare(breaker(stream()))()) == []
    with pytest.raises(OSError):
        await read(spare(breaker(stream("half", OSError())))())
    with pytest.raises(KeyError):
        await read(spare(stream(KeyError()))())


async def test_when_every_handler_passes_the_error_is_raised(stream, breaker):
    breaker.force_open()
    with pytest.raises(CircuitOpenError):
        await read(fallback(stream(passes), passes)(breaker(stream()))())


async def test_a_handler_may_return_another_providers_stream(stream, breaker):
    second = stream(str)
    breaker.force_open()
    chat = fallback(lambda error, prompt: second(prompt))(breaker(stream()))
    assert await read(chat("hi")) == ["hi"]


@pytest.mark.parametrize("is_open", [False, True])
def test_send_throw_close_and_the_return_value_reach_the_generator(breaker, is_open):
    ended = []

    def echo(*error):
        try:
            try:
                yield (yield "ready")
            except KeyError:
                yield "caught"
            return "result"
        finally:
            ended.append(bool(error))

    breaker.force_open() if is_open else None
    guarded = fallback(echo)(breaker(echo))
    first, second = guarded(), guarded()
    assert [next(first), first.send("sent"), first.throw(KeyError())] == ["ready", "sent", "caught"]
    with pytest.raises(StopIteration, match="result"):
        next(first)
    next(second), second.close()
    assert (ended, breaker.snapshot().active) == ([is_open] * 2, 0)


@pytest.mark.parametrize("is_open", [False, True])
async def test_asend_athrow_and_aclose_reach_the_generator(breaker, is_open):
    ended = []

    async def echo(*error):
        try:
            yield (yield "ready")
        except KeyError:
            yield "caught"
        finally:
            await asyncio.sleep(0)
            ended.append(bool(error))

    breaker.force_open() if is_open else None
    items = fallback(echo)(breaker(echo))()
    got = [await anext(items), await items.asend("sent"), await items.athrow(KeyError())]
    await items.aclose()
    assert (got, ended, breaker.snapshot().active) == (["ready", "sent", "caught"], [is_open], 0)


async def test_a_stream_that_is_never_read_makes_no_call(stream, breaker):
    fallback(stream())(breaker(stream(1)))()
    assert counts(breaker) == {}


def test_a_handler_of_another_kind_is_refused_at_decoration(breaker, tmp_path):
    with pytest.raises(TypeError, match="nothing would await"):
        fallback(async_stream())(sync_stream())
    with pytest.raises(TypeError, match="give an async generator"):
        fallback(sync_stream())(async_stream())
    for handler in (LastGood(shared=True), Defer(SQLiteQueue(tmp_path / "calls.db"))):
        with pytest.raises(TypeError, match="give a generator function"):
            fallback(handler)(breaker(sync_stream()))


class APIConnectionError(Exception):
    """As an SDK wraps whatever its transport raises."""


async def test_a_rejection_that_an_sdk_wrapped_is_answered(stream, breaker, signals):
    def ask():
        try:
            return breaker.call(str)
        except CircuitOpenError as error:
            raise APIConnectionError from error

    breaker.force_open()
    assert await read(fallback(stream("second"))(stream(ask))()) == ["second"]
    assert fallback(lambda error: type(error))(ask)() is APIConnectionError
    assert signals.value("fallbacks", name="test") == 2
