"""What is never guarded: clients that already are, telemetry's exports and credential lookups."""

import asyncio
import gc
import io
import json
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import botocore.session
import google.auth.transport.requests
import google.oauth2.credentials
import grpc
import httpx
import httpx2
import pytest
import requests
from opentelemetry.sdk.logs import LoggerProvider
from opentelemetry.sdk.logs.export import BatchLogRecordProcessor
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SimpleSpanProcessor, SpanExporter
from opentelemetry.util._importlib_metadata import entry_points

import tripwatch
import tripwatch.grpc
import tripwatch.http.aiohttp
import tripwatch.http.botocore
import tripwatch.http.httpx
import tripwatch.http.requests
from tests.auto.clients import METHOD, breaker_of, counted, s3
from tests.auto.conftest import HttpServer
from tests.support import counts, run_python
from tripwatch import CircuitBreaker

FAR_FUTURE = "2999-01-01T00:00:00Z"


@pytest.fixture(autouse=True)
def _instrumented(_isolated):
    tripwatch.instrument(shadow=False)


@pytest.fixture
def issuer():
    """A stand-in for a metadata service or a token endpoint."""
    with HttpServer() as server:
        yield server


def replies_json(server, **fields):
    headers = {"Content-Type": "application/json", "Metadata-Flavor": "Google"}
    server.replies(200, json.dumps(fields).encode(), headers)


async def test_a_client_with_its_own_breaker_is_left_alone(web, rpc):
    own = CircuitBreaker("own")
    for library in httpx, httpx2:
        with tripwatch.http.httpx.guard_client(library.Client(verify=False), own) as client:
            client.get(web.url)
        client = library.AsyncClient(verify=False)
        async with tripwatch.http.httpx.guard_client(client, own):
            await client.get(web.url)
    with requests.Session() as session:
        session.mount("http://", tripwatch.http.requests.BreakerAdapter(own))
        session.get(web.url)
    middlewares = [tripwatch.http.aiohttp.BreakerMiddleware(own)]
    async with aiohttp.ClientSession(middlewares=middlewares) as session:
        await (await session.get(web.url)).read()
    tripwatch.http.botocore.guard_client(s3(web.url), own).head_bucket(Bucket="b")
    with tripwatch.grpc.insecure_channel(rpc.target, own) as channel:
        channel.unary_unary(METHOD)(b"succeed")
        list(channel.unary_stream("/test.Shop/unary_stream")(b"succeed"))
    async with tripwatch.grpc.aio.insecure_channel(rpc.target, own) as channel:
        await channel.unary_unary(METHOD)(b"succeed")
        _ = [each async for each in channel.unary_stream("/test.Shop/unary_stream")(b"succeed")]
    assert counts(own) == {"success": 11}
    assert breaker_of(web) is breaker_of(rpc) is None


@pytest.mark.parametrize("has_own_breaker", [False, True])
def test_one_library_on_top_of_another_counts_once(web, has_own_breaker):
    class OverRequests(httpx.HTTPTransport):
        def handle_request(self, request):
            return httpx.Response(200, content=requests.get(str(request.url)).content)

    own, client = CircuitBreaker("own"), httpx.Client(transport=OverRequests(verify=False))
    (tripwatch.http.httpx.guard_client(client, own) if has_own_breaker else client).get(web.url)
    assert [counts(own), counted(web)] == [{}, {"success": 1}][:: -1 if has_own_breaker else 1]


def test_a_requests_adapter_that_sends_through_httpx_counts_once(web):
    class OverHttpx(requests.adapters.HTTPAdapter):
        def send(self, request, *args, **kwargs):
            response = requests.Response()
            response.status_code = httpx.get(request.url, verify=False).status_code
            response.request, response.raw = request, io.BytesIO()
            return response

    class Both(tripwatch.http.requests.BreakerAdapter, OverHttpx):
        pass

    own, session = CircuitBreaker("own"), requests.Session()
    session.mount("http://", Both(own))
    session.get(web.url)
    assert (counts(own), breaker_of(web)) == ({"success": 1}, None)


async def test_an_inner_transport_that_sends_from_a_new_task_counts_once(web, issuer):
    class InNewTask(httpx.AsyncHTTPTransport):
        async def handle_async_request(self, request):
            async with httpx.AsyncClient(verify=False) as other:
                await asyncio.create_task(other.get(issuer.url))
            return await asyncio.create_task(super().handle_async_request(request))

    own, client = CircuitBreaker("own"), httpx.AsyncClient(transport=InNewTask(verify=False))
    async with tripwatch.http.httpx.guard_client(client, own):
        await client.get(web.url)
    assert (counts(own), breaker_of(web)) == ({"success": 1}, None)
    assert counted(issuer) == {"success": 1}


async def test_a_task_that_an_inner_transport_starts_stays_guarded(web, issuer):
    async def poll():
        await is_sent.wait()
        # One of these is likely to get the address of the request that started this task.
        made = [object.__new__(httpx.Request) for _ in range(100_000)]
        (request := max(made, key=lambda request: id(request) in seen)).__init__("GET", issuer.url)
        async with httpx.AsyncClient(verify=False) as other:
            await other.send(request)

    def reply(request):
        pollers.append(asyncio.create_task(poll()))
        seen.append(id(request))
        return httpx.Response(200)

    is_sent, pollers, seen = asyncio.Event(), [], []
    client = httpx.AsyncClient(transport=httpx.MockTransport(reply))
    await tripwatch.http.httpx.guard_client(client, CircuitBreaker("own")).get(web.url)
    gc.collect()
    is_sent.set()
    await pollers[0]
    assert counted(issuer) == {"success": 1}


def test_a_call_made_by_an_upload_or_a_decorated_function_is_guarded(web, issuer):
    def pieces():
        yield requests.get(issuer.url).content

    web.does(
        lambda handler: list(iter(handler.rfile.readline, b"\r\n")), lambda handler: handler.reply()
    )
    requests.post(web.url, data=pieces())
    CircuitBreaker("own").call(requests.get, issuer.url)
    assert counted(issuer) == {"success": 2}


# Telemetry


def export_everything(protocol, endpoint_for, **options):
    def exporter(signal):
        (point,) = entry_points(group=f"opentelemetry_{signal}_exporter", name=protocol)
        return point.load()(endpoint=endpoint_for(signal), **options)

    traces, logs = TracerProvider(), LoggerProvider()
    traces.add_span_processor(BatchSpanProcessor(exporter("traces")))
    logs.add_log_record_processor(BatchLogRecordProcessor(exporter("logs")))
    metrics = MeterProvider([PeriodicExportingMetricReader(exporter("metrics"))])
    traces.get_tracer("test").start_span("span").end()
    logs.get_logger("test").emit(body="record")
    metrics.get_meter("test").create_counter("count").add(1)
    for provider in traces, logs, metrics:
        provider.shutdown()
    by_hand = exporter("traces")
    by_hand.export([])
    by_hand.shutdown()


def test_otlp_over_http_is_not_guarded(web):
    paths = []

    def receive(handler):
        paths.append(handler.path)
        handler.rfile.read(int(handler.headers.get("Content-Length", 0)))
        handler.reply(200, b"")

    web.does(receive)
    export_everything("otlp_proto_http", lambda s: web.url + s, session=requests.Session())
    assert sorted(paths) == ["/logs", "/metrics", "/traces", "/traces"]
    assert breaker_of(web) is None


def test_otlp_over_grpc_is_not_guarded():
    methods = []

    class Receiver(grpc.GenericRpcHandler):
        def service(self, details):
            methods.append(details.method)
            return grpc.unary_unary_rpc_method_handler(lambda request, context: b"")

    server = grpc.server(ThreadPoolExecutor(1), [Receiver()])
    target = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        export_everything("otlp_proto_grpc", lambda signal: target, insecure=True)
    finally:
        server.stop(None)
    assert len(methods) == 4 and len(set(methods)) == 3
    assert not [each for each in tripwatch.breakers() if target in each.name]


def test_a_vendors_exporter_is_not_guarded(server, call):
    class Vendor(SpanExporter):
        def export(self, spans):
            call()

    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(Vendor()))
    provider.get_tracer("test").start_span("span").end()
    assert len(server.calls) == 1 and breaker_of(server) is None


# Credentials


def call_aws(web):
    client = botocore.session.Session().create_client("s3", "us-east-1", endpoint_url=web.url)
    client.head_bucket(Bucket="b")


def test_aws_instance_metadata_is_not_guarded(web, issuer, monkeypatch):
    keys = {"AccessKeyId": "id", "SecretAccessKey": "key", "Token": "t", "Expiration": FAR_FUTURE}
    issuer.RequestHandlerClass = type(
        "Handler", (issuer.RequestHandlerClass,), {"do_PUT": issuer.RequestHandlerClass.do_GET}
    )
    issuer.does(
        lambda h: h.reply(200, json.dumps(keys).encode() if h.path.endswith("role") else b"role")
    )
    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", issuer.url)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")
    call_aws(web)
    assert issuer.calls and breaker_of(issuer) is None and counted(web) == {"success": 1}


def test_aws_role_lookups_are_not_guarded_but_the_applications_own_sts_calls_are(
    web, issuer, monkeypatch, tmp_path
):
    answer = f"""<Response><AssumeRoleWithWebIdentityResult><Credentials>
        <AccessKeyId>id</AccessKeyId><SecretAccessKey>key</SecretAccessKey>
        <SessionToken>t</SessionToken><Expiration>{FAR_FUTURE}</Expiration>
        </Credentials></AssumeRoleWithWebIdentityResult><GetCallerIdentityResult/></Response>"""
    issuer.replies(200, answer.encode())
    (tmp_path / "token").write_text("token")
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "token"))
    monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/test")
    monkeypatch.setenv("AWS_ENDPOINT_URL", issuer.url)
    call_aws(web)
    assert issuer.calls and breaker_of(issuer) is None and counted(web) == {"success": 1}
    botocore.session.Session().create_client("sts", "us-east-1").get_caller_identity()
    assert counted(issuer) == {"success": 1}


def test_googles_token_refresh_is_not_guarded_but_the_request_that_needs_it_is(web, issuer):
    replies_json(issuer, access_token="token", expires_in=3600)
    credentials = google.oauth2.credentials.Credentials(
        None, "refresh", token_uri=issuer.url, client_id="id", client_secret="secret"
    )
    with google.auth.transport.requests.AuthorizedSession(credentials) as session:
        session.get(web.url)
    assert issuer.calls and breaker_of(issuer) is None and counted(web) == {"success": 1}


def test_googles_metadata_server_is_not_guarded(issuer, monkeypatch):
    replies_json(issuer, access_token="token", expires_in=3600, email="test", scopes=[])
    for name in "GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP":
        monkeypatch.setenv(name, f"127.0.0.1:{issuer.port}")
    # It runs in a new process, since the library reads these variables when it is imported.
    run_python("""
        import tripwatch
        from google.auth.compute_engine import Credentials
        from google.auth.transport.requests import Request

        tripwatch.instrument(shadow=False)
        (credentials := Credentials()).refresh(Request())
        assert credentials.token == "token" and not tripwatch.breakers()
    """)


async def test_azures_managed_identity_is_not_guarded(issuer, monkeypatch):
    from azure.identity import ManagedIdentityCredential, aio

    replies_json(issuer, access_token="token", expires_on="32472144000", resource="api://test")
    monkeypatch.setenv("IDENTITY_ENDPOINT", issuer.url)
    monkeypatch.setenv("IDENTITY_HEADER", "secret")
    with ManagedIdentityCredential() as credential:
        assert credential.get_token("api://test/.default").token == "token"
    async with aio.ManagedIdentityCredential() as credential:
        assert (await credential.get_token("api://test/.default")).token == "token"
    assert len(issuer.calls) == 2 and breaker_of(issuer) is None
