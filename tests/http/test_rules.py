"""What counts, the same for every client."""

import asyncio
import copy
import gc
import gzip
import pickle
import time
from functools import partial
from types import SimpleNamespace

import httpx
import httpx2
import pytest
from structlog.contextvars import bound_contextvars

from tests.contract import call_logs, call_spans
from tests.http.clients import CLIENTS, Aiohttp, AsyncHttpx, at_once, only
from tests.http.server import Handler, Server
from tests.support import counts, fail
from tripwatch import (
    BreakerGroup,
    CircuitOpenError,
    ConcurrencyLimitError,
    ConsecutiveFailures,
)
from tripwatch.fallbacks import LastGood, fallback

framings = pytest.mark.parametrize(
    "begin", [Handler.begin_body, partial(Handler.begin_body, chunked=True)], ids=["size", "chunks"]
)


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.005)


@pytest.mark.parametrize(
    ("statuses", "outcome"),
    [((429, 500, 502, 503, 504, 599), "failure"), ((200, 400, 401, 404, 408, 501), "success")],
)
async def test_the_status_decides_and_the_response_is_returned(
    client_for, server, make_breaker, statuses, outcome
):
    breaker = make_breaker(trip=ConsecutiveFailures(99))
    client = client_for(breaker)
    for status in statuses:
        server.replies(status, b"why")
        assert await client.fetch(server.url) == (status, b"why")
    assert counts(breaker) == {outcome: 6}
    assert len(set(server.peers)) == 1, "the connection was not kept"


async def test_the_failing_statuses_can_be_chosen(client_for, server, make_breaker):
    breaker = make_breaker()
    client = client_for(breaker, failure_statuses={408})
    for status in (408, 500, 503):
        server.replies(status)
        await client.fetch(server.url)
    assert counts(breaker) == {"failure": 1, "success": 2}


@pytest.mark.parametrize("statuses", [503, "503", {5}, ["503"]])
async def test_bad_statuses_are_refused(client_for, make_breaker, statuses):
    with pytest.raises(ValueError, match=r"failure_statuses=.*such as"):
        client_for(make_breaker(), failure_statuses=statuses)


async def test_a_name_in_place_of_a_breaker_is_refused(client_for):
    with pytest.raises(TypeError, match="give a CircuitBreaker or a BreakerGroup"):
        client_for("prices")


async def test_failure_if_sees_the_response(client_for, server, make_breaker):
    breaker = make_breaker(failure_if=lambda response: response.headers["X-Degraded"] == "yes")
    client = client_for(breaker)
    for headers in ({"X-Degraded": "yes"}, {"X-Degraded": "no"}, {}):
        server.replies(headers=headers)
        assert await client.fetch(server.url) == (200, b"fine")
    assert counts(breaker) == {"failure": 1, "success": 1, "ignored": 1}


async def test_last_good_keeps_the_good_answer_not_a_503(client_for, server, make_breaker):
    client = client_for(make_breaker())

    @fallback(LastGood(shared=True))
    async def status():
        async with client.open(server.url) as (status, _):
            return SimpleNamespace(status_code=status)

    seen = [await status()]
    server.does(lambda handler: handler.head(503, {"Content-Length": 5}), Handler.hang)
    seen += [await status() for _ in range(4)]
    assert [each.status_code for each in seen] == [200, 503, 503, 503, 200]


async def test_a_record_has_its_own_requests_log_context(client_for, server, make_breaker, signals):
    client = client_for(make_breaker())
    server.does(Handler.begin_body, Handler.hang, Handler.end_body)
    for customer in ("first", "second"):
        server.released.clear()
        with bound_contextvars(customer=customer):
            async with client.open(server.url) as (_, read):
                server.released.set()
                await read()
    assert [record["customer"] for record in call_logs(signals)] == ["first", "second"]


async def test_the_span_describes_the_request(client_for, server, make_breaker, signals):
    client = client_for(make_breaker())
    server.replies(503)
    await client.fetch(server.url)
    await client.fetch(server.url, method="PRIVATE")
    known, other = (dict(span.attributes) for span in call_spans(signals))
    assert known.items() >= {
        ("http.request.method", "GET"),
        ("http.response.status_code", 503),
        ("server.address", "127.0.0.1"),
        ("server.port", server.port),
        ("error.type", "503"),
    }
    assert other["http.request.method"] == "_OTHER"


# Errors


async def test_a_refused_connection_is_a_failure(client_for, dead_url, make_breaker):
    breaker = make_breaker()
    client = client_for(breaker)
    with pytest.raises(client.connect_error):
        await client.fetch(dead_url)
    assert counts(breaker) == {"failure": 1}


async def test_a_failed_tls_handshake_is_a_failure(client_for, server, make_breaker):
    breaker = make_breaker()
    client = client_for(breaker)
    server.finish_request = lambda connection, _: connection.sendall(b"this is not TLS")
    with pytest.raises(client.error):
        await client.fetch(server.url.replace("http", "https"))
    assert counts(breaker) == {"failure": 1}


@pytest.mark.parametrize("reply", [b"", b"this is not HTTP\r\n\r\n"])
async def test_no_reply_or_a_garbled_one_is_a_failure(client_for, server, make_breaker, reply):
    breaker = make_breaker()
    client = client_for(breaker)
    server.does(lambda handler: handler.wfile.write(reply), Handler.hang_up)
    with pytest.raises(client.error):
        await client.fetch(server.url, method="POST")
    assert counts(breaker) == {"failure": 1}


async def test_ignore_and_failure_on_apply_to_errors(client_for, server, dead_url, make_breaker):
    ignoring, narrow = make_breaker(ignore=Exception), make_breaker(failure_on=KeyError)
    for client in (client_for(ignoring), client_for(narrow)):
        with pytest.raises(client.connect_error):
            await client.fetch(dead_url)
    server.does(Handler.hang)
    with pytest.raises(client.timeout_error):
        await client_for(ignoring).fetch(server.url, timeout=0.05)
    assert (counts(ignoring), counts(narrow)) == ({"ignored": 2}, {"success": 1})


@pytest.mark.parametrize("url", ["/", "gopher://127.0.0.1:{}/", "http://127.0.0.1:{}x/"])
async def test_a_bad_url_does_not_count(client_for, server, make_breaker, url):
    breaker = make_breaker()
    client = client_for(breaker)
    with pytest.raises((client.error, httpx.InvalidURL, httpx2.InvalidURL, ValueError)):
        await client.fetch(url.format(server.port))
    assert counts(breaker).keys() <= {"ignored"}


@pytest.mark.parametrize("kind", [KeyError, FileNotFoundError, ConnectionError, TimeoutError])
async def test_a_fault_in_the_callers_upload_does_not_count(client_for, server, make_breaker, kind):
    def upload():
        yield b"some"
        raise kind("the caller's own bug")

    breaker = make_breaker()
    server.does(Handler.hang)
    with pytest.raises(Exception) as caught:
        await client_for(breaker).fetch(server.url, method="POST", body=upload())
    assert "own bug" in f"{caught.value} {caught.value.__cause__}"
    assert counts(breaker) == {"ignored": 1}


async def test_a_server_that_hangs_up_on_an_upload_counts(client_for, server, make_breaker):
    breaker = make_breaker()
    client = client_for(breaker)
    server.does(Handler.hang_up)
    with pytest.raises(client.error):
        await client.fetch(server.url, method="POST", body=(bytes(2**20) for _ in range(64)))
    assert counts(breaker) == {"failure": 1}


# Bodies


@framings
async def test_a_body_that_breaks_is_a_failure(client_for, server, make_breaker, begin):
    breaker = make_breaker()
    client = client_for(breaker)
    server.does(begin, Handler.hang_up)
    for _ in range(3):
        with pytest.raises(client.error):
            await client.fetch(server.url)
    assert (counts(breaker), breaker.state) == ({"failure": 3}, "open")


async def test_a_body_that_fails_to_decompress_is_a_failure(client_for, server, make_breaker):
    breaker = make_breaker()
    client = client_for(breaker)
    server.replies(body=gzip.compress(b"fine"), headers={"Content-Encoding": "gzip"})
    assert await client.fetch(server.url) == (200, b"fine")
    server.replies(body=b"this is not gzip", headers={"Content-Encoding": "gzip"})
    with pytest.raises(client.error):
        await client.fetch(server.url)
    assert counts(breaker) == {"success": 1, "failure": 1}


@framings
async def test_a_long_body_is_active_but_not_slow(client_for, server, make_breaker, clock, begin):
    breaker = make_breaker(slow_after=1, max_concurrent=1)
    client = client_for(breaker)
    server.does(begin, Handler.hang, Handler.end_body)
    async with client.open(server.url) as (_, read):
        clock.advance(100)
        with pytest.raises(ConcurrencyLimitError):
            await client.fetch(server.url)
        server.released.set()
        assert await read() == b"firstlast."
        assert counts(breaker) == {"success": 1, "rejected": 1}


@framings
async def test_an_endless_body_passes_a_probe(client_for, server, make_breaker, clock, begin):
    breaker = make_breaker()
    fail(breaker, 3)
    clock.advance(10)
    server.does(begin, Handler.hang)
    async with client_for(breaker).open(server.url):
        assert breaker.state == "closed"


@framings
async def test_a_response_closed_unread_is_a_success(client_for, server, make_breaker, begin):
    breaker = make_breaker()
    server.does(begin, Handler.hang)
    try:
        raise TimeoutError("an earlier attempt, which is no fault of this one")
    except TimeoutError:
        async with client_for(breaker).open(server.url):
            assert breaker.snapshot().active == 1
    assert (counts(breaker), breaker.snapshot().active) == ({"success": 1}, 0)


@pytest.mark.filterwarnings("ignore::ResourceWarning")
async def test_a_response_dropped_unread_gives_its_place_back(client_for, server, make_breaker):
    breaker = make_breaker()
    await client_for(breaker).start(server.url)
    await until(lambda: gc.collect() is None or counts(breaker))
    assert (counts(breaker), breaker.snapshot().active) == ({"success": 1}, 0)


async def test_a_response_without_a_body_is_a_success(client_for, server, make_breaker):
    breaker = make_breaker()
    assert await client_for(breaker).fetch(server.url, method="HEAD") == (200, b"")
    assert counts(breaker) == {"success": 1}


# Timeouts


@pytest.mark.parametrize(("ours", "theirs"), [(0.1, None), (0.1, 600), (600, 0.1), (None, 0.1)])
@pytest.mark.parametrize("steps", [[], [Handler.begin_body]], ids=["head", "body"])
@at_once(*CLIENTS)
async def test_silence_ends_at_the_shorter_timeout(
    client_for, server, make_breaker, ours, theirs, steps
):
    breaker = make_breaker(timeout=ours)
    client = client_for(breaker)
    server.does(*steps, Handler.hang)
    with pytest.raises(client.timeout_error):
        await client.fetch(server.url, timeout=theirs)
    assert counts(breaker) == {"timeout": 1}


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize(("status", "outcome"), [(200, "timeout"), (503, "failure")])
@at_once(*CLIENTS)
async def test_a_trickled_body_is_cut_off(
    client_for, server, make_breaker, chunked, status, outcome
):
    breaker = make_breaker(timeout=0.3)
    client = client_for(breaker)
    server.does(partial(Handler.trickle, status=status, chunked=chunked))
    with pytest.raises(client.timeout_error):
        await client.fetch(server.url)
    assert counts(breaker) in ({outcome: 1}, {"timeout": 1})  # A busy machine delays the head.


@framings
@at_once(*CLIENTS)
async def test_a_body_that_comes_in_time_is_whole_and_keeps_its_connection(
    client_for, server, make_breaker, begin
):
    breaker = make_breaker(timeout=60)
    client = client_for(breaker)
    server.does(begin, lambda _: time.sleep(0.02), Handler.end_body)
    assert [await client.fetch(server.url) for _ in range(2)] == [(200, b"firstlast.")] * 2
    assert (counts(breaker), len(set(server.peers))) == ({"success": 2}, 1)


@pytest.mark.parametrize("headers", [{"Transfer-Encoding": "chunked"}, {"Connection": "close"}])
@at_once(*CLIENTS)
async def test_a_quiet_stream_is_not_cut_short(client_for, server, make_breaker, headers):
    def events(handler):
        handler.head(200, headers)
        time.sleep(1.3)
        handler.wfile.write(b"news" if "Connection" in headers else b"4\r\nnews\r\n0\r\n\r\n")

    breaker, server.answer = make_breaker(timeout=1), events
    assert await client_for(breaker).pieces(server.url) == b"news"
    assert counts(breaker) == {"success": 1}


@pytest.mark.parametrize(("chunked", "ours", "theirs"), [(False, 0.1, None), (True, 600, 0.1)])
@at_once(*CLIENTS)
async def test_a_stalled_download_ends_and_a_stream_keeps_its_callers_timeout(
    client_for, server, make_breaker, chunked, ours, theirs
):
    breaker = make_breaker(timeout=ours)
    client = client_for(breaker)
    server.does(partial(Handler.begin_body, chunked=chunked), Handler.hang)
    with pytest.raises(client.timeout_error):
        await client.pieces(server.url, timeout=theirs)
    assert counts(breaker) == {"timeout": 1}


@at_once(*CLIENTS)
async def test_a_slow_reader_of_a_large_body_is_not_timed_out(client_for, server, make_breaker):
    breaker = make_breaker(timeout=1)
    server.replies(body=bytes(8_000_000))
    async with client_for(breaker).open(server.url) as (_, read):
        await asyncio.sleep(1.2)
        assert len(await read()) == 8_000_000
    assert counts(breaker) == {"success": 1}


@only(AsyncHttpx, Aiohttp)
@pytest.mark.parametrize(("waited", "outcome"), [(0.01, "ignored"), (5, "timeout")])
async def test_a_cancellation_counts_if_the_server_had_hung(
    client_for, server, make_breaker, clock, waited, outcome
):
    breaker = make_breaker()
    server.does(Handler.hang)
    task = asyncio.create_task(client_for(breaker).fetch(server.url))
    await until(lambda: server.peers)
    clock.advance(waited)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert counts(breaker) == {outcome: 1}


@only(AsyncHttpx, Aiohttp)
@framings
async def test_a_cancellation_in_the_body_is_ignored(client_for, server, make_breaker, begin):
    async def download():
        async with client_for(breaker).open(server.url) as (_, read):
            asyncio.get_running_loop().call_later(0.01, asyncio.current_task().cancel)
            await read()

    breaker = make_breaker()
    server.does(begin, Handler.hang)
    with pytest.raises(asyncio.CancelledError):
        await asyncio.create_task(download())
    assert counts(breaker) == {"ignored": 1}


# Rejections


@pytest.mark.parametrize(("header", "wait"), [("25", 25), ("3", 10), ("9999", 60), ("soon", 10)])
async def test_retry_after_lengthens_the_wait(client_for, server, make_breaker, header, wait):
    breaker = make_breaker()
    fail(breaker, 2)
    server.replies(429, headers={"retry-after": header})
    await client_for(breaker).fetch(server.url)
    assert breaker.snapshot().retry_after == wait


@pytest.mark.parametrize("kind", [CircuitOpenError, ConcurrencyLimitError])
async def test_a_rejection_is_the_clients_own_error_too(client_for, server, make_breaker, kind):
    breaker = make_breaker(max_concurrent=1)
    held = breaker.admit() if kind is ConcurrencyLimitError else fail(breaker, 3)
    client = client_for(breaker)
    with pytest.raises(kind) as plain:
        breaker.call(print)
    with pytest.raises(client.connect_error) as caught:
        await client.fetch(server.url, body=(b"" for _ in "a"), headers={"Cookie": "secret"})

    error = caught.value
    assert str(error.request.url) == server.url
    assert b"secret" not in pickle.dumps(error)
    for twin in (error, pickle.loads(pickle.dumps(error)), copy.copy(error)):
        assert isinstance(twin, kind) and isinstance(twin, client.connect_error)
        assert (str(twin), twin.retry_after) == (str(plain.value), plain.value.retry_after)
        assert (twin.host, twin.port) == ("127.0.0.1", server.port)
        assert type(twin).__name__ in repr(twin)
    assert (server.peers, counts(breaker)["rejected"]) == ([], 2)
    del held


async def test_one_of_many_simultaneous_requests_is_the_probe(
    client_for, server, make_breaker, clock
):
    breaker = make_breaker()
    fail(breaker, 3)
    clock.advance(10)
    client = client_for(breaker)
    server.does(Handler.hang, Handler.reply)
    results = asyncio.gather(*(client.fetch(server.url) for _ in range(50)), return_exceptions=True)
    await until(lambda: counts(breaker).get("rejected") == 49)
    server.released.set()
    assert (await results).count((200, b"fine")) == len(server.peers) == 1
    assert breaker.state == "closed"


async def test_each_hop_of_a_redirect_has_its_own_hosts_breaker(client_for, server):
    hosts = BreakerGroup("hosts", trip=ConsecutiveFailures(1), open_for=600)
    client = client_for(hosts)
    with Server() as target:
        server.replies(307, headers={"Location": target.url})
        target.replies(503)
        assert (await client.fetch(server.url)).status == 503
        with pytest.raises(CircuitOpenError, match=f"hosts/127.0.0.1:{target.port}"):
            await client.fetch(server.url)
    assert {key: counts(hosts[key]) for key in hosts} == {
        f"127.0.0.1:{server.port}": {"success": 2},
        f"127.0.0.1:{target.port}": {"failure": 1, "rejected": 1},
    }


async def test_credentials_and_paths_are_no_part_of_a_groups_key(client_for, server):
    hosts = BreakerGroup("hosts")
    await client_for(hosts).fetch(f"http://me:pw@127.0.0.1:{server.port}/a?b")
    assert list(hosts) == [f"127.0.0.1:{server.port}"]
