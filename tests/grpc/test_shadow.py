"""Under a shadow breaker with no `timeout`, both ends see just what they see on a bare channel."""

import asyncio

import grpc
import pytest

from tests.grpc.forms import forms, resolved
from tests.grpc.test_neighbours import chained
from tests.support import counts


def broken_requests():
    yield b"succeed"
    raise OSError


CASES = [
    ("succeed", {}),
    ("succeed", {"timeout": 100, "wait_for_ready": True}),
    ("succeed", {"compression": grpc.Compression.Gzip}),
    ("fail", {"timeout": 100}),
    ("decline", {}),
    ("CANCELLED", {}),
    ("succeed", {"service": "test.Missing"}),
]


async def seen_by_caller(form, channel, behaviour, **options):
    received = []
    try:
        call = await form.start(channel, behaviour, **options)
        await form.finish(call, received)
    except grpc.RpcError as error:
        return received, type(error), error.code(), error.details(), error.trailing_metadata()
    except (Exception, asyncio.CancelledError) as error:
        return received, type(error)
    if form.blocks:
        return received
    return received, await resolved(call.code()), await resolved(call.trailing_metadata())


@pytest.fixture
def channels(form, server, closing, open_channel, make_breaker):
    """A bare channel, and one under a shadow breaker that would reject every call."""
    breaker = make_breaker(shadow=True, max_concurrent=1, slow_after=1, failure_if=bool)
    for _ in range(3):
        breaker.admit().fail()
    yield open_channel(), closing(chained(form, server.target, form.ours.interceptors(breaker)))
    assert (breaker.state, "rejected" in counts(breaker)) == ("open", False)


@forms()
async def test_results_errors_metadata_and_deadlines_are_unchanged(form, server, channels):
    server.trailers = (("grpc-retry-pushback-ms", "100"), ("note", "x"))

    async def seen(channel, behaviour, options):
        server.calls.clear()
        caller = await seen_by_caller(form, channel, behaviour, **options)
        return caller, [(call.metadata, call.time_remaining < 102) for call in server.calls]

    for behaviour, options in CASES[: -1 if form.uploads else None]:
        bare, shadow = [await seen(channel, behaviour, options) for channel in channels]
        assert shadow == bare


@forms(lambda form: form.style != "write")
async def test_a_deadline_that_passes_ends_the_call_as_usual(form, channels):
    for channel in channels:
        status = await form.attempt(channel, "hang", timeout=0.02)
        assert status is grpc.StatusCode.DEADLINE_EXCEEDED


@forms(lambda form: form.uploads and form.style != "write")
async def test_a_request_iterators_error_is_unchanged(form, channels):
    bare, shadow = [
        await seen_by_caller(form, channel, "", requests=broken_requests()) for channel in channels
    ]
    assert shadow[1:4] == bare[1:4]
