"""The manual's recipes for boto3, OpenAI and Anthropic, with the real SDKs and default breakers."""

from contextlib import suppress

import anthropic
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
