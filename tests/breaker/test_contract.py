"""The contract, over every plain surface."""

import asyncio
from contextlib import contextmanager, suppress

import pytest

from tests.contract import MARKER
from tripwatch.testing import AdapterContract


class DependencyError(Exception):
    def __init__(self, status):
        super().__init__(MARKER)
        self.status = status


def serve(behaviour, during, secret):
    during()
    if behaviour == "succeed":
        return secret
    raise DependencyError(404 if behaviour == "decline" else 503)


async def aserve(*args):
    await asyncio.sleep(0)
    return serve(*args)


async def function(breaker, *args):
    breaker(serve)(*args)


async def method(breaker, *args):
    class Client:
        @breaker
        def get(self):
            return serve(*args)

    Client().get()


async def coroutine(breaker, *args):
    await breaker(aserve)(*args)


async def generator(breaker, *args):
    @breaker
    def rows(*args):
        yield serve(*args)
        yield MARKER

    list(rows(*args))


async def async_generator(breaker, *args):
    @breaker
    async def rows(*args):
        yield await aserve(*args)
        yield MARKER

    async for _ in rows(*args):
        pass


async def call(breaker, *args):
    breaker.call(serve, *args)


async def acall(breaker, *args):
    await breaker.acall(aserve, *args)


async def guard(breaker, *args):
    with breaker.guard():
        serve(*args)


async def async_guard(breaker, *args):
    async with breaker.guard():
        await aserve(*args)


async def admit(breaker, *args):
    permit = breaker.admit()
    try:
        serve(*args)
    except DependencyError as error:
        if error.status == 503:
            permit.fail(error)
    permit.succeed()


def with_timeout(surface):
    async def timed(breaker, *args):
        breaker.reconfigure(timeout=60)
        try:
            await surface(breaker, *args)
        finally:
            breaker.reconfigure(timeout=None)

    timed.__name__ = f"{surface.__name__}_with_timeout"
    return timed


SURFACES = [
    *(function, method, coroutine, generator, async_generator),
    *(call, acall, guard, async_guard, admit),
    *map(with_timeout, (function, coroutine, async_generator, async_guard)),
]


class TestPlainSurfaces(AdapterContract):
    @pytest.fixture(autouse=True, params=SURFACES, ids=lambda surface: surface.__name__)
    def _surface(self, request):
        self.surface = request.param

    @contextmanager
    def connect(self, breaker):
        async def attempt(behaviour, during):
            with suppress(DependencyError):
                await self.surface(breaker, behaviour, during, MARKER)

        yield attempt
