"""Fallbacks on undecorated functions, whose HTTP client or gRPC channel has the breaker."""

import asyncio

import aiohttp
import httpx
import pytest
import requests

import tripwatch.grpc
from tests.grpc.server import Server as GrpcServer
from tests.http.clients import CLIENTS, NO_CERTIFICATES
from tests.http.conftest import server as server
from tests.support import counts
from tripwatch import RejectedError, fallback
from tripwatch.fallbacks import Default, Defer, LastGood, Replayed, SQLiteQueue, names
from tripwatch.http.aiohttp import BreakerMiddleware
from tripwatch.http.httpx import BreakerTransport
from tripwatch.http.requests import BreakerAdapter


@pytest.fixture
def breaker(make_breaker):
    return make_breaker()


@pytest.fixture(params=["httpx", "requests"])
def get(request, server):
    """Makes a function that gets a response, through a breaker in the client if one is given."""
    clients = []

    def get(breaker=None, stream=False):
        if request.param == "httpx":
            pool = httpx.HTTPTransport(verify=NO_CERTIFICATES)
            client = httpx.Client(transport=BreakerTransport(breaker, pool) if breaker else pool)
            clients.append(client)
            return lambda: client.send(client.build_request("GET", server.url), stream=stream)
        clients.append(session := requests.Session())
        session.trust_env = False
        if breaker:
            session.mount("http://", BreakerAdapter(breaker))
        return lambda: session.get(server.url, stream=stream)

    yield get
    for client in clients:
        client.close()


@pytest.mark.parametrize("kind", CLIENTS)
async def test_a_good_answer_then_a_503_then_an_open_circuit(kind, server, breaker, signals):
    client = kind(breaker)
    fetch = fallback(LastGood(shared=True))(client.fetch)
    assert await fetch(server.url) == (200, b"fine")
    server.replies(503, b"down")
    assert [await fetch(server.url) for _ in range(4)] == [(503, b"down")] * 3 + [(200, b"fine")]
    await client.close()
    assert signals.value("fallbacks", name="test", **{names.OUTCOME: "answered"}) == 1
    assert signals.spans[-1].name == "circuit_breaker.fallback test"


@pytest.mark.parametrize("judge", ["adapter", "failure_if", "nobody"])
def test_the_good_response_itself_is_served(get, server, breaker, judge):
    if judge == "failure_if":
        breaker.reconfigure(failure_if=lambda response: response.status_code == 503)
    fetch = fallback(LastGood(shared=True))(get(breaker) if judge == "adapter" else breaker(get()))
    fetch().headers["changed"] = "yes"
    server.replies(503, b"down")
    assert [fetch().status_code for _ in range(3)] == [503] * 3
    if judge == "nobody":
        breaker.force_open()
    served = fetch()
    assert (served.status_code, served.text, "changed" in served.headers) == (200, "fine", False)


def test_an_unread_response_is_neither_read_nor_kept(get, server, breaker):
    server.does(lambda handler: handler.begin_body(), lambda handler: handler.hang())
    stream = get(breaker, stream=True)
    fetch = fallback(LastGood(shared=True), Default(None))(lambda: {"response": stream()})
    fetch()["response"].close()
    breaker.force_open()
    assert fetch() is None


async def test_an_aiohttp_response_is_not_kept(server, breaker):
    async with aiohttp.ClientSession(middlewares=[BreakerMiddleware(breaker)]) as session:

        @fallback(LastGood(shared=True), Default(None))
        async def fetch():
            return await session.get(server.url)

        assert await (await fetch()).text() == "fine"
        breaker.force_open()
        assert await fetch() is None


def test_a_replay_that_got_a_503_is_not_done(get, server, breaker, tmp_path):
    with SQLiteQueue(tmp_path / "calls.db") as queue:
        post = fallback(Defer(queue, name="post"))(breaker(get(breaker)))
        breaker.force_open(), post(), breaker.reset()
        server.replies(503)
        assert queue.replay() == Replayed(failed=1)


def test_grpc_calls_fall_back_and_futures_and_streams_are_refused(breaker, signals):
    with GrpcServer() as server, tripwatch.grpc.insecure_channel(server.target, breaker) as channel:
        unary = channel.unary_unary("/test.Shop/unary_unary")
        stream = channel.unary_stream("/test.Shop/unary_stream")
        cached = fallback(LastGood(shared=True))
        ask = cached(unary)
        good = ask(b"succeed")
        for _ in ("closed", "open"):
            for lazy in (unary.future, stream):
                with pytest.raises(TypeError, match="too late for a fallback"):
                    cached(lazy)(b"succeed")
            breaker.force_open()
        assert ask(b"succeed") == good
    assert signals.value("fallbacks", name="test") == 1


async def test_aio_grpc_calls_fall_back(breaker, signals):
    with GrpcServer() as server:
        async with tripwatch.grpc.aio.insecure_channel(server.target, breaker) as channel:

            @fallback(LastGood(shared=True))
            async def ask():
                return await channel.unary_unary("/test.Shop/unary_unary")(b"succeed")

            good = await ask()
            breaker.force_open()
            assert await asyncio.gather(ask(), ask()) == [good, good]
    assert signals.value("fallbacks", name="test") == 2


@pytest.mark.parametrize("status", [403, 404])
@pytest.mark.parametrize("raises", [True, False])
@pytest.mark.parametrize("on", [RejectedError, Exception])
def test_a_healthy_no_drops_the_answer_and_is_never_hidden(
    get, server, breaker, status, raises, on
):
    send = get(breaker)

    @fallback(LastGood(shared=True), on=on)
    def fetch():
        response = send()
        if raises:
            response.raise_for_status()
        return response

    assert fetch().text == "fine"
    server.replies(status)
    if raises:
        with pytest.raises((httpx.HTTPStatusError, requests.HTTPError)):
            fetch()
    else:
        assert fetch().status_code == status
    breaker.force_open()
    with pytest.raises(RejectedError):
        fetch()


def test_other_handlers_still_answer_a_healthy_no_if_on_says_so(get, server, breaker):
    send = get(breaker)
    spare = fallback(LastGood(shared=True), Default("spare"), on=Exception)

    @spare
    def fetch():
        send().raise_for_status()
        return "real"

    fetch()
    server.replies(503)
    assert fetch() == "real"
    server.replies(404)
    assert fetch() == "spare"


def test_an_answer_that_took_a_retry_through_a_guarded_client_is_kept(get, server, breaker):
    send = get(breaker)

    @fallback(LastGood(shared=True))
    def fetch():
        send()
        server.replies(200)
        return send().text

    server.replies(503)
    assert (fetch(), counts(breaker)) == ("fine", {"failure": 1, "success": 1})
    breaker.force_open()
    assert fetch() == "fine"


def test_a_replay_that_met_a_503_and_retried_is_done(get, server, breaker, tmp_path):
    send, statuses = get(breaker), []
    with SQLiteQueue(tmp_path / "calls.db") as queue:

        @fallback(Defer(queue))
        @breaker
        def charge():
            statuses.append(send().status_code)
            server.replies(200)
            statuses.append(send().status_code)

        breaker.force_open(), charge(), breaker.reset()
        server.replies(503)
        assert [queue.replay(), queue.replay()] == [Replayed(done=1), Replayed()]
    assert statuses == [503, 200]


def test_a_503_keeps_the_answer_even_if_the_breaker_does_not_count_it(get, server, breaker):
    breaker.reconfigure(failure_on=ConnectionError)
    send = get()
    fetch = fallback(LastGood(shared=True), on=Exception)(
        breaker(lambda: send().raise_for_status())
    )
    fetch(), server.replies(503), fetch()
    assert counts(breaker) == {"success": 2}
