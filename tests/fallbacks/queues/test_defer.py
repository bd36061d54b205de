"""Which calls are stored, and with what. None of this depends on the kind of queue."""

import enum
import functools
from collections import OrderedDict
from datetime import date

import pytest
import tenacity

from tests.support import boom
from tripwatch import CircuitOpenError, fallback
from tripwatch.fallbacks import (
    Default,
    Defer,
    LastGood,
    RabbitMQQueue,
    Receipt,
    Replayed,
    SQLiteQueue,
    deferred_id,
)

pytestmark = pytest.mark.parametrize("kind", ["sqlite"])


@pytest.fixture
def shut(make_breaker):
    breaker = make_breaker("shut")
    breaker.force_open()
    return breaker


@pytest.fixture
def deferring(queue):
    return fallback(Defer(queue, name="work"), on=Exception)


def test_a_call_that_failed_after_it_was_sent_is_not_queued(queue, deferring, make_breaker):
    with pytest.raises(ConnectionError):
        deferring(make_breaker()(boom))()
    assert queue.depth().waiting == 0


@pytest.mark.parametrize("timeout", [None, 60])
def test_half_done_work_is_not_queued(queue, deferring, make_breaker, shut, timeout):
    with pytest.raises(CircuitOpenError):
        deferring(make_breaker(timeout=timeout)(lambda: shut.call(boom)))()
    assert queue.depth().waiting == 0


def test_half_done_work_that_its_own_breaker_rejects_is_not_queued(queue, deferring, make_breaker):
    breaker = make_breaker()
    with pytest.raises(CircuitOpenError):
        deferring(breaker(lambda: breaker.force_open() or breaker.call(boom)))()
    assert queue.depth().waiting == 0


@pytest.mark.parametrize("failure_on", [OSError, KeyError])
def test_a_rejected_retry_of_a_call_that_ran_is_not_queued(
    queue, deferring, make_breaker, failure_on
):
    breaker = make_breaker(failure_on=failure_on)
    retrying = tenacity.retry(retry=tenacity.retry_if_exception_type(ConnectionError))
    work = deferring(retrying(breaker(lambda: breaker.force_open() or boom())))
    with pytest.raises(CircuitOpenError):
        work()
    assert queue.depth().waiting == 0
    assert isinstance(work(), Receipt)


def test_the_inner_of_two_stacked_breakers_defers(queue, deferring, make_breaker, shut):
    assert isinstance(deferring(make_breaker()(shut(functools.partial(boom))))(), Receipt)


def test_defer_works_above_another_fallback(deferring, shut):
    assert isinstance(deferring(fallback(LastGood(shared=True))(shut(boom)))(), Receipt)


def test_a_recursive_call_is_deferred_alone(queue, deferring, make_breaker):
    breaker = make_breaker()

    @deferring
    @breaker
    def walk(depth):
        breaker.force_open()
        walk(depth + 1)
        raise KeyError

    with pytest.raises(KeyError):
        walk(0)
    assert queue.depth().waiting == 1


def test_a_call_past_max_concurrent_is_deferred(deferring, make_breaker):
    breaker = make_breaker(max_concurrent=1)
    with breaker.guard():
        assert isinstance(deferring(breaker(boom))(), Receipt)


def test_arguments_come_back_as_they_went_in(queue, deferring, shut):
    got = []
    work = deferring(shut(lambda *args, **kwargs: got.append((args, kwargs))))
    args = (None, True, 1, 1.0, -0.0, 10**30, "é\0\n😀'", [[]], {"b": 1, "a": {"version": 2}})
    work(*args, self=1, id="x")
    shut.reset()
    queue.replay()
    assert repr(got) == repr([(args, {"self": 1, "id": "x"})])


def holds_itself():
    items = []
    items.append(items)
    return items


def doubles(times):
    return functools.reduce(lambda half, _: [half, half], range(times), [])


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: (1, 2), "argument 0 of work holds a tuple"),
        (lambda: [{"a": {1}}], "a set"),
        (lambda: b"bytes", "a bytes"),
        (lambda: {1: "a"}, "key that is not a str"),
        (lambda: float("nan"), "float nan"),
        (lambda: date(2020, 1, 1), "a date"),
        (lambda: enum.StrEnum("Colour", "red").red, "a Colour"),
        (OrderedDict, "OrderedDict"),
        (lambda: "\ud83d\ude00", "surrogate"),
        (lambda: 10**5000, "thousands of digits"),
        (holds_itself, "holds itself"),
        (lambda: "x" * 2**21, "too large"),
        (lambda: "é" * 600_000, "too large"),
        (lambda: doubles(60), "too large"),
    ],
)
def test_an_argument_that_would_change_is_an_error_not_a_default(queue, shut, make, complaint):
    work = fallback(Defer(queue, name="work"), Default(None))(shut(boom))
    with pytest.raises((TypeError, ValueError), match=complaint):
        work(make())
    assert queue.depth().waiting == 0


def test_what_could_never_be_replayed_is_refused_at_decoration(queue, shut):
    class Shop:
        def order(self): ...

    deferring = fallback(Defer(queue))
    with pytest.raises(TypeError, match="no breaker of its own"):
        deferring(boom)
    with pytest.raises(TypeError, match="bound method"):
        deferring(shut(Shop.order))
    with pytest.raises(TypeError, match="`name`"):
        deferring(shut(lambda: None))
    deferring(shut(Shop().order))
    with pytest.raises(ValueError, match="already has another function"):
        deferring(shut(Shop().order))


@pytest.mark.parametrize(
    ("misuse", "complaint"),
    [
        (lambda queue: Defer("calls.db"), "SQLiteQueue"),
        (lambda queue: SQLiteQueue(":memory:"), "outlive"),
        (lambda queue: SQLiteQueue("unused.db", max_age=0), "max_age"),
        (lambda queue: SQLiteQueue("unused.db", size=1), "no option 'size'"),
        (lambda queue: RabbitMQQueue("amqp://127.0.0.1", name="amq.x"), "not allowed"),
        (lambda queue: queue.replay(rate=0), "rate"),
        (lambda queue: queue.replay(-1), "limit"),
        (lambda queue: queue.worker(rate="fast"), "rate"),
        (lambda queue: queue.retry(["id"]), "not an id"),
    ],
)
def test_misuse_is_named(queue, misuse, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        misuse(queue)


@pytest.mark.parametrize("failure_on", [OSError, KeyError])
def test_a_replay_that_an_inner_fallback_answers_is_not_done(queue, make_breaker, failure_on):
    breaker = make_breaker(failure_on=failure_on)
    work = fallback(Defer(queue))(fallback(Default(None), on=KeyError)(breaker({}.__getitem__)))
    breaker.force_open(), work("missing"), breaker.reset()
    assert (queue.replay(), queue.depth().waiting) == (Replayed(failed=1), 1)


def test_a_live_call_made_by_a_replayed_one_does_not_take_its_id(queue, make_breaker):
    breaker, seen = make_breaker(), []
    send = fallback(Defer(queue, name="send"))(make_breaker("inner")(deferred_id))
    helper = fallback(Default(None))(deferred_id)

    @fallback(Defer(queue))
    @breaker
    def send_all():
        seen.extend([send(), helper(), deferred_id()])

    breaker.force_open()
    receipt = send_all()
    breaker.reset(), queue.replay()
    assert seen == [None, receipt.id, receipt.id]
