"""The private attributes that the adapters use. A failure here means that a library has changed."""

import gzip

import aiohttp
import httpx
import httpx2
import pytest
import urllib3

from tests.http.server import Handler
from tripwatch.http import internals


@pytest.mark.parametrize("package", [httpx, httpx2])
@pytest.mark.parametrize("kind", ["Client", "AsyncClient"])
def test_an_httpx_clients_transports(package, kind):
    usual, mounted, wrapper = (package.MockTransport(print) for _ in range(3))
    client = getattr(package, kind)(transport=usual, mounts={"https://": mounted, "ftp://": None})
    assert internals.transports_of(client) == [usual, mounted]
    assert internals.transport_for(client, package.URL("https://a.test")) is mounted
    internals.wrap_transports(client, lambda transport: wrapper)
    for url in ("http://a.test", "https://a.test", "ftp://a.test"):
        assert internals.transport_for(client, package.URL(url)) is wrapper


@pytest.mark.parametrize("package", [httpx, httpx2])
def test_an_httpx_responses_decoder(package):
    plain = package.Response(200, content=b"body")
    packed = package.Response(200, headers={"Content-Encoding": "gzip"}, content=gzip.compress(b""))
    assert internals.decompressor_of(plain) is None
    assert callable(internals.decompressor_of(packed).decode)


def test_a_urllib3_responses_socket_and_pool(server):
    server.does(lambda handler: handler.head(200, {"Connection": "close"}), Handler.hang)
    with urllib3.HTTPConnectionPool("127.0.0.1", server.port) as pool:
        response = pool.request("GET", "/", preload_content=False)
        assert internals.socket_of(response).getpeername() == ("127.0.0.1", server.port)
        assert internals.pool_of(response) is pool
        response.close()


@pytest.mark.parametrize("limit", ["limit", "limit_per_host"])
async def test_an_aiohttp_requests_pool_and_traces(server, limit):
    async def look(request, handler):
        seen.append((internals.must_wait_for_pool(request), len(internals.traces_of(request))))
        assert internals.has_room_in_pool(request)
        assert handler.__name__ == internals.LAST_HANDLER
        response = await handler(request)
        seen.append(internals.must_wait_for_pool(request))
        assert not internals.has_room_in_pool(request)
        return response

    seen = []
    server.does(Handler.begin_body, Handler.hang)
    async with (
        aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(**{limit: 1}),
            middlewares=[look],
            trace_configs=[aiohttp.TraceConfig()],
        ) as session,
        session.get(server.url),
    ):
        assert seen == [(False, 1), True]
        assert list(internals.middlewares_of(session)) == [look]
