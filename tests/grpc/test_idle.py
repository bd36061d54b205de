"""With default settings, calls that wait for their own side, or may be silent, are no outage."""

import asyncio
import threading
from contextlib import suppress

import grpc
import pytest

from tests.grpc.forms import forms, until
from tests.grpc.server import Server
from tripwatch import CircuitBreaker


@pytest.fixture
def server():
    with Server(threads=64) as server:
        yield server


@pytest.fixture
def breaker(clock):
    breaker = CircuitBreaker("test", clock=clock)
    for _ in range(20):  # The default rule listens for silence once it knows a usual call.
        breaker.call(clock.advance, 0.01)
    return breaker


@pytest.fixture
async def keep_starting(form, open_channel, breaker, clock):
    """Start a call each second, and end none. It stops early if the circuit opens."""
    calls = []

    async def keep_starting(start):
        channel = open_channel(breaker)
        while len(calls) < 30 and breaker.state == "closed":
            calls.append(await start(channel, len(calls) + 1))
            await asyncio.sleep(0.002)
            clock.advance(1)

    yield keep_starting
    for call in calls:
        call.cancel()


@pytest.fixture
def slow_requests(form):
    """Makes request iterators that give one request and then wait. `waiting` counts those."""
    release, waiting = threading.Event(), []

    def requests():
        yield b"succeed"
        waiting.append(None)
        release.wait()

    async def async_requests():
        yield b"succeed"
        waiting.append(None)
        await asyncio.Future()

    make = async_requests if form.is_aio else requests
    make.waiting = waiting
    yield make
    release.set()


def read_in_background(form, call):
    def read():
        with suppress(grpc.RpcError):
            next(call)

    if form.is_aio:
        return asyncio.ensure_future(form.read(call))
    threading.Thread(target=read, daemon=True).start()
    return call


@forms(lambda form: form.streams and form.style == "iterate")
async def test_streams_that_nobody_reads(form, keep_starting, breaker):
    await keep_starting(lambda channel, _: form.start(channel, "flood"))
    assert (breaker.state, breaker.snapshot().active) == ("closed", 30)


@forms(lambda form: form.uploads and form.style in ("future", "await", "iterate"))
async def test_uploads_whose_producer_is_slow(form, keep_starting, slow_requests, breaker):
    async def start(channel, number):
        call = await form.start(channel, "", requests=slow_requests())
        await until(lambda: len(slow_requests.waiting) == number or call.done())
        return read_in_background(form, call) if form.streams else call

    await keep_starting(start)
    assert (breaker.state, breaker.snapshot().active) == ("closed", 30)


@forms(lambda form: form.streams and form.style == "iterate")
async def test_subscriptions_that_have_had_no_message_yet(form, keep_starting, breaker):
    async def start(channel, _):
        return read_in_background(form, await form.start(channel, "hang"))

    await keep_starting(start)
    assert (breaker.state, breaker.snapshot().active) == ("closed", 30)


@forms(lambda form: not form.streams and form.style in ("future", "await"))
async def test_a_server_that_stops_answering_still_opens_the_circuit(form, keep_starting, breaker):
    await keep_starting(lambda channel, _: form.start(channel, "hang"))
    assert breaker.state != "closed"
