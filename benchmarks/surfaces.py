"""CPU time for each plain surface and option, beside interlock-cb where it has the same."""

import asyncio
import logging
import subprocess
import sys
from collections import deque
from contextlib import suppress

import interlock

from benchmarks.overhead import broken, work
from benchmarks.table import print_table
from benchmarks.timing import cpu_times, repeat
from tripwatch import BreakerGroup, CircuitBreaker, ConsecutiveFailures, FailureRate, When


async def async_work():
    return None


def awaiting(operation):
    async def batch(times):
        for _ in range(times):
            await operation()

    return lambda times: asyncio.run(batch(times))


def in_block(manager):
    def operation():
        with manager():
            pass

    return repeat(operation)


def in_async_block(manager):
    async def operation():
        async with manager():
            pass

    return awaiting(operation)


def failing(guarded):
    def operation():
        with suppress(ConnectionError):
            guarded()

    return repeat(operation)


def surfaces():
    ours, peer = CircuitBreaker("surfaces"), interlock.CircuitBreaker(name="peer")

    def both(use):
        return use(ours), use(peer)

    yield "decorated function", *both(lambda each: repeat(each(work)))
    yield "`call`", *both(lambda each: repeat(lambda: each.call(work)))
    yield "decorated coroutine", *both(lambda each: awaiting(each(async_work)))
    yield (
        "`acall`",
        awaiting(lambda: ours.acall(async_work)),
        awaiting(lambda: peer.call(async_work)),
    )
    yield "`with guard()`", in_block(ours.guard), in_block(lambda: peer)
    yield "`async with guard()`", in_async_block(ours.guard), in_async_block(lambda: peer)
    yield "`admit`", repeat(lambda: ours.admit().succeed()), None
    never_trips = interlock.Config(minimum_number_of_calls=10**9, window_type="time_based")
    yield (
        "a failure",
        failing(CircuitBreaker("failing", trip=ConsecutiveFailures(10**9))(broken)),
        failing(interlock.CircuitBreaker(name="failing", config=never_trips)(broken)),
    )
    for label, options in {
        "`slow_after`": {"slow_after": 2},
        "`max_concurrent`": {"max_concurrent": 10},
        "`ramp_up`, closed": {"ramp_up": 30},
        "`failure_if`": {"failure_if": bool},
        "`shadow`": {"shadow": True},
        "`FailureRate(last=)`": {"trip": FailureRate(0.5, last=100)},
        "`FailureRate(within=)`": {"trip": FailureRate(0.5, within=60)},
        "`When(reset_every=)`": {"trip": When(bool, reset_every=5)},
    }.items():
        yield label, repeat(CircuitBreaker("option", **options)(work)), repeat(peer(work))
    timed = CircuitBreaker("timed", timeout=5)

    async def within_timeout():
        async with interlock.timeout(5):
            pass

    yield "`timeout`, coroutine", awaiting(timed(async_work)), awaiting(peer(within_timeout))
    yield "`timeout`, sync", repeat(timed(work)), repeat(peer(interlock.sync_timeout(5)(work)))
    group, registry = BreakerGroup("group"), interlock.Registry()
    yield (
        "a group's member",
        repeat(lambda: group["key"].call(work)),
        repeat(lambda: registry.get("key").call(work)),
    )
    yield "`snapshot`", *both(lambda each: repeat(each.snapshot))


def stream_rows():
    breaker = CircuitBreaker("streams")

    def rows(count):
        yield from range(count)

    async def async_rows(count):
        for row in range(count):
            yield row

    def reading(stream, count):
        return repeat(lambda: deque(stream(count), maxlen=0))

    def async_reading(stream, count):
        async def read():
            async for _ in stream(count):
                pass

        return awaiting(read)

    for label, stream, read in (
        ("generator", rows, reading),
        ("async generator", async_rows, async_reading),
    ):
        added = []
        for count in (1, 100, 1_000):
            contenders = {"ours": read(breaker(stream), count), "bare": read(stream, count)}
            costs = cpu_times(contenders, times=max(20, 2_000 // count))
            added.append((costs["ours"] - costs["bare"]) / count)
        yield label, *added


def import_ms(module):
    code = f"from time import process_time as now; t = now(); import {module}; print(now() - t)"
    return 1000 * min(
        float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(7)
    )


def main():
    logging.disable(logging.WARNING)
    table = []
    for label, ours, peer in surfaces():
        costs = cpu_times({"ours": ours, **({"peer": peer} if peer else {})}, times=2_000)
        beside = (costs["peer"], costs["ours"] / costs["peer"]) if peer else ("", "")
        table.append((label, costs["ours"], *beside))
    print_table("Surfaces and options, no SDK", ("use", "µs", "interlock-cb, µs", "ratio"), table)
    header = ("stream of", "1 item", "100 items", "1,000 items")
    print_table("Streams: µs added for each item", header, stream_rows())
    modules = ("tripwatch", "opentelemetry.trace, opentelemetry.metrics, structlog", "interlock")
    print_table("Import", ("import", "ms"), [(module, import_ms(module)) for module in modules])


if __name__ == "__main__":
    main()
