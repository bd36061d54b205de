"""Our errors, as a task queue sends them from a worker to its caller."""

import copy
import pickle

import grpc
import pytest
from celery import Celery

from tests.grpc.forms import forms


def through_celery(error):
    backend = Celery(backend="cache+memory://", set_as_current=False).backend
    assert backend.serializer == "json"
    backend.mark_as_failure("task", error)
    return backend.get_task_meta("task", cache=False)["result"]


def through_pickle(error):
    return pickle.loads(pickle.dumps(error))


@forms(lambda form: form.shape == "unary_stream" and form.style == "iterate")
@pytest.mark.parametrize("send", [through_celery, through_pickle, copy.deepcopy])
@pytest.mark.parametrize("cause", ["open", "full", "half-open"])
async def test_a_rejection_keeps_its_class_and_text(
    form, open_channel, make_breaker, clock, send, cause
):
    breaker = make_breaker(max_concurrent=1 if cause == "full" else None)
    if cause != "full":
        for _ in range(3):
            breaker.admit().fail()
    clock.advance(1 if cause == "open" else 10)
    held = None if cause == "open" else breaker.admit()
    with pytest.raises(grpc.RpcError, match="limit" if cause == "full" else cause) as raised:
        await form.call(open_channel(breaker))
    del held
    sent, got = raised.value, send(raised.value)
    assert (type(got), str(got), repr(got)) == (type(sent), str(sent), repr(sent))
    assert (got.code(), got.trailing_metadata()) == (sent.code(), sent.trailing_metadata())


@forms(lambda form: form.shape == "unary_stream" and not form.is_aio)
@pytest.mark.parametrize("send", [through_celery, through_pickle])
async def test_our_timeout_keeps_its_class_and_text(form, open_channel, make_breaker, send):
    with pytest.raises(grpc.RpcError, match="no first message") as raised:
        await form.call(open_channel(make_breaker(timeout=0.01)), "hang")
    assert raised.value.__context__ is None  # Dask pickles it too, and gRPC's call holds a lock.
    got = send(raised.value)
    assert (type(got), got.details()) == (type(raised.value), raised.value.details())
