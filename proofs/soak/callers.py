"""Every way of calling. Each method makes exactly one call through the breaker of its name."""

import asyncio
import os
import random
import time
from contextlib import aclosing, suppress

import grpc
import httpx

import tripwatch.grpc
from tripwatch import CircuitBreaker, RejectedError
from tripwatch.demo.inventory_pb2 import Item
from tripwatch.demo.service import InventoryStub

EXPECTED = (ConnectionError, TimeoutError, RejectedError, grpc.RpcError, httpx.TransportError)
ITEM = Item(sku="a")

OPTIONS = {
    "function": {"slow_after": 0.1, "ramp_up": 1},
    "timed_function": {"timeout": 0.1, "max_concurrent": 4},
    "generator": {"slow_after": 0.1, "max_concurrent": 2, "shadow": True},
    "grpc_stream": {"timeout": 0.15},
    "default": {},
    "automatic": None,
    "coroutine": {"timeout": 0.1, "max_concurrent": 3},
    "impatient_task": {},
    "async_generator": {"slow_after": 0.1},
    "aio_stream": {"slow_after": 0.1},
}
ON_THREADS, IN_TASKS = list(OPTIONS)[:6], list(OPTIONS)[6:]
IN_CHILDREN = ("function", "timed_function")


class Callers:
    def __init__(self, world, store):
        self._world = world
        self.breakers = {
            name: CircuitBreaker(name, store=store, **options)
            for name, options in OPTIONS.items()
            if options is not None
        }
        tripwatch.instrument(shadow=False)
        self._website = httpx.Client(base_url=world.website.url, timeout=2)
        self.automatic()
        [self.breakers["automatic"]] = (
            each for each in tripwatch.breakers() if each.name.startswith("http/")
        )
        channel = tripwatch.grpc.insecure_channel(world.target, self.breakers["grpc_stream"])
        self._stub = InventoryStub(channel)

    def open_aio_channel(self):
        channel = tripwatch.grpc.aio.insecure_channel(
            self._world.target, self.breakers["aio_stream"]
        )
        self._aio_stub = InventoryStub(channel)
        return channel

    def _work(self):
        time.sleep(self._world.delay())

    async def _async_work(self):
        await asyncio.sleep(self._world.delay())

    def _rows(self):
        for _ in range(3):
            yield self._work()

    async def _async_rows(self):
        for _ in range(3):
            yield await self._async_work()

    def function(self):
        self.breakers["function"].call(self._work)

    def default(self):
        self.breakers["default"].call(self._work)

    def automatic(self):
        self._website.get("/")

    def timed_function(self):
        self.breakers["timed_function"].call(self._work)

    def generator(self):
        _read_or_drop(self.breakers["generator"](self._rows)())

    def grpc_stream(self):
        _read_or_drop(self._stub.WatchStock(ITEM))

    async def coroutine(self):
        await self.breakers["coroutine"].acall(self._async_work)

    async def impatient_task(self):
        async with asyncio.timeout(0.15), self.breakers["impatient_task"].guard():
            await self._async_work()

    async def async_generator(self):
        async with aclosing(self.breakers["async_generator"](self._async_rows)()) as rows:
            await _read_or_leave(rows)

    async def aio_stream(self):
        stream = self._aio_stub.WatchStock(ITEM, timeout=1)
        try:
            await _read_or_leave(stream)
        finally:
            stream.cancel()

    def fork(self, calls=10):
        """Whether a child, forked amid all this, counted its own calls and only those."""
        if child := os.fork():
            return os.waitpid(child, 0)[1] == 0
        status = 1
        try:
            self._world.health = "HEALTHY"
            for name in IN_CHILDREN * calls:
                with suppress(*EXPECTED):
                    getattr(self, name)()
            snapshots = [breaker.snapshot() for breaker in self.breakers.values()]
            counted = sum(sum(snapshot.calls.values()) for snapshot in snapshots)
            status = int(counted != 2 * calls or self.breakers["function"].snapshot().active != 0)
        finally:
            os._exit(status)


def _read_or_drop(stream):
    next(stream)
    if random.random() < 0.8:
        list(stream)
    else:  # Left in a cycle, for the collector to find on whichever thread it likes.
        litter = [stream]
        litter.append(litter)


async def _read_or_leave(stream):
    leave_early = random.random() < 0.2
    async for _ in stream:
        if leave_early:
            return
