"""`key`, guarding twice, shadow mode, and rejections that travel."""

import asyncio
import json

import aiohttp
import httpx
import httpx2
import pytest
import requests
from celery import Celery

from tests.http.clients import CLIENTS, at_once
from tests.http.server import Handler
from tests.support import counts, fail, run_python
from tripwatch import BreakerGroup, CircuitOpenError, ConsecutiveFailures, RejectedError
from tripwatch.http import aiohttp as aiohttp_adapter
from tripwatch.http import httpx as httpx_adapter
from tripwatch.http import requests as requests_adapter


async def test_key_gives_each_tenant_a_circuit(client_for, server):
    tenants = BreakerGroup("tenants", trip=ConsecutiveFailures(1), open_for=600)
    client = client_for(tenants, key=lambda request: request.headers["X-Tenant"])
    server.answer = lambda handler: handler.reply(
        429 if handler.headers["X-Tenant"] == "a" else 200
    )
    await client.fetch(server.url, headers={"X-Tenant": "a"})
    with pytest.raises(CircuitOpenError, match="tenants/a"):
        await client.fetch(server.url, headers={"X-Tenant": "a"})
    assert (await client.fetch(server.url, headers={"X-Tenant": "b"})).status == 200
    with pytest.raises(KeyError):
        await client.fetch(server.url)
    assert sorted(tenants) == ["a", "b"]


async def test_a_bad_key_is_refused(client_for, make_breaker):
    with pytest.raises(ValueError, match="give a BreakerGroup"):
        client_for(make_breaker(), key=str)
    with pytest.raises(TypeError, match="key='tenant'"):
        client_for(BreakerGroup("tenants"), key="tenant")


@pytest.mark.parametrize("package", [httpx, httpx2])
def test_httpx_guarded_twice_counts_once(server, make_breaker, package):
    breaker, other = make_breaker(), make_breaker("other")
    with package.Client() as client:
        assert not httpx_adapter.is_guarded(client)
        for each in (breaker, breaker, other):
            assert httpx_adapter.guard_client(client, each) is client
        assert httpx_adapter.is_guarded(client)
        client.get(server.url)
    assert counts(breaker) == counts(other) == {"success": 1}


async def test_aiohttp_guarded_twice_counts_once(server, make_breaker):
    breaker, other = make_breaker(), make_breaker("other")
    middlewares = [aiohttp_adapter.BreakerMiddleware(each) for each in (breaker, other, breaker)]
    async with (
        aiohttp.ClientSession(middlewares=middlewares) as session,
        aiohttp.ClientSession() as bare,
    ):
        await (await session.get(server.url)).read()
        assert aiohttp_adapter.is_guarded(session) and not aiohttp_adapter.is_guarded(bare)
    assert counts(breaker) == counts(other) == {"success": 1}


def test_a_session_tells_whether_it_is_guarded(make_breaker):
    session = requests.Session()
    assert not requests_adapter.is_guarded(session)
    session.mount("https://", requests_adapter.BreakerAdapter(make_breaker()))
    assert requests_adapter.is_guarded(session)


async def test_a_rejection_survives_celerys_json_backend(client_for, server, make_breaker):
    breaker, full = make_breaker(), make_breaker(max_concurrent=1)
    fail(breaker, 3)
    backend = Celery(backend="cache+memory://", set_as_current=False).backend
    with full.guard():
        for each in (breaker, full):
            with pytest.raises(RejectedError) as caught:
                await client_for(each).fetch(server.url)
            stored = json.dumps(backend.prepare_exception(caught.value, "json"))
            twin = backend.exception_to_python(json.loads(stored))
            assert isinstance(caught.value, type(twin)) and isinstance(twin, RejectedError)
            assert (type(twin).__name__, str(twin)) == (caught.typename, str(caught.value))


def broken_upload():
    yield b"some"
    raise ConnectionResetError("the caller's own bug")


SCENES = {
    "a 503": ([lambda handler: handler.reply(503)], dict),
    "an upload": (
        [Handler.read_upload, lambda handler: handler.reply(body=handler.server.uploads[-1])],
        lambda: {"method": "POST", "body": iter([b"one", b"two"])},
    ),
    "a broken upload": ([Handler.hang], lambda: {"method": "POST", "body": broken_upload()}),
    "a broken body": ([Handler.begin_body, Handler.hang_up], dict),
    "silence": ([Handler.hang], lambda: {"timeout": 0.2}),
    "a late answer": ([lambda handler: handler.server.released.wait(0.05), Handler.reply], dict),
}


@pytest.mark.parametrize(("steps", "options"), SCENES.values(), ids=SCENES)
@at_once(*CLIENTS)
async def test_a_shadow_breaker_changes_nothing(client_for, server, make_breaker, steps, options):
    async def outcome(client):
        server.replies()
        await client.fetch(server.url)  # On a busy machine, connecting could be what times out.
        server.does(*steps)
        try:
            return await client.fetch(server.url, **options())
        except Exception as error:
            return type(error), type(error.__cause__)

    breaker = make_breaker(shadow=True, slow_after=0.001)
    fail(breaker, 3)
    assert await outcome(client_for(breaker)) == await outcome(client_for(None))


async def test_a_shadow_breaker_keeps_the_responses_type(client_for, server, make_breaker):
    server.does(Handler.begin_body, Handler.hang)
    guarded, bare = await asyncio.gather(
        client_for(make_breaker(shadow=True)).start(server.url), client_for(None).start(server.url)
    )
    assert type(guarded) is type(bare)
    for response in (guarded, bare):
        is_async = isinstance(response, httpx.Response | httpx2.Response) and "Async" in str(
            type(response.stream)
        )
        await response.aclose() if is_async else response.close()
    assert type(getattr(guarded, "raw", None)) is type(getattr(bare, "raw", None))


@pytest.mark.parametrize(
    ("prelude", "package", "absent"),
    [
        ("import httpx2", "httpx2", "httpx"),
        ("sys.modules['httpx'] = None", "httpx2", "httpx"),
        ("sys.modules['httpx2'] = None", "httpx", "httpx2"),
        ("import httpx2; httpx2.alias_httpx()", "httpx", "requests"),
        ("", "httpx2", "requests"),
    ],
)
def test_either_httpx_package_is_enough_and_the_other_is_not_loaded(
    server, prelude, package, absent
):
    done = run_python(f"""
        import sys
        {prelude}
        import tripwatch
        from tripwatch.http.httpx import BreakerTransport, CircuitOpenError
        import {package} as package
        breaker = tripwatch.CircuitBreaker("api")
        client = package.Client(transport=BreakerTransport(breaker))
        print(client.get("{server.url}").text, sys.modules.get("{absent}"))
        breaker.force_open()
        try:
            client.get("{server.url}")
        except package.ConnectError as error:
            print(isinstance(error, CircuitOpenError))
    """)
    assert done.stdout.split() == ["fine", "None", "True"]
