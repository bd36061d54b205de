"""Beside OpenTelemetry's instrumentation of the same client."""

from importlib import import_module

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind

import tripwatch
import tripwatch.grpc
from tests.auto.clients import counted
from tests.support import counts, eventually
from tripwatch import CircuitBreaker

INSTRUMENTORS = {
    "httpx": "httpx.HTTPXClientInstrumentor",
    "httpx2": "httpx.HTTPX2ClientInstrumentor",
    "requests": "requests.RequestsInstrumentor",
    "aiohttp": "aiohttp_client.AioHttpClientInstrumentor",
    "botocore": "botocore.BotocoreInstrumentor",
    "grpc": "grpc.GrpcInstrumentorClient",
    "grpc-async": "grpc.GrpcAioInstrumentorClient",
}


@pytest.fixture
def theirs(kind):
    module, name = INSTRUMENTORS.get(kind, INSTRUMENTORS[kind.partition("-")[0]]).split(".")
    instrumentor = getattr(import_module(f"opentelemetry.instrumentation.{module}"), name)()
    yield instrumentor
    if instrumentor.is_instrumented_by_opentelemetry:
        instrumentor.uninstrument()


@pytest.mark.parametrize("removed_first", ["ours", "theirs"])
@pytest.mark.parametrize("added_first", ["ours", "theirs"])
def test_either_order(kind, server, call, theirs, signals, added_first, removed_first, monkeypatch):
    exported, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exported))
    tracer = provider.get_tracer("test")
    if kind == "grpc":  # Its sync instrumentation uses only the global provider.
        monkeypatch.setattr("opentelemetry.trace.get_tracer_provider", lambda: provider)

    def client_spans():
        return [span for span in exported.get_finished_spans() if span.kind is SpanKind.CLIENT]

    add = {
        "ours": tripwatch.instrument,
        "theirs": lambda: theirs.instrument(tracer_provider=provider, skip_dep_check=True),
    }
    add.pop(added_first)()
    add.popitem()[1]()
    with tracer.start_as_current_span("request") as request:
        call()
    eventually(lambda: counted(server) == {"success": 1})
    (client_span,) = eventually(client_spans)
    (breaker_span,) = eventually(lambda: signals.spans)
    assert client_span.parent.span_id == request.context.span_id
    assert breaker_span.context.trace_id == request.context.trace_id
    assert breaker_span.parent.span_id == client_span.context.span_id

    remove = {"ours": tripwatch.uninstrument, "theirs": theirs.uninstrument}
    remove.pop(removed_first)()
    call()
    expected = (1, 2) if removed_first == "ours" else (2, 1)
    eventually(lambda: (len(signals.spans), len(client_spans())) == expected)
    remove.popitem()[1]()
    call()
    assert (len(signals.spans), len(client_spans())) == expected


@pytest.mark.parametrize("kind", ["grpc"])
def test_a_stream_that_their_interceptor_starts_late_is_left_to_its_own_breaker(rpc, theirs):
    theirs.instrument()
    tripwatch.instrument()
    with tripwatch.grpc.insecure_channel(rpc.target, own := CircuitBreaker("own")) as channel:
        assert list(channel.unary_stream("/test.Shop/unary_stream")(b"succeed"))
    assert counts(own) == {"success": 1} and not counted(rpc)
