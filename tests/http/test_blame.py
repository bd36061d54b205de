"""The caller's impatience, its pool and its uploads never count against the server."""

import asyncio
import io
import time

import pytest

from tests.http.clients import Aiohttp, AsyncHttpx, AsyncHttpx2, Httpx, Httpx2, Requests, only
from tests.http.server import Handler
from tests.http.test_rules import until
from tests.support import counts


def usually_takes(breaker, clock, seconds):
    for _ in range(10):
        breaker.call(clock.advance, seconds)


@only(Httpx, AsyncHttpx, Httpx2, AsyncHttpx2, Requests)
async def test_a_tiny_timeout_is_ignored_from_the_first_call(client_for, server, make_breaker):
    breaker = make_breaker()
    client = client_for(breaker)
    server.does(Handler.hang)
    for _ in range(8):
        with pytest.raises(client.error):
            await client.fetch(server.url, timeout=0.005)
    assert (counts(breaker), breaker.state) == ({"ignored": 8}, "closed")


@pytest.mark.parametrize(("usual", "outcome"), [(30, "ignored"), (0.001, "timeout")])
async def test_a_timeout_counts_only_if_a_usual_call_would_have_met_it(
    client_for, server, make_breaker, clock, usual, outcome
):
    breaker = make_breaker()
    usually_takes(breaker, clock, usual)
    client = client_for(breaker)
    server.does(Handler.hang)
    with pytest.raises(client.error):
        await client.fetch(server.url, timeout=0.02)
    assert counts(breaker) == {"success": 10, outcome: 1}


async def test_the_breakers_own_timeout_always_counts(client_for, server, make_breaker, clock):
    breaker = make_breaker()
    usually_takes(breaker, clock, 30)
    breaker.reconfigure(timeout=0.02)
    client = client_for(breaker)
    server.does(Handler.hang)
    with pytest.raises(client.error):
        await client.fetch(server.url, timeout=20)
    assert counts(breaker) == {"success": 10, "timeout": 1}


@only(Httpx, AsyncHttpx, Httpx2, AsyncHttpx2, Requests)
async def test_a_connect_timeout_is_not_compared_with_a_whole_call(
    client_for, unreachable_url, make_breaker, clock
):
    breaker = make_breaker()
    usually_takes(breaker, clock, 30)
    client = client_for(breaker)
    with pytest.raises(client.error):
        await client.fetch(unreachable_url, timeout=0.06)
    assert counts(breaker) == {"success": 10, "timeout": 1}


async def test_waiting_for_the_pool_is_never_slow(client_for, server, make_breaker, clock):
    breaker = make_breaker(slow_after=0.2)
    client = client_for(breaker, connections=1)
    server.does(Handler.begin_body, Handler.hang, Handler.end_body)
    async with client.open(server.url) as (_, read):
        queued = asyncio.gather(*(client.fetch(server.url) for _ in range(4)))
        await until(lambda: breaker.snapshot().active == 5)
        await asyncio.sleep(0.1)
        clock.advance(60)
        breaker.call(int)  # The breaker looks for overdue calls when it admits one.
        server.released.set()
        await read()
    await queued
    assert (counts(breaker), breaker.state) == ({"success": 6}, "closed")


async def test_the_server_is_timed_once_the_pool_lets_a_request_go(
    client_for, server, make_breaker, clock
):
    breaker = make_breaker(slow_after=0.2)
    client = client_for(breaker, connections=1)
    server.does(Handler.begin_body, Handler.hang, Handler.end_body)
    async with client.open(server.url) as (_, read):
        server.does(lambda _: clock.advance(1), Handler.reply)
        queued = asyncio.create_task(client.fetch(server.url))
        await until(lambda: breaker.snapshot().active == 2)
        server.released.set()
        await read()
    await queued
    assert counts(breaker) == {"success": 1, "slow": 1}


@only(AsyncHttpx, AsyncHttpx2, Aiohttp)
async def test_a_cancellation_in_the_pool_is_ignored(client_for, server, make_breaker, clock):
    breaker = make_breaker()
    client = client_for(breaker, connections=1)
    server.does(Handler.begin_body, Handler.hang)
    async with client.open(server.url):
        queued = asyncio.create_task(client.fetch(server.url))
        await until(lambda: breaker.snapshot().active == 2)
        clock.advance(60)
        queued.cancel()
        await asyncio.wait([queued])
    assert counts(breaker) == {"success": 1, "ignored": 1}


async def test_a_slow_producer_does_not_make_a_slow_call(client_for, server, make_breaker, clock):
    def upload():
        for _ in range(3):
            clock.advance(60)
            breaker.call(int)
            yield b"piece"

    breaker = make_breaker(slow_after=0.2)
    server.does(Handler.read_upload, Handler.reply)
    await client_for(breaker).fetch(server.url, method="POST", body=upload())
    assert (counts(breaker), server.uploads) == ({"success": 4}, [b"piece" * 3])


@only(Httpx, Requests, Aiohttp)
async def test_a_file_that_cannot_be_read_does_not_count(client_for, server, make_breaker):
    class Broken(io.BufferedIOBase):
        def read(self, size=-1):
            raise ConnectionResetError("the network drive has gone")

    breaker = make_breaker()
    client = client_for(breaker)
    server.does(Handler.hang)
    with pytest.raises((client.error, ConnectionResetError)):
        if isinstance(client, Aiohttp):
            await client.client.post(server.url, data=Broken())
        else:
            await client.fetch(server.url, method="POST", body=Broken())
    assert counts(breaker) == {"ignored": 1}


@only(Aiohttp)
async def test_a_timeout_that_the_pool_used_up_is_ignored(client_for, server, make_breaker, clock):
    breaker = make_breaker()
    usually_takes(breaker, clock, 0.5)
    client = client_for(breaker, connections=1)
    server.does(Handler.begin_body, lambda _: time.sleep(0.4), Handler.end_body)
    async with client.open(server.url):
        server.does(Handler.hang)
        with pytest.raises(TimeoutError):
            await client.fetch(server.url, total=0.6)
    assert counts(breaker) == {"success": 11, "ignored": 1}


@pytest.mark.parametrize(("scheme", "status"), [("https", 407), ("https", 403), ("http", 407)])
async def test_a_proxys_refusal_is_a_failure(
    client_for, server, dead_url, make_breaker, scheme, status
):
    breaker = make_breaker()
    client = client_for(breaker, proxy=server.url)
    server.replies(status)
    if scheme == "http":
        assert (await client.fetch(dead_url)).status == status
    else:
        with pytest.raises(client.error, match=str(status)):
            await client.fetch(dead_url.replace("http", scheme))
    assert counts(breaker) == {"failure": 1}
