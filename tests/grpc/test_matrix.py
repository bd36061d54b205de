"""Each form and each ending: one right count, an ended span, and what a bare channel shows."""

import asyncio
import itertools
import pickle
import threading
from functools import partial

import grpc
import pytest
from google.rpc.error_details_pb2 import RetryInfo
from grpc import StatusCode
from grpc_status import rpc_status

from tests.contract import call_logs, call_spans
from tests.grpc.forms import FORMS, at_once, forms, reported, resolved, until
from tests.support import counts, fail, free_port
from tripwatch import CircuitOpenError, ConcurrencyLimitError
from tripwatch.testing import CapturedTelemetry


async def observe(script, channel):
    """What the caller saw."""
    received = []
    try:
        await script(channel, received)
    except grpc.RpcError as error:
        return received, error.code()
    except (Exception, asyncio.CancelledError) as error:
        return received, type(error)
    return received, StatusCode.OK


async def compare(open_channel, make_breaker, script, outcome, **options):
    signals = CapturedTelemetry()
    breaker = make_breaker(telemetry=signals.telemetry)
    bare = await observe(script, open_channel(**options))
    channel = open_channel(breaker, **options)
    assert await observe(script, channel) == bare
    await reported(signals)
    await resolved(channel.close())
    assert (counts(breaker), breaker.snapshot().active) == ({outcome: 1}, 0)
    [span] = call_spans(signals)
    assert span.attributes["circuit_breaker.outcome"] == outcome
    assert signals.logs == call_logs(signals)  # No fault of ours was logged.
    return bare, span


@pytest.fixture
def check(open_channel, make_breaker):
    return partial(compare, open_channel, make_breaker)


def whole_call(form, behaviour, requests=lambda: None, **options):
    async def script(channel, received):
        call = await form.start(channel, behaviour, requests=requests(), **options)
        await form.finish(call, received)

    return script


async def started(form, server, channel, behaviour, **options):
    """A call that the server is handling."""
    before = len(server.calls)
    call = await form.start(channel, behaviour, **options)
    await until(lambda: len(server.calls) > before)
    return call


@forms()
@pytest.mark.parametrize(
    ("behaviour", "status", "outcome"),
    [
        ("succeed", "OK", "success"),
        ("fail", "UNAVAILABLE", "failure"),
        ("decline", "NOT_FOUND", "success"),
        ("CANCELLED", "CANCELLED", "success"),
        ("DEADLINE_EXCEEDED", "DEADLINE_EXCEEDED", "timeout"),
    ],
)
async def test_the_servers_answer(form, server, check, behaviour, status, outcome):
    (_, seen), span = await check(whole_call(form, behaviour), outcome)
    assert seen.name == status
    assert {key: value for key, value in span.attributes.items() if "breaker" not in key} == {
        "rpc.system.name": "grpc",
        "rpc.method": f"test.Shop/{form.shape}",
        "rpc.status_code": status,
        "server.address": "127.0.0.1",
        "server.port": server.port,
        **({} if outcome == "success" else {"error.type": status}),
    }


@forms(lambda form: form.streams or form.uploads)
async def test_an_error_in_mid_stream_is_a_failure(form, check):
    script = whole_call(form, "break", lambda: iter([b"break"]))
    (received, status), _ = await check(script, "failure")
    assert (len(received), status) == (int(form.streams), StatusCode.DATA_LOSS)


@at_once()
async def test_a_deadline_is_a_timeout(form, server, open_channel, make_breaker):
    script = whole_call(form, "hang", timeout=1)  # Writing must be over by then.
    (_, status), _ = await compare(open_channel, make_breaker, script, "timeout")
    assert status is StatusCode.DEADLINE_EXCEEDED


@forms(lambda form: form.style != "write")
async def test_a_deadline_that_had_already_passed_is_ignored(form, check):
    (_, status), _ = await check(whole_call(form, "hang", timeout=-1), "ignored")
    assert status is StatusCode.DEADLINE_EXCEEDED


@forms(lambda form: not form.blocks)
async def test_an_early_cancel_is_ignored(form, server, check):
    async def script(channel, received):
        call = await started(form, server, channel, "hang")
        received += [call.done(), call.cancel(), call.cancelled(), await resolved(call.code())]
        await until(server.calls[-1].ended.is_set)
        await form.finish(call, received)

    (received, _), _ = await check(script, "ignored")
    assert received == [False, True, True, StatusCode.CANCELLED]


@forms(lambda form: not form.blocks and not form.is_aio)
async def test_a_dropped_sync_call_is_cancelled_on_the_server(form, server, check):
    async def script(channel, received):
        call = await started(form, server, channel, "flood" if form.streams else "hang")
        if form.streams:
            received.append(next(call))
        del call
        await until(server.calls[-1].ended.is_set)

    (_, status), _ = await check(script, "ignored")
    assert status is StatusCode.OK


@pytest.mark.parametrize("reads", [0, 1])
@at_once(lambda form: form.is_aio and form.streams)
async def test_an_abandoned_aio_stream_settles_at_its_deadline(
    form, server, open_channel, make_breaker, reads
):
    async def script(channel, received):
        call = await form.start(channel, "flood", timeout=0.2 + reads)
        for _ in range(reads):
            await form.read(call)

    await compare(open_channel, make_breaker, script, "ignored")


@forms(lambda form: not form.blocks)
async def test_a_call_under_way_settles_when_its_channel_closes(form, server, check):
    async def script(channel, received):
        call = await started(form, server, channel, "hang")
        await resolved(channel.close())
        await form.finish(call, received)

    await check(script, "ignored")


@forms(lambda form: form.is_aio and not form.streams)
async def test_an_aio_call_that_is_never_awaited_is_counted(form, server, check):
    async def script(channel, received):
        await started(form, server, channel, "fail")

    await check(script, "failure")


@forms(lambda form: form.uploads and form.style != "write")
async def test_a_request_iterator_that_raises_is_ignored_however_late(form, check, clock):
    def requests():
        yield b"succeed"
        clock.advance(60)
        raise OSError

    await check(whole_call(form, "succeed", requests), "ignored")


@forms(lambda form: not form.is_aio)
async def test_a_serialiser_that_raises_is_ignored(form, check):
    (_, status), _ = await check(whole_call(form, "succeed", serialiser=int), "ignored")
    assert status is StatusCode.INTERNAL


@forms(lambda form: form.style != "write")  # There, even a bare channel waits for ever.
@pytest.mark.parametrize("metadata", [("Not Legal", "x"), ("number", 1)])
async def test_illegal_metadata_is_ignored(form, check, metadata):
    await check(whole_call(form, "succeed", metadata=(metadata,), timeout=2), "ignored")


@forms()
@pytest.mark.parametrize("way", ["send", "receive"])
async def test_the_clients_own_size_limit_is_ignored(form, check, way):
    script = whole_call(form, "succeed", lambda: iter([b"succeed"]))
    await check(script, "ignored", options=[(f"grpc.max_{way}_message_length", 3)])


@forms(lambda form: form.uploads)
@pytest.mark.parametrize(("behaviour", "outcome"), [("hurry", "success"), ("break", "failure")])
async def test_a_server_that_ends_while_the_client_writes_is_judged_by_its_true_status(
    form, open_channel, make_breaker, signals, behaviour, outcome
):
    breaker = make_breaker()
    breaker.force_closed()
    channel = open_channel(breaker)
    for _ in range(20):
        endless = itertools.chain([behaviour.encode()], itertools.repeat(b"more"))
        await form.attempt(channel, behaviour, requests=endless)
    await reported(signals, 20)
    assert counts(breaker) == {outcome: 20}


@forms(lambda form: form.is_aio and form.uploads and form.style == "read")
async def test_a_true_status_stuck_behind_unread_messages_does_not_hold_a_place(
    form, open_channel, make_breaker, monkeypatch
):
    monkeypatch.setattr("tripwatch.grpc.aio_calls._LONGEST_DELAY", 0.01)
    breaker = make_breaker()
    await form.start(open_channel(breaker), "hurry", requests=itertools.repeat(b"hurry"))
    assert await until(lambda: counts(breaker)) == {"ignored": 1}


async def describe(form, channel):
    """All that a caller can learn of a call that fails."""
    facts, error = {}, None
    try:
        call = await form.start(channel, "succeed")
        await form.finish(call, [])
    except grpc.RpcError as raised:
        error = raised
    call = error if form.blocks else call
    done = threading.Event()
    call.add_done_callback(lambda finished: finished is call and done.set())
    facts["called back"] = await until(done.is_set)
    facts["kinds"] = [isinstance(error, kind) for kind in (grpc.Call, grpc.aio.AioRpcError)]
    facts["metadata"] = [type(error.initial_metadata()), type(error.trailing_metadata())]
    facts["words"] = [type(error.details()), type(error.debug_error_string())]
    names = ["code", "done", "cancel", "cancelled"]
    names += [] if form.is_aio or form.blocks else ["running", "is_active", "time_remaining"]
    facts |= {name: await resolved(getattr(call, name)()) for name in names if hasattr(call, name)}
    if form.is_aio:
        facts["connects"] = await observe(lambda *_: call.wait_for_connection(), None)
    else:
        facts["error"] = call.exception() is error, call.traceback() is not None
    if form.style == "write":
        facts["writes"] = await observe(lambda *_: call.write(b""), None)
        facts["ends writing"] = await observe(lambda *_: call.done_writing(), None)
    return facts, error, call


@forms()
async def test_a_rejection_behaves_as_a_real_unavailable_and_never_reaches_the_wire(
    form, server, open_channel, closing, make_breaker, signals
):
    breaker = make_breaker()
    fail(breaker, 3)
    real, _, _ = await describe(
        form, closing(form.grpc.insecure_channel(f"127.0.0.1:{free_port()}"))
    )
    facts, error, call = await describe(form, open_channel(breaker))

    assert {name: facts[name] for name in real} == real
    assert isinstance(error, CircuitOpenError)
    assert (server.calls, counts(breaker)) == ([], {"failure": 3, "rejected": 1})
    assert call_spans(signals)[-1].attributes["rpc.method"] == f"test.Shop/{form.shape}"
    status = await resolved((rpc_status.aio if form.is_aio else rpc_status).from_call(call))
    info = RetryInfo()
    assert status.details[0].Unpack(info)
    assert info.retry_delay.ToSeconds() == 10


@forms()
async def test_a_call_past_max_concurrent_is_resource_exhausted(
    form, server, open_channel, make_breaker
):
    breaker = make_breaker(max_concurrent=1)
    with breaker.guard():
        facts, error, _ = await describe(form, open_channel(breaker))
    assert isinstance(error, ConcurrencyLimitError)
    assert facts["code"] is error.code() is StatusCode.RESOURCE_EXHAUSTED
    assert not rpc_status.from_call(error).details  # Nobody knows when a place will be free.
    assert server.calls == []


@forms(among=[FORMS[0], FORMS[-1]])
@pytest.mark.parametrize("kind", [CircuitOpenError, ConcurrencyLimitError])
async def test_rejections_pickle(form, open_channel, make_breaker, kind):
    breaker = make_breaker(max_concurrent=1)
    with breaker.guard(), pytest.raises(kind) as raised:
        if kind is CircuitOpenError:
            breaker.force_open(5)
        await form.call(open_channel(breaker))
    error = raised.value
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), vars(copy), repr(copy)) == (type(error), vars(error), repr(error))
    assert copy.trailing_metadata() == error.trailing_metadata()
