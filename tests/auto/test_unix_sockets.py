"""Clients call every Unix socket "localhost", and yet each socket is its own dependency."""

import asyncio
import socket
import tempfile
from contextlib import suppress
from functools import partial

import aiohttp
import httpx
import httpx2
import pytest
import requests
import urllib3
from aiohttp import web

import tripwatch

URL = "http://localhost/"


@pytest.fixture
async def folder():
    """The socket `up` in it answers, and there is no socket `down`."""

    async def answer(request):
        return web.Response()

    runner = web.ServerRunner(web.Server(answer))
    await runner.setup()
    with tempfile.TemporaryDirectory() as path:  # pytest's folders are too long for a socket.
        await web.UnixSite(runner, f"{path}/up").start()
        yield path
        await runner.cleanup()


async def with_httpx(library, path):
    with library.Client(transport=library.HTTPTransport(uds=path, verify=False)) as client:
        return (await asyncio.to_thread(client.get, URL)).status_code


async def with_async_httpx(library, path):
    transport = library.AsyncHTTPTransport(uds=path, verify=False)
    async with library.AsyncClient(transport=transport) as client:
        return (await client.get(URL)).status_code


async def with_aiohttp(path):
    async with aiohttp.ClientSession(connector=aiohttp.UnixConnector(path)) as session:
        return (await session.get(URL)).status


async def with_requests(path):
    """Docker's SDK has an adapter of this shape."""

    class Connection(urllib3.connection.HTTPConnection):
        def connect(self):
            self.sock = socket.socket(socket.AF_UNIX)
            self.sock.connect(path)

    class Pool(urllib3.HTTPConnectionPool):
        ConnectionCls = Connection

    class Adapter(requests.adapters.HTTPAdapter):
        socket_path = path

        def get_connection_with_tls_context(self, *args, **kwargs):
            return pool

    with requests.Session() as session, Pool("localhost") as pool:
        session.mount("http://", Adapter())
        return (await asyncio.to_thread(session.get, URL)).status_code


CLIENTS = {
    "httpx": partial(with_httpx, httpx),
    "httpx-async": partial(with_async_httpx, httpx),
    "httpx2": partial(with_httpx, httpx2),
    "httpx2-async": partial(with_async_httpx, httpx2),
    "requests": with_requests,
    "aiohttp": with_aiohttp,
}


@pytest.mark.parametrize("get", CLIENTS.values(), ids=CLIENTS)
async def test_a_dead_socket_does_not_open_the_circuit_of_another(folder, get):
    tripwatch.instrument(shadow=False)
    for _ in range(8):
        with suppress(OSError, httpx.ConnectError, httpx2.ConnectError):
            await get(f"{folder}/down")
    assert await get(f"{folder}/up") == 200
    trips = {each.name: bool(each.snapshot().last_opened) for each in tripwatch.breakers()}
    assert trips[f"http/unix:{folder}/down/localhost:80"] is True
    assert trips[f"http/unix:{folder}/up/localhost:80"] is False
