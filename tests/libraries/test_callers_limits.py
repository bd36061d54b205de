"""The caller's own mistakes, where the error alone does not show them."""

import asyncio
from contextlib import suppress
from functools import partial

import aiohttp
import grpc
import pytest
from google.protobuf.wrappers_pb2 import BytesValue

import tripwatch.grpc.aio
from tests.grpc.server import Server as GrpcServer
from tests.http.server import Handler, Server
from tests.support import boom, counts

METHOD = "/test.Shop/unary_unary"


def with_aiohttp(**limits):
    async def get(url):
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(**limits)) as session:
            await session.get(url)

    with Server() as server:
        server.does(Handler.hang)
        asyncio.run(get(server.url))


def with_asyncio():
    asyncio.run(asyncio.wait_for(asyncio.Event().wait(), 0.005))


def with_grpc():
    with GrpcServer() as server, grpc.insecure_channel(server.target) as channel:
        channel.unary_unary(METHOD)(b"hang", timeout=0.005)


def with_grpc_aio():
    async def call(target):
        async with grpc.aio.insecure_channel(target) as channel:
            await channel.unary_unary(METHOD)(b"hang", timeout=0.005)

    with GrpcServer() as server:
        asyncio.run(call(server.target))


def outcome_of(breaker, clock, action, usual, took):
    breaker.call(clock.advance, usual)
    with pytest.raises((TimeoutError, grpc.RpcError)), breaker.guard():
        clock.advance(took)
        action()
    [outcome] = counts(breaker).keys() - {"success"}
    return outcome


@pytest.mark.parametrize(
    "action",
    [
        partial(with_aiohttp, total=0.005),
        partial(with_aiohttp, sock_read=0.005),
        partial(with_aiohttp, connect=1e-9),
        with_asyncio,
        with_grpc,
        with_grpc_aio,
    ],
)
@pytest.mark.parametrize(
    ("usual", "took", "outcome"),
    [(0.1, 0.005, "ignored"), (0.001, 0.005, "failure"), (30, 0.06, "failure")],
)
def test_a_tiny_timeout_that_is_not_stated_is_judged_by_the_calls_duration(
    make_breaker, clock, action, usual, took, outcome
):
    assert outcome_of(make_breaker(), clock, action, usual, took) == outcome


@pytest.mark.parametrize(
    "error",
    [
        TimeoutError(),
        aiohttp.ServerTimeoutError("made up"),
        grpc.aio.AioRpcError(grpc.StatusCode.DEADLINE_EXCEEDED, (), (), "Deadline Exceeded"),
    ],
)
def test_a_timeout_that_a_mock_raises_at_once_is_a_failure(make_breaker, clock, error):
    assert outcome_of(make_breaker(), clock, partial(boom, error), 0.1, 0.005) == "failure"


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(("size", "outcome"), [(5_000_000, "ignored"), (100, "failure")])
async def test_grpc_javas_general_error_is_ignored_only_for_an_oversized_request(
    make_breaker, is_async, size, outcome
):
    breaker, ours = make_breaker(), tripwatch.grpc.aio if is_async else tripwatch.grpc
    with GrpcServer() as server:
        server.details = "Application error processing RPC"
        channel = ours.insecure_channel(server.target, breaker)
        # The test's server reads what to answer from the bytes that it gets.
        method = channel.unary_unary(METHOD, request_serializer=lambda _: b"UNKNOWN")
        with suppress(grpc.RpcError):
            await method(BytesValue(value=bytes(size)))
        await channel.close() if is_async else channel.close()
    assert counts(breaker) == {outcome: 1}
