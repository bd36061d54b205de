"""A server passes its own circuit's wait on to its callers."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

import tripwatch.grpc
from tests.support import eventually, fail
from tripwatch import ConsecutiveFailures
from tripwatch.http.aiohttp import BreakerMiddleware


@pytest.fixture
def callers(make_breaker):
    return make_breaker("caller", trip=ConsecutiveFailures(1), open_for=0.5)


@pytest.mark.parametrize(("forced", "wait"), [(False, 8), (True, 1)])
async def test_a_rejection_becomes_503_with_retry_after(
    recipes, make_breaker, callers, clock, forced, wait
):
    database = make_breaker("database")

    @database
    async def orders(request):
        return web.Response()

    recipes.app.router.add_get("/", orders)
    server = TestServer(recipes.app, host="127.0.0.1")
    async with TestClient(server, middlewares=[BreakerMiddleware(callers)]) as client:
        assert (await client.get("/")).status == 200
        database.force_open() if forced else fail(database, 3)
        clock.advance(2.5)
        response = await client.get("/")
        assert (response.status, response.headers["Retry-After"]) == (503, str(wait))
        assert "database" not in await response.text()
    assert callers.snapshot().retry_after == wait


@pytest.mark.parametrize("shape", ["unary_unary", "unary_stream"])
def test_a_rejection_becomes_unavailable_with_pushback(recipes, make_breaker, callers, shape):
    database = make_breaker("database")
    fail(database, 3)

    def unary_unary(request, context):
        with recipes.aborting_when_rejected(context):
            return database.call(bytes)

    def unary_stream(request, context):
        with recipes.aborting_when_rejected(context):
            yield database.call(bytes)

    methods = {
        "unary_unary": grpc.unary_unary_rpc_method_handler(unary_unary),
        "unary_stream": grpc.unary_stream_rpc_method_handler(unary_stream),
    }
    server = grpc.server(
        ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler("a", methods)]
    )
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        with (
            tripwatch.grpc.insecure_channel(f"127.0.0.1:{port}", callers) as channel,
            pytest.raises(grpc.RpcError) as caught,
        ):
            list(getattr(channel, shape)(f"/a/{shape}")(b""))
    finally:
        server.stop(None).wait()
    assert caught.value.code() == grpc.StatusCode.UNAVAILABLE
    assert "database" not in caught.value.details()
    assert eventually(lambda: callers.snapshot().retry_after) == 10
