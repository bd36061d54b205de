"""With TLS, other interceptors, gRPC's retries and OpenTelemetry's instrumentation."""

import asyncio
import gc
import json

import grpc
import pytest
import trustme
from grpc import StatusCode
from opentelemetry.instrumentation.grpc import GrpcAioInstrumentorClient, GrpcInstrumentorClient
from opentelemetry.trace import get_current_span

from tests.contract import call_spans
from tests.grpc.forms import UNARY, forms, reported, until
from tests.grpc.server import Server
from tests.support import counts
from tripwatch import CircuitOpenError


async def succeed_then_trip(form, channel, breaker, signals):
    await form.call(channel)
    for _ in range(3):
        assert await form.attempt(channel, "fail") is StatusCode.UNAVAILABLE
    with pytest.raises(CircuitOpenError):
        await form.call(channel)
    await reported(signals, 5)
    assert counts(breaker) == {"success": 1, "failure": 3, "rejected": 1}


@pytest.fixture(scope="module")
def credentials():
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    pair = issued.private_key_pem.bytes(), issued.cert_chain_pems[0].bytes()
    client = grpc.ssl_channel_credentials(authority.cert_pem.bytes())
    return grpc.ssl_server_credentials([pair]), client


@forms()
async def test_over_tls(form, credentials, closing, make_breaker, signals):
    breaker = make_breaker(timeout=60)
    with Server(credentials=credentials[0]) as server:
        channel = closing(form.ours.secure_channel(server.target, credentials[1], breaker))
        await succeed_then_trip(form, channel, breaker, signals)


def neighbour(form, intercept):
    kind = getattr(form.grpc, f"{form.shape.title().replace('_', '')}ClientInterceptor")
    method = {f"intercept_{form.shape}": staticmethod(intercept)}
    return type("Neighbour", (kind,), method)()


def chained(form, target, interceptors):
    if form.is_aio:
        return grpc.aio.insecure_channel(target, interceptors=interceptors)
    return grpc.intercept_channel(grpc.insecure_channel(target), *interceptors)


@forms()
@pytest.mark.parametrize("place", ["outside", "inside", "our channel"])
async def test_beside_another_interceptor(form, server, closing, make_breaker, signals, place):
    def sign(continuation, details, request):
        return continuation(details._replace(metadata=(("token", "t"),)), request)

    breaker, other = make_breaker(timeout=60), neighbour(form, sign)
    ours = form.ours.interceptors(breaker)
    if place == "our channel":
        channel = form.ours.insecure_channel(server.target, breaker, interceptors=[other])
    else:
        channel = chained(form, server.target, [other, *ours][:: 1 if place == "outside" else -1])
    await succeed_then_trip(form, closing(channel), breaker, signals)
    assert [call.metadata["token"] for call in server.calls] == ["t"] * 4


@forms()
async def test_an_inner_breakers_rejection_is_ignored(form, server, closing, make_breaker):
    outer, inner = make_breaker("outer"), make_breaker("inner")
    inner.force_open()
    both = form.ours.interceptors(outer) + form.ours.interceptors(inner)
    with pytest.raises(CircuitOpenError, match="inner"):
        await form.call(closing(chained(form, server.target, both)))
    assert counts(outer) == {"ignored": 1}


@forms(lambda form: form.style != "write")
@pytest.mark.parametrize("kind", [KeyError, grpc.RpcError])
async def test_an_inner_interceptors_own_error_reaches_the_caller_and_is_ignored(
    form, server, closing, make_breaker, kind
):
    def refuse(continuation, details, request):
        raise kind("no token")

    breaker = make_breaker()
    both = [*form.ours.interceptors(breaker), neighbour(form, refuse)]
    with pytest.raises(kind, match="no token"):
        await form.call(closing(chained(form, server.target, both)))
    assert counts(breaker) == {"ignored": 1}


@forms(lambda form: form.is_aio, among=UNARY)
@pytest.mark.parametrize(("behaviour", "outcome"), [("succeed", "success"), ("fail", "failure")])
async def test_an_inner_aio_interceptor_may_await_the_response(
    form, server, closing, make_breaker, behaviour, outcome
):
    async def unwrap(continuation, details, request):
        return await (await continuation(details, request))

    breaker = make_breaker()
    both = [*form.ours.interceptors(breaker), neighbour(form, unwrap)]
    await form.attempt(closing(chained(form, server.target, both)), behaviour)
    assert counts(breaker) == {outcome: 1}


@forms(lambda form: form.is_aio and form.shape == "stream_unary" and form.style == "await")
async def test_the_timeout_ends_an_upload_that_an_inner_aio_interceptor_awaits(
    form, server, closing, make_breaker
):
    async def wait(continuation, details, request):
        await (call := await continuation(details, request))
        return call

    breaker = make_breaker(timeout=0.2)
    both = [*form.ours.interceptors(breaker), neighbour(form, wait)]
    channel = closing(chained(form, server.target, both))
    assert await form.attempt(channel, "hang") is StatusCode.DEADLINE_EXCEEDED
    assert counts(breaker) == {"timeout": 1}
    await until(lambda: all(call.ended.is_set() for call in server.calls))


@forms(lambda form: form.is_aio, among=UNARY)
async def test_each_attempt_of_an_outer_aio_retry_is_counted_before_the_next(
    form, server, open_channel, make_breaker
):
    async def retry(continuation, details, request):
        for _ in range(5):
            call = await continuation(details, request)
            await call.code()
        return call

    breaker = make_breaker()
    with pytest.raises(CircuitOpenError):
        await form.call(open_channel(breaker, interceptors=[neighbour(form, retry)]), "fail")
    assert (len(server.calls), counts(breaker)) == (3, {"failure": 3, "rejected": 2})


@forms(lambda form: form.is_aio, among=UNARY)
async def test_a_cancelled_call_ends_if_an_outer_interceptor_waits_in_another_task(
    form, server, open_channel, make_breaker
):
    async def wait(continuation, details, request):
        call = await continuation(details, request)
        await asyncio.create_task(call.code())
        return call

    breaker = make_breaker()
    channel = open_channel(breaker, interceptors=[neighbour(form, wait)])
    calling = asyncio.create_task(form.call(channel, "hang"))
    await until(lambda: server.calls)
    calling.cancel()
    await until(lambda: server.calls[0].ended.is_set() and not breaker.snapshot().active)


@forms()
async def test_grpcs_own_retries_count_as_one_call(form, server, open_channel, make_breaker):
    policy = {
        "maxAttempts": 3,
        "initialBackoff": "0.05s",
        "maxBackoff": "0.05s",
        "backoffMultiplier": 1,
        "retryableStatusCodes": ["UNAVAILABLE"],
    }
    config = json.dumps({"methodConfig": [{"name": [{}], "retryPolicy": policy}]})
    breaker = make_breaker()
    channel = open_channel(breaker, options=[("grpc.service_config", config)])
    assert await form.attempt(channel, "fail") is StatusCode.UNAVAILABLE
    assert (len(server.calls), counts(breaker)) == (3, {"failure": 1})


@pytest.fixture
def instrumented(form, signals, monkeypatch):
    # The sync instrumentation takes no provider but the global one, which can be set only once.
    monkeypatch.setattr("opentelemetry.trace.get_tracer_provider", lambda: signals.tracer_provider)
    instrumentor = (GrpcAioInstrumentorClient if form.is_aio else GrpcInstrumentorClient)()
    instrumentor.instrument()
    yield
    instrumentor.uninstrument()


# Under the instrumentation, `write` waits for ever on a single response, with or without us.
instrumentable = forms(lambda form: form.streams or form.style != "write")


@instrumentable
async def test_under_the_instrumentation(form, instrumented, open_channel, make_breaker, signals):
    breaker = make_breaker(timeout=60)
    await succeed_then_trip(form, open_channel(breaker), breaker, signals)
    # In asyncio the instrumentation is outermost, and so sees the rejection too.
    await until(lambda: sum(span.name[0] == "/" for span in signals.spans) == 4 + form.is_aio)


@instrumentable
async def test_spans_nest_under_the_instrumentation(
    form, instrumented, server, open_channel, make_breaker, signals
):
    with signals.tracer_provider.get_tracer("app").start_as_current_span("request") as request:
        await form.call(open_channel(make_breaker()))
        assert get_current_span() is request
    await until(lambda: len(signals.spans) == 3)
    [ours], [theirs] = call_spans(signals), [span for span in signals.spans if span.name[0] == "/"]
    outer, inner = (theirs, ours) if form.is_aio else (ours, theirs)
    assert outer.parent.span_id == request.context.span_id
    assert inner.parent.span_id == outer.context.span_id
    assert f"{theirs.context.span_id:016x}" in server.calls[0].metadata["traceparent"]


lazy_stream = forms(lambda form: form.shape == "unary_stream" and not form.is_aio)


@lazy_stream
@pytest.mark.parametrize("in_a_cycle", [False, True])
async def test_an_instrumented_stream_that_is_dropped_is_cancelled(
    form, instrumented, server, open_channel, make_breaker, signals, caplog, in_a_cycle
):
    breaker = make_breaker()
    stream = await form.start(open_channel(breaker), "flood")
    next(stream)
    assert not get_current_span().get_span_context().is_valid
    stream.itself = stream if in_a_cycle else None
    del stream
    gc.collect()
    assert len(signals.spans) == (0 if in_a_cycle else 2)  # No span ends inside the collector.
    assert (counts(breaker), len(signals.spans), caplog.records) == ({"ignored": 1}, 2, [])
    await until(server.calls[0].ended.is_set)


@lazy_stream
async def test_an_instrumented_stream_honours_the_timeout(
    form, instrumented, open_channel, make_breaker
):
    breaker = make_breaker(timeout=0.1)
    assert await form.attempt(open_channel(breaker), "hang") is StatusCode.DEADLINE_EXCEEDED
    assert counts(breaker) == {"timeout": 1}


@forms(lambda form: form.is_aio and form.style != "write")
async def test_wait_for_still_counts_and_cancels_under_the_instrumentation(
    form, instrumented, server, open_channel, make_breaker, clock
):
    breaker = make_breaker()
    calling = asyncio.ensure_future(form.call(open_channel(breaker), "hang"))
    await until(lambda: server.calls)
    clock.advance(1)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(calling, 0.05)
    await until(server.calls[0].ended.is_set)
    assert counts(breaker) == {"timeout": 1}


@forms(lambda form: form.is_aio and form.style != "write")
async def test_time_remaining_runs_down_under_the_instrumentation(
    form, instrumented, server, open_channel, make_breaker
):
    call = await form.start(open_channel(make_breaker()), "hang", timeout=100)
    await until(lambda: server.calls)
    assert 50 < call.time_remaining() < 100
    call.cancel()
