"""A breaker with no settings, in real time, against real gRPC and HTTP servers."""

import asyncio
import random
import time
from collections import Counter
from contextlib import asynccontextmanager

import aiohttp
import grpc

import tripwatch.grpc
from benchmarks.protection import servers
from benchmarks.protection.contenders import ours
from benchmarks.protection.outages import decisions, harm_of
from benchmarks.protection.scenarios import QUICKLY, Spell, down, requests
from benchmarks.table import print_table
from tripwatch import CircuitBreaker, RejectedError, State
from tripwatch.http.aiohttp import BreakerMiddleware

BATCH, AT_A_TIME = 10_000, 1_000
QUOTA_SECONDS, PAUSE_SECONDS = 20, 10


@asynccontextmanager
async def _grpc_client(port, breaker):
    async with tripwatch.grpc.aio.insecure_channel(f"127.0.0.1:{port}", breaker) as channel:
        method = channel.unary_unary(servers.METHOD)

        async def ask(request):
            try:
                await method(request.encode())
            except grpc.RpcError as error:
                return "rejected" if isinstance(error, RejectedError) else "failed"
            return "served"

        yield ask


@asynccontextmanager
async def _http_client(port, breaker):
    async with aiohttp.ClientSession(middlewares=[BreakerMiddleware(breaker)]) as session:

        async def ask(request):
            try:
                async with session.get(f"http://127.0.0.1:{port}/{request}") as response:
                    return "served" if response.ok else "failed"
            except RejectedError:
                return "rejected"

        yield ask


CLIENTS = {"gRPC": _grpc_client, "HTTP": _http_client}


async def _on_schedule(ask, schedule):
    """Make each request at its time, whatever has become of the earlier ones."""
    calls, start = [], time.monotonic()
    for at, request in schedule:
        await asyncio.sleep(start + at - time.monotonic())
        calls.append(asyncio.create_task(ask(request)))
    return await asyncio.gather(*calls)


def _evenly(request, rate, seconds):
    return ((index / rate, request) for index in range(rate * seconds))


def _batch(errors):
    async def check(ask, breaker, server, rng):
        items = ["fail" if rng.random() < errors else "well" for _ in range(BATCH)]
        semaphore = asyncio.Semaphore(AT_A_TIME)

        async def work(item):
            async with semaphore:
                return await ask(item)

        served = (await asyncio.gather(*map(work, items))).count("served")
        return f"{1 - served / items.count('well'):.2%}"

    return check


async def _quota(ask, breaker, server, rng):
    await asyncio.sleep(1 - time.monotonic() % 1)  # The quota is renewed on the second.
    ends = Counter(await _on_schedule(ask, _evenly("quota", 3 * servers.QUOTA, QUOTA_SECONDS)))
    used = ends["served"] / (servers.QUOTA * QUOTA_SECONDS)
    return f"{used:.1%} ({ends['failed']:,} failed, {ends['rejected']:,} rejected)"


async def _pause(ask, breaker, server, rng):
    async def seconds_until(is_closed, limit):
        start = time.monotonic()
        while (breaker.state is State.CLOSED) != is_closed:
            if time.monotonic() - start > limit:
                return "never"
            await asyncio.sleep(0.02)
        return f"{time.monotonic() - start:.1f} s"

    traffic = asyncio.create_task(_on_schedule(ask, _evenly("well", 50, PAUSE_SECONDS + 8)))
    await asyncio.sleep(2)
    server.pause()
    opens, _ = await asyncio.gather(
        seconds_until(False, PAUSE_SECONDS), asyncio.sleep(PAUSE_SECONDS)
    )
    server.resume()
    closes = await seconds_until(True, 6)
    await traffic
    return f"{opens}, {closes}"


async def _outage(ask, breaker, server, rng):
    well = Spell(3, errors=0, latency=servers.TAKES)
    calls = list(requests([well, down(15, fails_after=QUICKLY), well], 100, rng))
    ends = await _on_schedule(ask, ((each.at, "fail" if each.sick else "well") for each in calls))
    real = harm_of(zip(calls, (end != "rejected" for end in ends), strict=True))
    return "{} + {} ({} + {})".format(*real, *harm_of(decisions(ours(), calls)))


CHECKS = [
    (f"a batch of {BATCH:,} with 1% quick errors: good items lost", _batch(0.01), "under 1%"),
    ("the same with 15%", _batch(0.15), "under 1%"),
    ("three times the quota is asked for: quota used", _quota, "90%"),
    ("SIGSTOP, then SIGCONT: time to open, time to close", _pause, "5 s, 5 s"),
    ("a 15 s outage at 100 calls/s: harm (and in the simulation)", _outage, ""),
]


async def _run(check, protocol, server, seed):
    breaker = CircuitBreaker("live")
    async with CLIENTS[protocol](server.port, breaker) as ask:
        return await check(ask, breaker, server, random.Random(seed))


def report(seed):
    def result(check, protocol):
        with servers.running(protocol) as server:
            return asyncio.run(_run(check, protocol, server, seed))

    rows = [
        (label, *(result(check, protocol) for protocol in CLIENTS), target)
        for label, check, target in CHECKS
    ]
    print_table("In real time, with no settings", ("check", *CLIENTS, "must reach"), rows)
