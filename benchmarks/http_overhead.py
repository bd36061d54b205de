"""What guarding adds to the client's CPU time for one request to a server on loopback."""

import asyncio
import multiprocessing
import os
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import aiohttp
import boto3
import httpx
import httpx2
import requests
from aiohttp import web
from botocore.config import Config

from benchmarks.sdk import configure_logging
from benchmarks.table import print_table
from benchmarks.timing import Batch, cpu_times, repeat
from tripwatch import BreakerGroup, CircuitBreaker, RejectedError
from tripwatch.adapter import Breakers
from tripwatch.http import botocore
from tripwatch.http.aiohttp import BreakerMiddleware
from tripwatch.http.httpx import guard_client
from tripwatch.http.requests import BreakerAdapter

# Bytes in the body, and requests in a round.
SIZES = {100: 60, 100_000: 30, 1_000_000: 10}

runner = asyncio.Runner()
closers: list[Callable[[], Awaitable[object]]] = []


def serve(listener: socket.socket) -> None:
    bodies = {str(size): bytes(size) for size in SIZES}

    async def answer(request: web.Request) -> web.Response:
        return web.Response(body=bodies[request.match_info["size"]])

    app = web.Application()
    app.router.add_get("/bucket/{size}", answer)
    web.run_app(app, sock=listener, print=None, access_log=None, shutdown_timeout=0.1)


def repeat_sync(get: Callable[[], object]) -> Batch:
    def attempt() -> None:
        with suppress(RejectedError):
            get()

    return repeat(attempt)


def repeat_async(get: Callable[[], Awaitable[object]]) -> Batch:
    async def batch(times: int) -> None:
        for _ in range(times):
            with suppress(RejectedError):
                await get()

    return lambda times: runner.run(batch(times))


def with_httpx(package: Any, breakers: Breakers | None, url: str) -> Batch:
    client = package.Client(trust_env=False)
    if breakers is not None:
        guard_client(client, breakers)
    return repeat_sync(partial(client.get, url))


def with_async_httpx(package: Any, breakers: Breakers | None, url: str) -> Batch:
    client = package.AsyncClient(trust_env=False)
    if breakers is not None:
        guard_client(client, breakers)
    closers.append(client.aclose)
    return repeat_async(partial(client.get, url))


def with_requests(breakers: Breakers | None, url: str) -> Batch:
    session = requests.Session()
    session.trust_env = False
    if breakers is not None:
        session.mount("http://", BreakerAdapter(breakers))
    return repeat_sync(partial(session.get, url))


@cache
def shared_connector() -> aiohttp.TCPConnector:
    """No two connections cost quite the same, which would move so quick a client by 0.01."""
    connector = aiohttp.TCPConnector()
    closers.append(connector.close)
    return connector


def with_aiohttp(breakers: Breakers | None, url: str) -> Batch:
    async def connect() -> aiohttp.ClientSession:
        middlewares = [] if breakers is None else [BreakerMiddleware(breakers)]
        return aiohttp.ClientSession(
            connector=shared_connector(), connector_owner=False, middlewares=middlewares
        )

    async def get() -> None:
        async with session.get(url) as response:
            await response.read()

    session = runner.run(connect())
    closers.append(session.close)
    return repeat_async(get)


def with_boto3(breakers: Breakers | None, url: str) -> Batch:
    endpoint, bucket, key = url.rsplit("/", 2)
    client = boto3.client(
        "s3",
        endpoint_url=endpoint,
        region_name="us-east-1",
        aws_access_key_id="dummy",
        aws_secret_access_key="dummy",
        config=Config(proxies={}),
    )
    if breakers is not None:
        botocore.guard_client(client, breakers)
    return repeat_sync(lambda: client.get_object(Bucket=bucket, Key=key)["Body"].read())


CLIENTS: dict[str, Callable[[Breakers | None, str], Batch]] = {
    "httpx": partial(with_httpx, httpx),
    "httpx, async": partial(with_async_httpx, httpx),
    "httpx2": partial(with_httpx, httpx2),
    "httpx2, async": partial(with_async_httpx, httpx2),
    "requests": with_requests,
    "aiohttp": with_aiohttp,
    "boto3": with_boto3,
}


def measure(client: str, port: int, size: int) -> list[object]:
    shut = CircuitBreaker("shut")
    shut.force_open()
    setups = {
        "bare": None,
        "breaker": CircuitBreaker("plain"),
        "group": BreakerGroup("hosts", timeout=30, max_concurrent=100),
        "rejected": shut,
    }
    url = f"http://127.0.0.1:{port}/bucket/{size}"
    batches = {name: CLIENTS[client](breakers, url) for name, breakers in setups.items()}
    # The small request has a limit to keep, and 31 rounds leave its ratio 0.02 uncertain.
    rounds = 31 if size > min(SIZES) else 501 if client == "aiohttp" else 151
    took = cpu_times(batches, times=SIZES[size], rounds=rounds)
    bare = took["bare"]
    return [client, size, bare, took["breaker"] / bare, took["group"] / bare, took["rejected"]]


def main() -> None:
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    configure_logging()
    with socket.create_server(("127.0.0.1", 0)) as listener, runner:
        server = multiprocessing.Process(target=serve, args=(listener,), daemon=True)
        server.start()
        port = listener.getsockname()[1]
        rows = [measure(client, port, size) for client in CLIENTS for size in SIZES]
        for close in closers:
            runner.run(close())
        server.terminate()
    print_table(
        "HTTP: the client's CPU time for a GET, no SDK set up",
        [
            *("client", "body, bytes", "bare, µs", "with a breaker, ratio"),
            *("with a group, timeout and limit, ratio", "a rejection, µs"),
        ],
        rows,
    )


if __name__ == "__main__":
    main()
