"""The manual's recipes for boto3, OpenAI and Anthropic, with the real SDKs and default breakers."""

import gzip
from contextlib import suppress

import anthropic
import httpx
import httpx2
import openai
import pytest

from tests.http.providers import MESSAGES, openai_events, recipes, refuses, streams
from tests.http.server import Handler
from tests.support import counts
from tripwatch import CircuitOpenError, fallback
from tripwatch.fallbacks import Default
from tripwatch.http.httpx import guard_client

OVERLOADED = {"error": {"message": "overloaded"}}


@pytest.fixture
def page():
    with recipes() as page:
        yield page


def member(group, server):
    return group[f"127.0.0.1:{server.port}"]


def test_missing_keys_leave_s3s_circuit_closed_and_an_outage_opens_it(page, monkeypatch):
    monkeypatch.setattr("botocore.endpoint.time.sleep", lambda _: None)
    assert page.read_report("today") == b"fine"
    page.s3_server.replies(404, b"<Error><Code>NoSuchKey</Code></Error>")
    assert [page.read_report("missing") for _ in range(30)] == [None] * 30
    assert counts(member(page.aws, page.s3_server)) == {"success": 31}

    page.s3_server.replies(503, b"<Error><Code>SlowDown</Code></Error>")
    with pytest.raises(CircuitOpenError):
        for _ in range(200):
            with suppress(page.s3.exceptions.ClientError):
                page.read_report("today")


@pytest.mark.parametrize(
    "outage",
    [refuses(503), refuses(429), Handler.hang_up, streams(*openai_events(), OVERLOADED)],
    ids=["503", "429", "no reply", "an error event"],
)
def test_a_chat_fails_over_and_then_leaves_the_first_provider_alone(page, outage):
    assert "".join(page.chat(MESSAGES)) == "from the first"
    page.first_server.answer = outage
    for _ in range(200):
        tried = len(page.first_server.peers)
        assert "".join(page.chat(MESSAGES)) == "from the second"
        if len(page.first_server.peers) == tried:
            break
    else:
        pytest.fail("the circuit never opened")


def test_two_answers_are_never_mixed(page):
    page.first_server.answer = streams(*openai_events("from the "), OVERLOADED)
    answer = page.chat(MESSAGES)
    assert next(answer) == "from the "
    with pytest.raises(openai.APIError, match="overloaded"):
        next(answer)
    assert page.second_server.peers == []


def ask_gpt(client):
    return list(client.chat.completions.create(model="m", messages=MESSAGES, stream=True))


def ask_claude(client):
    return list(client.messages.create(model="m", max_tokens=1, messages=MESSAGES, stream=True))


@pytest.mark.parametrize("sdk", [openai, anthropic], ids=["openai", "anthropic"])
def test_a_guarded_client_counts_each_attempt_and_its_rejection_is_recognised(page, sdk):
    client, server, ask = {
        openai: (page.gpt, page.first_server, ask_gpt),
        anthropic: (page.claude, page.second_server, ask_claude),
    }[sdk]
    breaker = member(page.llms, server)
    assert ask(client)
    for status in (400, 529):
        server.answer = refuses(status)
        with pytest.raises(sdk.APIStatusError):
            ask(client)
    assert counts(breaker) == {"success": 2, "failure": 1 + client.max_retries}

    server.answer = streams(is_cut=True)
    with pytest.raises(Exception, match=r"(?i)connection"):
        ask(client.with_options(max_retries=0))
    assert counts(breaker)["failure"] == 2 + client.max_retries

    breaker.force_open()
    with pytest.raises(sdk.APIConnectionError) as caught:
        ask(client.with_options(max_retries=0))
    assert isinstance(caught.value.__cause__, CircuitOpenError)
    assert fallback(Default("later"))(ask)(client.with_options(max_retries=0)) == "later"


@pytest.mark.parametrize(
    ("sdk", "kind", "outcome"),
    [
        (openai, "server_error", "failure"),
        (openai, "invalid_request_error", "success"),
        (anthropic, "overloaded_error", "failure"),
        (anthropic, "invalid_request_error", "success"),
    ],
)
def test_a_guarded_client_sees_an_error_event(page, sdk, kind, outcome):
    error = {"error": {"message": "no", "type": kind}}
    client, server, ask, events = {
        openai: (page.gpt, page.first_server, ask_gpt, [*openai_events("a"), error]),
        anthropic: (page.claude, page.second_server, ask_claude, [{"type": "error", **error}]),
    }[sdk]
    server.answer = streams(*events)
    with pytest.raises(sdk.APIError):
        ask(client)
    assert counts(member(page.llms, server)) == {outcome: 1}


def test_a_returned_stream_is_judged_when_its_request_is_sent(page, make_breaker):
    breaker, request = make_breaker(), {"model": "m", "max_tokens": 1, "messages": MESSAGES}
    page.first_server.answer = refuses(503)
    with pytest.raises(openai.APIError), breaker(page.first.chat.completions.stream)(**request):
        pass
    with breaker(page.second.messages.stream)(**request) as stream:
        assert "".join(stream.text_stream) == "from the second"
    assert counts(breaker) == {"failure": 1, "success": 1}


@pytest.mark.parametrize("is_guarded", [False, True])
def test_a_fallback_refuses_a_stream_that_has_not_been_entered(page, make_breaker, is_guarded):
    def ask():
        return page.claude.messages.stream(model="any", max_tokens=9, messages=MESSAGES)

    with pytest.raises(TypeError, match="too late for a fallback"):
        fallback(Default(None))(make_breaker()(ask) if is_guarded else ask)()


def test_a_model_that_writes_about_an_error_is_healthy(page):
    page.first_server.answer = streams(*openai_events('{"error": {"type": "server_error"}}'))
    assert ask_gpt(page.gpt)
    assert counts(member(page.llms, page.first_server)) == {"success": 1}


@pytest.mark.parametrize("library", [httpx, httpx2])
@pytest.mark.parametrize(
    ("content_type", "outcome"), [("text/event-stream", "failure"), ("text/plain", "success")]
)
@pytest.mark.parametrize("encoding", ["identity", "gzip"])
async def test_an_error_event_counts_only_in_an_event_stream(
    server, make_breaker, library, content_type, outcome, encoding
):
    event, breaker = (
        b'event: error\ndata: {"type":"error","code":"server_error"}\n\n',
        make_breaker(),
    )
    headers = {"Content-Type": content_type, "Content-Encoding": encoding}
    server.replies(200, gzip.compress(event) if encoding == "gzip" else event, headers)
    with guard_client(library.Client(verify=False), breaker) as client:
        assert client.get(server.url).content == event
    async with guard_client(library.AsyncClient(verify=False), breaker) as client:
        assert (await client.get(server.url)).content == event
    assert counts(breaker) == {outcome: 2}


async def test_async_clients_are_guarded_alike(page, make_breaker):
    breaker = make_breaker()
    async with (
        openai.AsyncOpenAI(
            http_client=guard_client(openai.DefaultAsyncHttpxClient(), breaker)
        ) as gpt,
        anthropic.AsyncAnthropic(
            http_client=guard_client(anthropic.DefaultAsyncHttpxClient(), breaker)
        ) as claude,
    ):
        for api in (gpt.chat.completions, claude.messages):
            stream = await api.create(model="m", max_tokens=1, messages=MESSAGES, stream=True)
            assert [event async for event in stream]
    assert counts(breaker) == {"success": 2}
