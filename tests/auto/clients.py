"""One call through each client, made as its own manual shows. Each makes a new client."""

import asyncio

import aiohttp
import botocore.session
import grpc
import httpx
import httpx2
import requests
from botocore.config import Config

import tripwatch

METHOD = "/test.Shop/unary_unary"
_aws = botocore.session.Session()


def s3(url):
    config = Config(retries={"total_max_attempts": 1})
    return _aws.create_client("s3", "us-east-1", None, True, None, url, "id", "key", config=config)


def _httpx(library):
    return lambda server: library.get(server.url, verify=False).raise_for_status().read()


def _async_httpx(library):
    async def get(server):
        async with library.AsyncClient(verify=False) as client:
            return (await client.get(server.url)).raise_for_status().read()

    return lambda server: asyncio.run(get(server))


def _requests(server):
    response = requests.get(server.url)
    response.raise_for_status()
    return response.content


async def _aiohttp(server):
    async with aiohttp.request("GET", server.url, raise_for_status=True) as response:
        return await response.read()


def _grpc(server):
    with grpc.insecure_channel(server.target) as channel:
        return channel.unary_unary(METHOD)(server.request)


async def _async_grpc(server):
    async with grpc.aio.insecure_channel(server.target) as channel:
        return await channel.unary_unary(METHOD)(server.request)


CLIENTS = {
    "httpx": _httpx(httpx),
    "httpx-async": _async_httpx(httpx),
    "httpx2": _httpx(httpx2),
    "httpx2-async": _async_httpx(httpx2),
    "requests": _requests,
    "aiohttp": lambda server: asyncio.run(_aiohttp(server)),
    "botocore": lambda server: s3(server.url).get_object(Bucket="b", Key="k")["Body"].read(),
    "grpc": _grpc,
    "grpc-async": lambda server: asyncio.run(_async_grpc(server)),
}


def breaker_of(server):
    """The server's automatic breaker, or None."""
    found = [each for each in tripwatch.breakers() if each.name == server.circuit]
    return found[-1] if found else None


def counted(server):
    breaker = breaker_of(server)
    calls = breaker.snapshot().calls if breaker else {}
    return {str(outcome): count for outcome, count in calls.items() if count}
