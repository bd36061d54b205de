import signal
import socket
import threading
import traceback
from contextlib import contextmanager

import pika
import pytest

from tests.support import eventually, run_python
from tripwatch.fallbacks import QueueError, RabbitMQQueue, Replayed, names
from tripwatch.fallbacks.queues import rabbitmq

on_broker = pytest.mark.parametrize("address", ["rabbitmq"], indirect=True)

FORMAT_1 = (
    b'{"version":1,"id":"1","function":"mail","args":[],"kwargs":{"letter":"hi"},'
    b'"stored_at":1800000000,"traceparent":"","failures":0,"not_before":0.0,"reason":""}'
)


@contextmanager
def channel_to(url):
    with pika.Connection(pika.URLParameters(url)) as connection:
        yield connection.channel()


@on_broker
def test_a_message_of_format_1_is_replayed_and_a_newer_one_is_kept(address, queue, mailer):
    queue.depth()
    with channel_to(address) as channel:
        for payload in (b'{"version":2}', FORMAT_1):
            channel.basic_publish("", queue.name, payload)
    eventually(lambda: queue.depth().waiting == 2)
    assert (queue.replay(), mailer.sent) == (Replayed(done=1, set_aside=1), ["hi"])
    assert [call.unreadable for call in queue.set_aside()] == [b'{"version":2}']


@on_broker
def test_a_deleted_queue_is_made_again_before_a_receipt_is_given(address, queue, mailer):
    mailer.defer(1)
    with channel_to(address) as channel:
        channel.queue_delete(queue.name)
    mailer.defer(2)
    assert (queue.replay(), mailer.sent) == (Replayed(1), [2])


@on_broker
def test_a_queue_that_is_not_durable_is_an_error(address, queue, mailer):
    with channel_to(address) as channel:
        channel.queue_declare(queue.name, durable=False)
    with pytest.raises(QueueError, match="durable"):
        mailer.defer(1)


@on_broker
@pytest.mark.parametrize("fate", ["refused", "returned"])
def test_a_call_that_the_broker_does_not_keep_gets_no_receipt(
    address, queue, mailer, monkeypatch, fate
):
    if fate == "refused":
        for option, value in {"x-max-length": 0, "x-overflow": "reject-publish"}.items():
            monkeypatch.setitem(rabbitmq._ARGUMENTS, option, value)
    else:  # As if the queue were deleted just after each check that it exists.
        monkeypatch.setattr(rabbitmq.Line, "declare", lambda line, state: 0)
    for letter in (1, 2):
        with pytest.raises(QueueError, match="refused"):
            mailer.defer(letter)


@on_broker
def test_replaying_again_and_again_leaves_no_threads(queue, mailer):
    before = set(threading.enumerate())
    mailer.defer(1)
    mailer.refuses = {1}
    for _ in range(50):
        queue.replay()
    assert len(set(threading.enumerate()) - before) < 10
    queue.close()
    eventually(lambda: set(threading.enumerate()) <= before)


@on_broker
def test_a_forked_child_makes_its_own_connection(address, queue):
    program = """
        import os, sys
        from tripwatch import CircuitBreaker, fallback
        from tripwatch.fallbacks import Defer, RabbitMQQueue

        queue, breaker = RabbitMQQueue(sys.argv[1], name=sys.argv[2]), CircuitBreaker("b")
        breaker.force_open()
        send = fallback(Defer(queue))(breaker(len))
        send("before")
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
        send("after")
    """
    run_python(program, address, queue.name)
    assert queue.depth().waiting == 3


@on_broker
def test_a_hung_broker_is_an_error_in_time(broker, make_queue, make_mailer):
    mailer = make_mailer(queue := make_queue(timeout=0.5))

    def stored():
        try:
            return mailer.defer("letter")
        except QueueError:
            return None

    eventually(stored)
    broker.send(signal.SIGSTOP)
    try:
        with pytest.raises(QueueError):
            mailer.defer(1)
        with pytest.raises(QueueError):
            queue.depth()
    finally:
        broker.send(signal.SIGCONT)
    eventually(stored)


def test_an_unreachable_broker_is_an_error_that_hides_the_password(make_mailer, signals):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"amqp://me:secret@127.0.0.1:{reserved.getsockname()[1]}"
        with RabbitMQQueue(url, name="unreachable") as queue:
            mailer = make_mailer(queue)
            with pytest.raises(QueueError, match="'unreachable' is unavailable") as caught:
                mailer.defer(1)
            assert signals.value("fallbacks", **{names.OUTCOME: "failed"}) == 1
            with queue.worker(interval=0.01):
                eventually(lambda: "keep trying" in str(signals.logs))
    assert str(signals.logs).count("keep trying") == 1
    assert "secret" not in "".join(traceback.format_exception(caught.value)) + str(signals.logs)


@pytest.mark.parametrize(
    "url",
    [
        "http://me:secret@127.0.0.1",
        "amqp://me:secret/x@127.0.0.1",
        "amqp://me:1/secret@127.0.0.1",
        "amqp://me:1#secret@127.0.0.1",
        None,
    ],
)
def test_a_bad_url_is_refused_without_being_shown(url):
    with pytest.raises(ValueError, match="AMQP address") as caught:
        RabbitMQQueue(url)
    assert "secret" not in "".join(traceback.format_exception(caught.value))


def test_without_pika_the_extra_is_named():
    program = """
        import sys
        sys.modules["pika"] = None
        from tripwatch.fallbacks import RabbitMQQueue
        try:
            RabbitMQQueue("amqp://127.0.0.1")
        except ModuleNotFoundError as error:
            print(error)
    """
    assert "tripwatch[rabbitmq]" in run_python(program).stdout
