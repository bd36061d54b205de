"""What is particular to aiohttp."""

import asyncio
from functools import partial

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from tests.http.clients import Aiohttp, only
from tests.http.server import Handler, Server
from tests.support import counts, fail
from tripwatch import CircuitOpenError
from tripwatch.http.aiohttp import BreakerMiddleware

pytestmark = only(Aiohttp)


async def test_its_own_retry_is_a_second_call_and_can_be_rejected(client_for, server, make_breaker):
    breaker = make_breaker()
    client = client_for(breaker)
    await client.fetch(server.url)
    fail(breaker, 2)
    server.does(Handler.hang_up)
    with pytest.raises(CircuitOpenError) as rejection:
        await client.fetch(server.url)
    assert counts(breaker) == {"success": 1, "failure": 3, "rejected": 1}
    assert isinstance(rejection.value.os_error, ConnectionRefusedError)


async def test_the_total_timeout_counts_unless_it_ends_a_stream(client_for, make_breaker):
    async def counts_after(step, read):
        breaker = make_breaker()
        with Server() as server, pytest.raises(TimeoutError):
            server.does(step, Handler.hang)
            async with await client_for(breaker).start(server.url, total=1) as response:
                await read(response)
        return counts(breaker)

    async def in_pieces(response):
        async for _ in response.content.iter_any():
            pass

    chunked, whole = partial(Handler.begin_body, chunked=True), aiohttp.ClientResponse.text
    *bodies, stream = await asyncio.gather(
        counts_after(lambda _: None, whole),
        counts_after(Handler.begin_body, whole),
        counts_after(Handler.begin_body, in_pieces),
        counts_after(chunked, whole),
        counts_after(chunked, in_pieces),
    )
    assert (bodies, stream) == ([{"timeout": 1}] * 4, {"ignored": 1})


async def test_a_break_in_a_streamed_body_counts(client_for, server, make_breaker):
    breaker = make_breaker()
    server.does(Handler.begin_body, Handler.hang, Handler.hang_up)
    with pytest.raises(aiohttp.ClientPayloadError):
        async with client_for(breaker).client.get(server.url) as response:
            async for _ in response.content.iter_any():
                server.released.set()
    assert counts(breaker) == {"failure": 1}


async def test_raise_for_status_counts_once(client_for, server, make_breaker):
    breaker = make_breaker()
    for status in (404, 503):
        server.replies(status)
        with pytest.raises(aiohttp.ClientResponseError):
            await client_for(breaker).client.get(server.url, raise_for_status=True)
    assert counts(breaker) == {"success": 1, "failure": 1}


async def test_a_websocket_is_a_success_once_it_is_open(client_for, make_breaker):
    async def echo(request):
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        await socket.send_str(await socket.receive_str())
        return socket

    breaker = make_breaker(timeout=30)
    async with (
        RawTestServer(echo, host="127.0.0.1") as server,
        client_for(breaker).client.ws_connect(server.make_url("/")) as socket,
    ):
        assert counts(breaker) == {"success": 1}
        await socket.send_str("hello")
        assert await socket.receive_str() == "hello"


@pytest.mark.parametrize(
    ("ours", "theirs"), [(0.05, {}), (None, {"total": 0.3}), (None, {"connect": 0.05})]
)
async def test_waiting_for_the_pool_is_not_the_servers_fault(
    client_for, server, make_breaker, clock, ours, theirs
):
    breaker, pool = make_breaker(), aiohttp.TCPConnector(limit=1)
    server.does(Handler.begin_body, Handler.hang)
    async with (
        aiohttp.ClientSession(connector=pool, middlewares=[BreakerMiddleware(breaker)]) as session,
        session.get(server.url),
    ):
        breaker.reconfigure(timeout=ours)
        asyncio.get_running_loop().call_soon(clock.advance, 5)
        with pytest.raises(TimeoutError):
            await session.get(server.url, timeout=aiohttp.ClientTimeout(**theirs))
    assert counts(breaker) == {"success": 1, "ignored": 1}
