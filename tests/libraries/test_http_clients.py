"""HTTP clients and the SDKs built on them, called under a plain breaker.

Each client is a function of a URL and, to see how it passes on a rejection, of a breaker that
guards its transport.
"""

import asyncio
import json
import struct
import urllib.request
import zlib
from contextlib import closing
from functools import cache, partial

import aiohttp
import anthropic
import boto3
import httpx
import httpx2
import openai
import pytest
import requests
import urllib3
from azure.core import PipelineClient
from azure.core.pipeline.transport import RequestsTransport
from azure.core.rest import HttpRequest
from botocore.config import Config
from google.api_core import exceptions as google
from google.api_core.retry import Retry

import tripwatch.http.botocore
from tests.http.server import Handler, Server
from tests.libraries.support import ANSWERED, REJECTION, judged
from tests.support import counts
from tripwatch.http.aiohttp import BreakerMiddleware
from tripwatch.http.httpx import guard_client
from tripwatch.http.requests import BreakerAdapter

CHAT = {"model": "m", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}


class ReadsTheRequest(Handler):
    """A body that is left unread would spoil the next request on the connection."""

    def do_POST(self):
        self.read_upload()
        self.do_GET()

    do_PUT = do_POST


@pytest.fixture
def server():
    with Server() as running:
        running.RequestHandlerClass = ReadsTheRequest
        yield running


def httpx_client(package, breaker):
    client = package.Client(verify=False)  # Loading certificates is slow, and there is no TLS here.
    return guard_client(client, breaker) if breaker else client


def requests_session(breaker):
    session = requests.Session()
    if breaker:
        session.mount("http://", BreakerAdapter(breaker))
    return session


@cache
def aws_session():
    return boto3.Session("dummy", "dummy", region_name="us-east-1")


def aws_client(service, url, breaker=None, **options):
    config = Config(retries={"total_max_attempts": 1}, s3={"addressing_style": "path"}, **options)
    client = aws_session().client(service, endpoint_url=url, config=config)
    if breaker:
        tripwatch.http.botocore.guard_client(client, breaker)
    return closing(client)


def with_httpx(url, breaker=None, package=httpx):
    with httpx_client(package, breaker) as client:
        client.get(url).raise_for_status()


def with_requests(url, breaker=None):
    with requests_session(breaker) as session:
        session.get(url).raise_for_status()


def with_aiohttp(url, breaker=None, **options):
    async def get():
        middlewares = [BreakerMiddleware(breaker)] if breaker else []
        async with aiohttp.ClientSession(middlewares=middlewares) as session:
            await session.get(url, raise_for_status=True, **options)

    asyncio.run(get())


def with_urllib(url, breaker=None):
    class Guarded(urllib.request.HTTPHandler):
        http_open = (breaker or (lambda method: method))(urllib.request.HTTPHandler.http_open)

    urllib.request.build_opener(Guarded).open(url).close()


def with_s3(url, breaker=None):
    with aws_client("s3", url, breaker) as client:
        client.get_object(Bucket="bucket", Key="key")


def with_dynamodb(url, breaker=None):
    with aws_client("dynamodb", url, breaker) as client:
        client.put_item(TableName="orders", Item={})


def with_google(url, breaker=None):
    """As the generated REST transports do."""
    with requests_session(breaker) as session:
        raise google.from_http_response(session.get(url))


def with_azure(url, breaker=None):
    transport = RequestsTransport(session=requests_session(breaker))
    with PipelineClient(url, transport=transport, policies=[]) as client:
        client.send_request(HttpRequest("GET", url)).raise_for_status()


def llm_client(kind, url, breaker=None):
    client = httpx_client(httpx2, breaker)
    return kind(base_url=url, api_key="dummy", max_retries=0, http_client=client)


def with_openai(url, breaker=None):
    with llm_client(openai.OpenAI, url, breaker) as client:
        client.chat.completions.create(**CHAT)


def with_anthropic(url, breaker=None):
    with llm_client(anthropic.Anthropic, url, breaker) as client:
        client.messages.create(**CHAT)


# Each client, and the `error.type` of a refused connection.
CLIENTS = {
    "httpx": (with_httpx, "httpx.ConnectError"),
    "httpx2": (partial(with_httpx, package=httpx2), "httpx2.ConnectError"),
    "requests": (with_requests, "requests.exceptions.ConnectionError"),
    "aiohttp": (with_aiohttp, "aiohttp.client_exceptions.ClientConnectorError"),
    "urllib": (with_urllib, "urllib.error.URLError"),
    "s3": (with_s3, "botocore.exceptions.EndpointConnectionError"),
    "dynamodb": (with_dynamodb, "botocore.exceptions.EndpointConnectionError"),
    "google": (with_google, "requests.exceptions.ConnectionError"),
    "azure": (with_azure, "requests.exceptions.ConnectionError"),
    "openai": (with_openai, "httpx2.ConnectError"),
    "anthropic": (with_anthropic, "httpx2.ConnectError"),
}


@pytest.mark.parametrize("library", CLIENTS)
class TestEveryClient:
    @pytest.fixture
    def call(self, library):
        return CLIENTS[library][0]

    def test_a_healthy_no(self, call, server):
        server.replies(404, b"{}")
        assert judged(call, server.url) == ANSWERED

    def test_a_throttle(self, call, server):
        server.replies(429, b"{}", {"Retry-After": 20})
        assert judged(call, server.url) == ("failure", "429", 20)

    def test_a_server_fault(self, call, server):
        server.replies(503, b"<html>no backend</html>")
        assert judged(call, server.url) == ("failure", "503", 0)

    def test_unreachable(self, call, library, dead_port):
        assert judged(call, f"http://127.0.0.1:{dead_port}/") == ("failure", CLIENTS[library][1], 0)

    def test_our_own_rejection(self, call, server, rejecting):
        assert judged(call, server.url, rejecting) == REJECTION
        assert not server.peers

    def test_an_answer_that_is_not_http(self, call, server):
        server.does(lambda handler: (handler.wfile.write(b"nonsense\r\n\r\n"), handler.hang_up()))
        assert judged(call, server.url)[0] == "failure"


def s3_error(code):
    return f"<Error><Code>{code}</Code><Message>No</Message></Error>".encode()


def dynamodb_error(code):
    return json.dumps({"__type": f"com.amazonaws.dynamodb.v20120810#{code}"}).encode()


def google_error(**error):
    return json.dumps({"error": error}).encode()


THROUGHPUT = "ProvisionedThroughputExceededException"
RETRY_INFO = {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "7.5s"}


@pytest.mark.parametrize(
    ("call", "reply", "verdict"),
    [
        (with_s3, (404, s3_error("NoSuchKey")), ANSWERED),
        (with_s3, (503, s3_error("SlowDown")), ("failure", "SlowDown", 0)),
        (with_dynamodb, (400, dynamodb_error("ConditionalCheckFailedException")), ANSWERED),
        (
            with_dynamodb,
            (400, dynamodb_error(THROUGHPUT), {"X-Amz-Retry-After": 1500}),
            ("failure", THROUGHPUT, 1.5),
        ),
        (with_google, (409, google_error(status="ALREADY_EXISTS")), ANSWERED),
        (with_google, (403, google_error(errors=[{"reason": "forbidden"}])), ANSWERED),
        (
            with_google,
            (403, google_error(errors=[{"reason": "rateLimitExceeded"}])),
            ("failure", "rateLimitExceeded", 0),
        ),
        (with_google, (429, google_error(details=[RETRY_INFO])), ("failure", "429", 7.5)),
        (with_azure, (429, b"{}", {"x-ms-retry-after-ms": 250}), ("failure", "429", 0.25)),
        (with_openai, (429, b"{}", {"retry-after-ms": 250}), ("failure", "429", 0.25)),
        (with_anthropic, (529, b"{}"), ("failure", "529", 0)),
    ],
)
def test_what_is_particular_to_a_service(server, call, reply, verdict):
    server.replies(*reply)
    assert judged(call, server.url) == verdict


@pytest.mark.parametrize(("status", "outcome"), [(403, "success"), (500, "failure")])
def test_an_s3_upload_is_judged_by_the_error_that_boto3_hides(server, tmp_path, status, outcome):
    server.replies(status, b"")
    (tmp_path / "file").touch()
    with aws_client("s3", server.url) as client:
        assert judged(client.upload_file, tmp_path / "file", "bucket", "key")[0] == outcome


def test_googles_retries_are_judged_by_the_last_attempt(server):
    server.replies(503, b"{}", {"Retry-After": 9})
    retrying = Retry(lambda error: True, timeout=0)(with_google)
    assert judged(retrying, server.url) == ("failure", "503", 9)


def test_an_error_inside_a_stream_is_a_failure_despite_its_200(server):
    event = b'event: error\ndata: {"type": "error", "error": {"type": "overloaded_error"}}\n\n'
    server.replies(200, event, {"Content-Type": "text/event-stream"})
    with llm_client(anthropic.Anthropic, server.url) as client:
        outcome, error_type, _ = judged(lambda: list(client.messages.create(**CHAT, stream=True)))
        assert (outcome, error_type) == ("failure", "anthropic.APIStatusError")
    with llm_client(openai.OpenAI, server.url) as client:
        create = client.chat.completions.create
        assert judged(lambda: list(create(**CHAT, stream=True))) == (
            "failure",
            "openai.APIError",
            0,
        )


def test_a_bad_prompt_inside_a_stream_is_an_answer(server):
    error = json.dumps({"type": "error", "error": {"type": "invalid_request_error"}}).encode()
    server.replies(200, b"event: error\ndata: %b\n\n" % error)
    with (
        llm_client(anthropic.Anthropic, server.url) as claude,
        llm_client(openai.OpenAI, server.url) as gpt,
    ):
        assert judged(list, claude.messages.create(**CHAT, stream=True)) == ANSWERED
        assert judged(list, gpt.chat.completions.create(**CHAT, stream=True)) == ANSWERED
        server.replies(503, error)
        assert judged(lambda: claude.messages.create(**CHAT)) == ("failure", "503", 0)


def aws_error_event(code):
    """One message of AWS's binary event stream."""
    headers = b"".join(
        struct.pack(f"!B{len(name)}sBH", len(name), name, 7, len(value)) + value
        for name, value in {b":message-type": b"exception", b":exception-type": code}.items()
    )
    message = struct.pack("!II", len(headers) + 18, len(headers))
    message += struct.pack("!I", zlib.crc32(message)) + headers + b"{}"
    return message + struct.pack("!I", zlib.crc32(message))


@pytest.mark.parametrize(
    ("code", "outcome"), [(b"validationException", "success"), (b"throttlingException", "failure")]
)
def test_an_error_inside_a_bedrock_stream(server, code, outcome):
    server.replies(200, aws_error_event(code))
    with aws_client("bedrock-runtime", server.url) as client:
        stream = client.invoke_model_with_response_stream(modelId="model", body=b"{}")["body"]
        assert judged(list, stream)[0] == outcome


@pytest.mark.parametrize(
    ("waiter", "status", "outcome"),
    [
        ("object_exists", 404, "success"),
        ("object_not_exists", 200, "success"),
        ("object_exists", 503, "failure"),
    ],
)
def test_a_waiter_that_gives_up_is_judged_by_its_last_answer(server, waiter, status, outcome):
    server.replies(status, b"")
    with aws_client("s3", server.url) as client:
        wait = partial(client.get_waiter(waiter).wait, WaiterConfig={"MaxAttempts": 1})
        assert judged(partial(wait, Bucket="bucket", Key="key"))[0] == outcome


@pytest.mark.parametrize("is_guarded", [False, True])
@pytest.mark.parametrize(("status", "verdict"), [(409, ANSWERED), (503, ("failure", "503", 0))])
def test_used_up_retries_are_judged_by_their_status(
    server, make_breaker, is_guarded, status, verdict
):
    server.replies(status)
    breaker, retries = make_breaker("inner"), urllib3.Retry(1, status_forcelist=[status])
    adapter = partial(BreakerAdapter, breaker) if is_guarded else requests.adapters.HTTPAdapter
    with requests.Session() as session:
        session.mount("http://", adapter(max_retries=retries))
        assert judged(session.get, server.url) == verdict
    assert counts(breaker) == ({verdict[0]: 1} if is_guarded else {})


def test_a_bad_header_is_the_fault_of_whoever_wrote_it(server):
    assert judged(partial(requests.get, headers={"X-Name": "a\nb"}), server.url)[0] == "ignored"
    server.does(lambda handler: handler.head(200, {"Content-Length": "1, 2"}))
    assert judged(requests.get, server.url)[0] == "failure"


def test_urllib3s_full_pool_is_the_clients_own_fault(server):
    server.does(Handler.begin_body, Handler.hang)
    with urllib3.HTTPConnectionPool("127.0.0.1", server.port, block=True) as pool:
        get = partial(pool.request, "GET", "/", preload_content=False, pool_timeout=0.001)
        with closing(get()):
            assert judged(get)[0] == "ignored"


@pytest.mark.parametrize("reason", ["length", "content_filter"])
def test_a_completion_that_was_cut_short_is_an_answer(server, reason):
    body = json.dumps({"choices": [{"finish_reason": reason, "message": {"content": "{"}}]})
    server.replies(200, body.encode(), {"Content-Type": "application/json"})
    with llm_client(openai.OpenAI, server.url) as client:
        assert judged(lambda: client.chat.completions.parse(**CHAT)) == ANSWERED


@pytest.mark.parametrize("status", [403, 407])
def test_a_proxy_that_refuses_a_tunnel_is_a_failure(server, dead_port, status):
    server.replies(status, b"")
    call = partial(with_aiohttp, proxy=server.url)
    assert judged(call, f"https://127.0.0.1:{dead_port}/")[0] == "failure"
    assert len(server.peers) == 1


@pytest.mark.parametrize("library", ["httpx", "httpx2", "requests", "aiohttp"])
def test_a_bad_url_is_the_clients_own_fault(library):
    assert judged(CLIENTS[library][0], "/no/scheme")[0] == "ignored"


def test_bad_parameters_are_the_clients_own_fault(server):
    with aws_client("s3", server.url) as client:
        assert judged(client.get_object)[0] == "ignored"


@pytest.mark.parametrize("package", [httpx, httpx2])
def test_a_full_pool_is_the_clients_own_fault(server, package):
    server.does(lambda handler: handler.begin_body(), lambda handler: handler.hang())
    limits, timeout = package.Limits(max_connections=1), package.Timeout(20, pool=0.001)
    with (
        package.Client(limits=limits, timeout=timeout, verify=False) as client,
        client.stream("GET", server.url),
    ):
        assert judged(client.get, server.url)[0] == "ignored"


def test_judging_does_not_read_a_streamed_body(server):
    server.does(lambda handler: handler.trickle(503))
    with requests.get(server.url, stream=True) as response:
        assert judged(response.raise_for_status) == ("failure", "503", 0)
        assert response.raw.tell() == 0


def with_urllib3(url, timeout):
    urllib3.request("GET", url, timeout=timeout, retries=0)


def with_an_sdk(url, timeout):
    with llm_client(openai.OpenAI, url) as client:
        client.chat.completions.create(**CHAT, timeout=timeout)


def with_botocore(url, timeout):
    with aws_client("s3", url, read_timeout=timeout) as client:
        client.list_buckets()


@pytest.mark.parametrize(
    "get",
    [
        partial(httpx.get, verify=False),
        partial(httpx2.get, verify=False),
        requests.get,
        with_urllib3,
        with_an_sdk,
        with_botocore,
    ],
)
@pytest.mark.parametrize(
    ("usual", "timeout", "outcome"),
    [(0.1, 0.005, "ignored"), (0.001, 0.005, "failure"), (30, 0.05, "failure")],
)
def test_a_tiny_timeout_in_a_function_counts_only_if_a_usual_call_meets_it(
    server, make_breaker, clock, get, usual, timeout, outcome
):
    breaker = make_breaker()
    breaker.call(clock.advance, usual)
    server.does(Handler.hang)
    with pytest.raises(Exception, match=r"(?i)time"):
        breaker.call(partial(get, server.url, timeout=timeout))
    assert counts(breaker) == {"success": 1, outcome: 1}
