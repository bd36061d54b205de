"""What `instrument` does to each client."""

import asyncio
import gc
import threading
import time
from contextlib import suppress
from unittest import mock

import aiohttp
import grpc
import httpx
import pytest
import requests
from grpc import insecure_channel
from grpc.aio import insecure_channel as aio_insecure_channel
from grpc.experimental import ChannelOptions
from requests.adapters import HTTPAdapter

import tripwatch
from tests.auto.clients import METHOD, breaker_of, counted, s3
from tests.auto.conftest import HttpServer
from tests.support import counts, eventually, free_port
from tripwatch import CircuitOpenError
from tripwatch.cli import main
from tripwatch.config import ConfigError, loader

TRIPS_AT_3 = "[defaults]\ntrip = { consecutive_failures = 3 }\nopen_for = 600\n"


def outcome_of(call):
    try:
        return call()
    except Exception as error:
        status = error.code() if isinstance(error, grpc.RpcError) else str(error)
        return type(error), status


def test_clients_made_for_each_call_share_one_circuit(server, call):
    tripwatch.instrument()
    call(), call()
    eventually(lambda: counted(server) == {"success": 2})


def test_shadow_trips_but_changes_no_result_or_error(server, call, settings):
    good = outcome_of(call)
    tripwatch.instrument(config=settings(TRIPS_AT_3 + "max_concurrent = 1"))
    assert outcome_of(call) == good
    server.fails()
    outcomes = [outcome_of(call) for _ in range(5)]
    eventually(lambda: counted(server) == {"success": 1, "failure": 5})
    assert breaker_of(server).state == "open"
    tripwatch.uninstrument()
    assert outcomes == [outcome_of(call)] * 5


def test_enforcing_rejects_with_the_clients_own_error(server, call, settings):
    tripwatch.instrument(shadow=False, config=settings(TRIPS_AT_3))
    server.fails()
    for _ in range(3):
        outcome_of(call)
    with pytest.raises(CircuitOpenError) as caught:
        call()
    assert any("tripwatch" not in base.__module__ for base in type(caught.value).__mro__[:-4])
    assert len(server.calls) == 3


def test_a_timeout_applies_only_when_enforcing(server, call, settings):
    path = settings('[defaults]\ntimeout = "50ms"')
    tripwatch.instrument(config=path)
    server.hangs_for(0.1)
    call()
    tripwatch.instrument(shadow=False, config=path)
    server.hangs_for(30)
    outcome_of(call)
    eventually(lambda: counted(server) == {"timeout": 1})


def test_editing_the_file_enforces_one_circuit_and_brings_its_timeout(web, settings, monkeypatch):
    monkeypatch.setattr(loader, "POLL_EVERY", 0.01)
    tripwatch.instrument(config=settings("[defaults]\ntimeout = 7"))
    with HttpServer() as other:
        requests.get(web.url), requests.get(other.url)
    settings(f'[defaults]\ntimeout = 7\n[breakers."{web.circuit}"]\nshadow = false')

    def timeout(server):
        return breaker_of(server).admit(handles_timeout=True).timeout

    eventually(lambda: timeout(web) == 7)
    assert timeout(other) is None and breaker_of(other).snapshot().mode == "shadow"
    settings("[defaults]\ntimeout = 7")
    eventually(lambda: timeout(web) is None)


def test_a_bad_file_in_code_raises_and_changes_nothing(web, settings):
    tripwatch.instrument()
    requests.get(web.url)
    with pytest.raises(ConfigError, match="names no circuit"):
        tripwatch.instrument(config=settings("[breakers.payments]"))
    with pytest.raises(TypeError, match="shadow"):
        tripwatch.instrument(shadow="no")
    requests.get(web.url)
    assert counted(web) == {"success": 2}


def test_a_refused_connection_is_a_failure(kind, server, call):
    server.port = free_port()
    server.url, server.target = f"http://127.0.0.1:{server.port}/", f"127.0.0.1:{server.port}"
    bare = outcome_of(call)
    tripwatch.instrument()
    assert outcome_of(call)[0] is bare[0]
    eventually(lambda: counted(server) == {"failure": 1})


async def test_clients_made_before_are_guarded_until_uninstrument(web, rpc, settings):
    send = HTTPAdapter.send
    session, client, bucket = requests.Session(), httpx.Client(verify=False), s3(web.url)
    with insecure_channel(rpc.target) as channel, session, client:
        stub = channel.unary_unary(METHOD)
        async with aiohttp.ClientSession() as async_session:
            tripwatch.instrument(shadow=False)
            async with aio_insecure_channel(rpc.target) as async_channel:

                async def call_all():
                    session.get(web.url), client.get(web.url), bucket.head_bucket(Bucket="b")
                    await (await async_session.get(web.url)).read()
                    stub(b"succeed"), await async_channel.unary_unary(METHOD)(b"succeed")

                await call_all()
                guards = [breaker_of(web), breaker_of(rpc)]
                for breaker in guards:
                    breaker.force_open()
                tripwatch.uninstrument()
                await call_all()
                assert list(map(counts, guards)) == [{"success": 4}, {"success": 2}]
                assert HTTPAdapter.send is send

                tripwatch.instrument()
                await call_all()
                assert [counted(web), counted(rpc)] == [{"success": 4}, {"success": 2}]
                del guards, breaker
                tripwatch.uninstrument()
                gc.collect()
                assert breaker_of(web) is breaker_of(rpc) is None


def test_subclasses_mounts_and_proxies_are_guarded(web):
    class Adapter(HTTPAdapter):
        def send(self, request, **options):
            return super().send(request, **options)

    class Retrying(httpx.BaseTransport):
        def handle_request(self, request):
            return httpx.HTTPTransport(verify=False).handle_request(request=request)

    tripwatch.instrument()
    with requests.Session() as session:
        session.mount("http://", Adapter())
        session.get(web.url)
    httpx.Client(mounts={"http://": Retrying()}, verify=False).get(web.url)
    assert counted(web) == {"success": 2}

    # Only the proxy is connected to, and the circuit is that of the host behind it.
    httpx.get("http://shop.invalid/", proxy=web.url, verify=False)
    requests.get("http://shop.invalid/", proxies={"http": web.url})
    assert counted(mock.Mock(circuit="http/shop.invalid:80")) == {"success": 2}


def test_mocks_and_apps_in_this_process_are_no_dependency(web):
    def app(environ, start_response):
        start_response("503 Service Unavailable", [])
        return []

    tripwatch.instrument()
    for transport in httpx.WSGITransport(app), httpx.MockTransport(lambda _: httpx.Response(503)):
        assert httpx.Client(transport=transport).get(web.url).status_code == 503
    assert breaker_of(web) is None


async def test_aiohttp_middlewares_run_as_before(web):
    seen = []

    def noting(name):
        return lambda request, handler: seen.append(name) or handler(request)

    tripwatch.instrument()
    async with aiohttp.ClientSession(middlewares=[noting("session")]) as session:
        for middlewares in None, [noting("request")], ():
            await (await session.get(web.url, middlewares=middlewares)).read()
    assert seen == ["session", "request"] and counted(web) == {"success": 3}


def test_a_wait_for_the_clients_own_pool_is_not_slow(web, settings):
    tripwatch.instrument(config=settings('[defaults]\nslow_after = "500ms"'))
    with requests.Session() as session:
        session.mount("http://", HTTPAdapter(pool_maxsize=1, pool_block=True))
        held = session.get(web.url, stream=True)
        waiting = threading.Thread(target=session.get, args=(web.url,))
        waiting.start()
        time.sleep(0.6)
        assert held.content
        waiting.join()
    assert counted(web) == {"success": 2}


@pytest.mark.parametrize("options", [(), [(ChannelOptions.SingleThreadedUnaryStream, 1)]])
def test_every_form_of_sync_grpc_call(rpc, options):
    def every_form(channel, request):
        unary, upload = channel.unary_unary(METHOD), channel.stream_unary("/test.Shop/stream_unary")
        extras = {"timeout": 60, "metadata": [("tenant", "a")]}
        forms = [
            lambda: unary(request=request, **extras),
            lambda: unary.with_call(request, 60, extras["metadata"])[1].code(),
            lambda: unary.future(request, **extras).result(),
            lambda: upload(request_iterator=iter([request]), **extras),
            lambda: upload.with_call(iter([request]), **extras)[0],
            lambda: upload.future(iter([request]), **extras).result(),
            lambda: list(channel.unary_stream("/test.Shop/unary_stream")(request, **extras)),
            lambda: list(
                channel.stream_stream("/test.Shop/stream_stream")(iter([request]), **extras)
            ),
        ]
        return list(map(outcome_of, forms))

    with grpc.insecure_channel(rpc.target, options) as channel:
        bare = every_form(channel, b"succeed"), every_form(channel, b"fail")
        tripwatch.instrument()
        assert (every_form(channel, b"succeed"), every_form(channel, b"fail")) == bare
    assert all(c.metadata["tenant"] == "a" and 30 < c.time_remaining < 61 for c in rpc.calls)
    eventually(lambda: counted(rpc) == {"success": 8, "failure": 8})


def test_a_call_from_a_futures_callback_is_guarded(rpc):
    tripwatch.instrument()
    with grpc.insecure_channel(rpc.target) as channel:
        first = channel.unary_unary(METHOD).future(b"succeed")
        first.add_done_callback(lambda _: channel.unary_unary(METHOD)(b"succeed"))
        eventually(lambda: counted(rpc) == {"success": 2})


def test_each_grpc_service_has_its_circuit_and_health_checks_have_none(rpc):
    tripwatch.instrument()
    with grpc.insecure_channel(f"dns:///{rpc.target}") as channel:
        for method in METHOD, "/test.Bank/unary_unary", "/grpc.health.v1.Health/Check":
            with suppress(grpc.RpcError):
                channel.unary_unary(method)(b"succeed")
    names = {each.name for each in tripwatch.breakers() if rpc.target in each.name}
    assert names == {rpc.circuit, f"grpc/{rpc.target}/test.Bank"}


async def test_an_asyncio_call_knows_its_time_remaining(rpc):
    tripwatch.instrument()
    async with grpc.aio.insecure_channel(rpc.target) as channel:
        call = channel.unary_unary(METHOD)(b"succeed", timeout=60)
        await asyncio.sleep(0)
        assert 30 < call.time_remaining() <= 60
        await call


@pytest.mark.parametrize(
    "name",
    [
        *("http/api.stripe.com", "http/10.0.0.1", "http/https://stripe.com:443"),
        *("grpc/*.local:50051", "grpc/dns:///stock:50051/*", "grpc/stock:50051/shop.Stock/Get"),
    ],
)
def test_a_name_that_can_match_no_circuit_is_refused(name, settings):
    with pytest.raises(ConfigError, match="can match no circuit; name one as in"):
        tripwatch.instrument(config=settings(f'[breakers."{name}"]'))


def test_check_takes_every_form_of_name_and_does_not_guess_the_mode(settings, capsys):
    names = "http/*", "http/*:443", "http/[::1]:80", "http/api.*", "grpc/*.Stock", "grpc/a:1/b.C"
    names += "http/unix:/run/docker.sock/localhost:80", "http/unix:/run/docker.sock/*"
    path = settings("".join(f'[breakers."{name}"]\nprobes = 3\n' for name in names))
    assert main(["check", "--auto", str(path)]) == 0
    shown = capsys.readouterr().out
    assert all(name in shown for name in names) and "shadow =" not in shown


async def test_aiohttps_requests_can_still_be_mocked():
    tripwatch.instrument()
    with mock.patch.object(aiohttp.ClientSession, "_request", return_value="canned"):
        async with aiohttp.ClientSession() as session:
            assert await session.get("http://127.0.0.1:1") == "canned"
