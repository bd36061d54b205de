"""What is particular to httpx."""

import pickle

import httpx
import pytest
from opentelemetry.trace import get_current_span

from tests.contract import call_spans
from tests.http.server import Handler, Server
from tests.support import counts, run_python
from tripwatch import BreakerGroup
from tripwatch.http.httpx import AsyncBreakerTransport, BreakerTransport, guard_client


def test_the_pools_limits_hold_and_waiting_for_it_is_not_the_servers_fault(server, make_breaker):
    breaker = make_breaker()
    pool = httpx.HTTPTransport(limits=httpx.Limits(max_connections=1))
    server.does(Handler.begin_body, Handler.hang)
    with (
        httpx.Client(transport=BreakerTransport(breaker, pool)) as client,
        client.stream("GET", server.url),
    ):
        breaker.reconfigure(timeout=0.01)
        with pytest.raises(httpx.PoolTimeout):
            client.get(server.url, timeout=None)
    assert counts(breaker) == {"success": 1, "ignored": 1}


def test_leaving_a_stream_early_is_a_success(server, make_breaker):
    breaker = make_breaker()
    server.does(Handler.begin_body, Handler.hang)
    with (
        httpx.Client(transport=BreakerTransport(breaker)) as client,
        client.stream("GET", server.url) as response,
    ):
        assert next(response.iter_raw()) == b"first"
    assert counts(breaker) == {"success": 1}


def test_a_mock_transport_runs_inside_the_span(make_breaker, signals):
    def answer(request):
        return httpx.Response(200, json=get_current_span().get_span_context().span_id)

    transport = BreakerTransport(make_breaker(), httpx.MockTransport(answer))
    response = httpx.Client(transport=transport).get("http://mock.test/")
    assert [response.json()] == [span.context.span_id for span in call_spans(signals)]


def test_a_redirect_does_not_carry_one_hosts_timeout_to_the_next():
    def answer(request):
        seen.append(request.extensions["timeout"]["read"])
        return httpx.Response(302 if len(seen) == 1 else 200, headers={"Location": "//b.test"})

    hosts, seen = BreakerGroup("hosts"), []
    hosts["a.test:443"].reconfigure(timeout=1)
    client = httpx.Client(transport=BreakerTransport(hosts, httpx.MockTransport(answer)), timeout=9)
    client.get("https://a.test/", follow_redirects=True)
    assert seen == [1, 9]


@pytest.mark.parametrize(
    ("url", "key"), [("http://A.Test/", "a.test:80"), ("https://[::1]/", "[::1]:443")]
)
def test_a_groups_key_always_has_a_port(url, key):
    hosts, mock = BreakerGroup("hosts"), httpx.MockTransport(lambda _: httpx.Response(200))
    httpx.Client(transport=BreakerTransport(hosts, mock)).get(url)
    assert list(hosts) == [key]


async def test_closing_the_client_closes_the_transport_inside(make_breaker):
    class Inner(httpx.BaseTransport, httpx.AsyncBaseTransport):
        closings = 0

        def close(self):
            self.closings += 1

        async def aclose(self):
            self.close()

    breaker, inner = make_breaker(), Inner()
    with httpx.Client(transport=BreakerTransport(breaker, inner)):
        httpx.Client(transport=BreakerTransport(breaker, inner)).close()
    async with httpx.AsyncClient(transport=AsyncBreakerTransport(breaker, inner)):
        await httpx.AsyncClient(transport=AsyncBreakerTransport(breaker, inner)).aclose()
    assert inner.closings == 4


@pytest.fixture
def proxy():
    with Server() as running:
        running.replies(body=b"by proxy")
        yield running


def test_the_environments_proxy_is_used_as_without_a_breaker(
    server, proxy, make_breaker, monkeypatch
):
    def get():
        with httpx.Client(transport=BreakerTransport(breaker)) as client:
            return client.get(server.url).text

    breaker = make_breaker()
    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    assert get() == "by proxy"
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    assert (get(), counts(breaker)) == ("fine", {"success": 2})


@pytest.mark.parametrize("way", ["proxy", "mounts", "environment"])
async def test_a_guarded_client_keeps_its_proxy(server, proxy, make_breaker, monkeypatch, way):
    def guarded(client, transport):
        ways = {"proxy": proxy.url, "mounts": {"http://": transport(proxy=proxy.url)}}
        return guard_client(client(**{way: ways[way]} if way in ways else {}), breaker)

    breaker = make_breaker()
    if way == "environment":
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
    with guarded(httpx.Client, httpx.HTTPTransport) as client:
        assert client.get(server.url).text == "by proxy"
    async with guarded(httpx.AsyncClient, httpx.AsyncHTTPTransport) as client:
        assert (await client.get(server.url)).text == "by proxy"
    assert counts(breaker) == {"success": 2}


def test_a_response_read_under_a_timeout_is_a_plain_one(server, make_breaker):
    breaker = make_breaker(timeout=60, failure_if=lambda response: response.read() == b"fine")
    with guard_client(httpx.Client(), breaker) as client:
        response = pickle.loads(pickle.dumps(client.get(server.url)))
    assert (type(response), response.text) == (httpx.Response, "fine")
    assert counts(breaker) == {"failure": 1}


def test_a_download_that_breaks_while_it_is_uploaded_counts_against_its_source(server):
    hosts = BreakerGroup("hosts")
    server.does(Handler.begin_body, Handler.hang_up)
    with (
        Server() as target,
        guard_client(httpx.Client(), hosts) as client,
        client.stream("GET", server.url) as download,
        pytest.raises(httpx.RemoteProtocolError),
    ):
        client.post(target.url, content=download.iter_bytes())
    assert [counts(hosts[key]) for key in hosts] == [{"failure": 1}, {"ignored": 1}]


def test_a_hook_can_still_correct_the_content_encoding(server, make_breaker):
    breaker, hooks = (
        make_breaker(),
        {"response": [lambda each: each.headers.pop("Content-Encoding")]},
    )
    server.replies(headers={"Content-Encoding": "gzip"})
    with guard_client(httpx.Client(event_hooks=hooks), breaker) as client:
        assert (client.get(server.url).text, counts(breaker)) == ("fine", {"success": 1})


def test_a_transport_of_the_other_kind_is_refused(make_breaker):
    with pytest.raises(TypeError, match=r"give an httpx\.AsyncBaseTransport"):
        AsyncBreakerTransport(make_breaker(), httpx.BaseTransport())


@pytest.mark.parametrize("client", ["httpx", "requests", "aiohttp", "botocore"])
def test_a_missing_client_names_its_extra(client):
    done = run_python(f"""
        import sys
        sys.modules["{client}"] = sys.modules["httpx2"] = None
        try:
            import tripwatch.http.{client}
        except ModuleNotFoundError as error:
            print(error)
    """)
    assert f"tripwatch[{client}]" in done.stdout


def test_a_read_timeout_that_is_set_after_the_head_still_applies(server, make_breaker):
    server.does(Handler.begin_body, Handler.hang)
    with (
        guard_client(httpx.Client(timeout=600), make_breaker()) as client,
        client.stream("GET", server.url) as response,
        pytest.raises(httpx.ReadTimeout),
    ):
        response.request.extensions["timeout"]["read"] = 0.05  # The Anthropic SDK does this.
        response.read()


def test_an_outer_breakers_timeout_passes_through_an_inner_breaker(server, make_breaker):
    inner, outer = make_breaker("inner"), make_breaker("outer", timeout=0.1)
    server.does(Handler.begin_body, Handler.hang)
    with (
        guard_client(guard_client(httpx.Client(timeout=600), inner), outer) as client,
        pytest.raises(httpx.TimeoutException),
    ):
        client.get(server.url)
    assert counts(inner) == counts(outer) == {"timeout": 1}
