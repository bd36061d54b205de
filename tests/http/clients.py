"""The guarded clients behind one async face, so that each test runs over all of them."""

import asyncio
import inspect
import ssl
from contextlib import asynccontextmanager
from functools import wraps
from typing import NamedTuple

import aiohttp
import httpx
import httpx2
import pytest
import requests
import urllib3

from tests.http.server import Server
from tripwatch.http.aiohttp import BreakerMiddleware
from tripwatch.http.httpx import AsyncBreakerTransport, BreakerTransport
from tripwatch.http.requests import BreakerAdapter

# Loading the usual certificates for every client would be most of the suite's time.
NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


class Reply(NamedTuple):
    status: int
    body: bytes


class Face:
    async def fetch(self, url, **options):
        async with self.open(url, **options) as (status, read):
            return Reply(status, await read())


class Httpx(Face):
    package = httpx
    connect_error, timeout_error, error = httpx.ConnectError, httpx.ReadTimeout, httpx.HTTPError

    def __init__(self, breakers, connections=100, proxy=None, **options):
        limits = self.package.Limits(max_connections=connections)
        pool = self.package.HTTPTransport(verify=NO_CERTIFICATES, limits=limits, proxy=proxy)
        transport = BreakerTransport(breakers, pool, **options) if breakers else pool
        self.client = self.package.Client(transport=transport)

    def request(self, url, method="GET", body=None, timeout=None, headers=None):
        return self.client.build_request(
            method, url, content=body, timeout=timeout, headers=headers
        )

    async def start(self, url, **options):
        request = self.request(url, **options)
        return await asyncio.to_thread(
            self.client.send, request, stream=True, follow_redirects=True
        )

    @asynccontextmanager
    async def open(self, url, **options):
        response = await self.start(url, **options)
        try:
            yield response.status_code, lambda: asyncio.to_thread(response.read)
        finally:
            response.close()

    async def pieces(self, url, **options):
        response = await self.start(url, **options)
        return await asyncio.to_thread(b"".join, response.iter_bytes())

    async def close(self):
        self.client.close()


class AsyncHttpx(Httpx):
    def __init__(self, breakers, connections=100, proxy=None, **options):
        limits = self.package.Limits(max_connections=connections)
        pool = self.package.AsyncHTTPTransport(verify=NO_CERTIFICATES, limits=limits, proxy=proxy)
        transport = AsyncBreakerTransport(breakers, pool, **options) if breakers else pool
        self.client = self.package.AsyncClient(transport=transport)

    async def start(self, url, body=None, **options):
        request = self.request(url, body=body and as_async(body), **options)
        return await self.client.send(request, stream=True, follow_redirects=True)

    @asynccontextmanager
    async def open(self, url, **options):
        response = await self.start(url, **options)
        try:
            yield response.status_code, response.aread
        finally:
            await response.aclose()

    async def pieces(self, url, **options):
        response = await self.start(url, **options)
        return b"".join([piece async for piece in response.aiter_bytes()])

    async def close(self):
        await self.client.aclose()


class Httpx2(Httpx):
    package = httpx2
    connect_error, timeout_error, error = httpx2.ConnectError, httpx2.ReadTimeout, httpx2.HTTPError


class AsyncHttpx2(Httpx2, AsyncHttpx):
    pass


class Requests(Face):
    connect_error, error = requests.ConnectionError, requests.RequestException
    # A timeout in the body is a ConnectionError there.
    timeout_error = (requests.Timeout, requests.ConnectionError, urllib3.exceptions.TimeoutError)

    def __init__(self, breakers, connections=None, proxy=None, **options):
        self.client = requests.Session()
        self.client.trust_env = False
        self.client.proxies = {"all": proxy} if proxy else {}
        if connections:
            options |= {"pool_maxsize": connections, "pool_block": True}
        for scheme in ("http://", "https://") if breakers else ():
            self.client.mount(scheme, BreakerAdapter(breakers, **options))

    async def start(self, url, method="GET", body=None, stream=True, **options):
        return await asyncio.to_thread(
            self.client.request, method, url, data=body, stream=stream, **options
        )

    async def fetch(self, url, **options):
        response = await self.start(url, stream=False, **options)
        return Reply(response.status_code, response.content)

    async def pieces(self, url, **options):
        response = await self.start(url, **options)
        return await asyncio.to_thread(b"".join, response.iter_content(None))

    @asynccontextmanager
    async def open(self, url, **options):
        with await self.start(url, **options) as response:
            yield response.status_code, lambda: asyncio.to_thread(lambda: response.content)

    async def close(self):
        self.client.close()


class Aiohttp(Face):
    connect_error, error = aiohttp.ClientConnectorError, aiohttp.ClientError
    timeout_error = aiohttp.ServerTimeoutError

    def __init__(self, breakers, connections=100, proxy=None, **options):
        self.client = aiohttp.ClientSession(
            middlewares=[BreakerMiddleware(breakers, **options)] if breakers else [],
            connector=aiohttp.TCPConnector(limit=connections),
            proxy=proxy,
        )

    async def start(self, url, method="GET", body=None, timeout=None, total=None, headers=None):
        limits = aiohttp.ClientTimeout(total=total, sock_read=timeout)
        return await self.client.request(
            method, url, data=body and as_async(body), timeout=limits, headers=headers
        )

    @asynccontextmanager
    async def open(self, url, **options):
        async with await self.start(url, **options) as response:
            yield response.status, response.read

    async def pieces(self, url, **options):
        async with await self.start(url, **options) as response:
            return b"".join([piece async for piece in response.content.iter_any()])

    async def close(self):
        await self.client.close()


async def as_async(chunks):
    for chunk in chunks:
        yield chunk


CLIENTS = [Httpx, AsyncHttpx, Httpx2, AsyncHttpx2, Requests, Aiohttp]


def only(*kinds):
    """Run a test over these clients alone."""
    return pytest.mark.parametrize("client_for", kinds, indirect=True)


@asynccontextmanager
async def clients_of(kind):
    """Gives a function that makes clients of this kind, and closes them all."""
    made = []

    def client_for(breakers, **options):
        made.append(kind(breakers, **options))
        return made[-1]

    try:
        yield client_for
    finally:
        for client in made:
            await client.close()


def at_once(*kinds):
    """Run a test that waits out real time over these clients together, each with its own server."""

    def decorate(test):
        async def run_one(kind, fixtures):
            try:
                with Server() as server:
                    async with clients_of(kind) as client_for:
                        await test(client_for=client_for, server=server, **fixtures)
            except BaseException as error:
                error.add_note(f"with the client {kind.__name__}")
                raise

        @wraps(test)
        async def run(**fixtures):
            async with asyncio.TaskGroup() as tasks:
                for kind in kinds:
                    tasks.create_task(run_one(kind, fixtures))

        # pytest must not fill in the first two, which are `client_for` and `server`.
        run.__signature__ = inspect.Signature([*inspect.signature(test).parameters.values()][2:])
        return run

    return decorate
