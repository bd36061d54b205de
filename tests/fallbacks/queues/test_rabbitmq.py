import signal
import socket
import threading
import traceback
from contextlib import contextmanager, suppress

import pika
import pytest

from tests.support import eventually, run_python
from tripwatch import fallback
from tripwatch.fallbacks import Defer, QueueError, RabbitMQQueue, Replayed, names
from tripwatch.fallbacks.queues import amqp, rabbitmq, replay

on_broker = pytest.mark.parametrize("kind", ["rabbitmq3", "rabbitmq4"])

CLASSIC = {"x-queue-type": "classic"}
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
            channel.basic_publish("", f"{queue.name}.waiting", payload)
    eventually(lambda: queue.depth().waiting == 2)
    assert (queue.replay(), mailer.sent) == (Replayed(done=1, set_aside=1), ["hi"])
    assert [call.unreadable for call in queue.set_aside()] == [b'{"version":2}']


@on_broker
def test_a_deleted_queue_is_made_again_before_a_receipt_is_given(address, queue, mailer):
    mailer.defer(1)
    with channel_to(address) as channel:
        channel.queue_delete(f"{queue.name}.waiting")
    mailer.defer(2)
    assert (queue.replay(), mailer.sent) == (Replayed(1), [2])


@on_broker
def test_a_queue_that_is_not_durable_is_an_error(address, queue, mailer):
    with channel_to(address) as channel:
        channel.queue_declare(f"{queue.name}.waiting", durable=False)
    with pytest.raises(QueueError, match="durable"):
        mailer.defer(1)


@on_broker
@pytest.mark.parametrize("fate", ["refused", "returned"])
def test_a_call_that_the_broker_does_not_keep_gets_no_receipt(
    address, queue, mailer, monkeypatch, fate
):
    if fate == "refused":
        for option, value in {
            "x-queue-type": "classic",
            "x-max-length": 0,
            "x-overflow": "reject-publish",
        }.items():
            monkeypatch.setitem(amqp.QUORUM, option, value)
        monkeypatch.delitem(amqp.QUORUM, "x-delivery-limit")
    else:  # As if the queue were deleted just after each check that it exists.
        monkeypatch.setattr(amqp.Connection, "declare", lambda *args: 0)
    for letter in (1, 2):
        with pytest.raises(QueueError, match="refused"):
            mailer.defer(letter)


@on_broker
def test_replaying_again_and_again_leaves_no_threads(queue, mailer):
    before = set(threading.enumerate())
    mailer.defer(1)
    mailer.refuses = {1}
    for _ in range(20):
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


@on_broker
def test_new_queues_are_quorum_queues_that_drop_no_call_however_often_it_is_seen(
    address, queue, mailer
):
    mailer.defer(1)
    assert {queue.depth().waiting for _ in range(25)} == {1}
    assert queue.replay() == Replayed(1)
    for suffix in (".waiting", ".failed", ".dead-letter"):
        with channel_to(address) as channel, pytest.raises(Exception, match=r"current is.*quorum"):
            arguments = amqp.QUORUM | CLASSIC
            channel.queue_declare(queue.name + suffix, durable=True, arguments=arguments)


@on_broker
def test_old_classic_queues_get_no_calls_and_can_be_deleted(address, queue, mailer, wall):
    with channel_to(address) as channel:

        def count(*suffixes):
            replies = [channel.queue_declare(queue.name + each, passive=True) for each in suffixes]
            return [reply.method.message_count for reply in replies]

        for suffix in ("", ".set-aside"):
            channel.queue_declare(queue.name + suffix, durable=True, arguments=CLASSIC)
        mailer.defer("old"), wall.advance(86_401), queue.replay(), mailer.defer(1)
        assert count("", ".set-aside", ".waiting", ".dead-letter") == [0, 0, 1, 1]
        queue.replay(), channel.queue_delete(queue.name), mailer.defer(2)
        assert (mailer.sent, count(".waiting")) == ([1], [1])
    assert queue.replay() == Replayed(done=1)


@on_broker
def test_an_old_queue_that_is_made_later_is_found(address, queue, mailer, monkeypatch):
    monkeypatch.setattr(rabbitmq, "MISSING_FOR", 0.0)
    mailer.defer(1)
    with channel_to(address) as channel:
        message, _, body = channel.basic_get(f"{queue.name}.waiting")
        channel.queue_declare(queue.name, durable=True, arguments=CLASSIC)
        channel.basic_publish("", queue.name, body), channel.basic_ack(message.delivery_tag)
    assert eventually(lambda: queue.replay().done) and mailer.sent == [1]


@on_broker
def test_a_slow_call_is_not_run_again_when_its_connection_is_lost(
    broker, queue, make_breaker, monkeypatch
):
    monkeypatch.setattr(replay, "SLOW_AFTER", 0.05)
    breaker, runs = make_breaker("slow"), []

    @fallback(Defer(queue))
    @breaker
    def slow():
        runs.append(1)
        if len(runs) == 1:
            eventually(lambda: any(each.is_detached for each in queue._storage.cursors))
            (cursor,) = [each for each in queue._storage.cursors if each.is_detached]
            broker.evaluate('rabbit_networking:close_all_connections("test").')
            eventually(lambda: not cursor._channel.is_open and queue.depth().waiting)
            runs.append(queue.replay())

    breaker.force_open(), slow(), breaker.reset()
    queue.replay()
    assert runs == [1, Replayed()]


@on_broker
def test_looking_for_old_queues_logs_no_warning(mailer, caplog):
    mailer.defer(1)
    assert "NOT_FOUND" not in caplog.text


@on_broker
def test_replay_goes_on_during_a_disk_alarm(broker, queue, mailer, make_mailer):
    mailer.defer("bad", *range(5))
    mailer.refuses, other = {"bad"}, make_mailer(queue, "other")
    broker.evaluate(f"rabbit_disk_monitor:set_disk_free_limit({10**18}).")
    try:
        eventually(lambda: "disk" in broker.evaluate("rabbit_alarm:get_alarms()."))
        for letter in ("blocked", "refused"):
            with pytest.raises(QueueError, match="alarm"):
                other.defer(letter)
        assert queue.replay(rate=None) == Replayed(done=5, failed=1)
    finally:
        broker.evaluate("rabbit_disk_monitor:set_disk_free_limit(1000000).")
    mailer.refuses = set()

    def stored():
        with suppress(QueueError):
            return other.defer("after")

    eventually(stored), queue.replay(rate=None)
    assert mailer.sent == [*range(5), "bad"]
    assert other.sent in (["after"], ["blocked", "after"])


@contextmanager
def consumer_timeout(broker, milliseconds):
    setting = "application:set_env(rabbit, consumer_timeout, {}), " + (
        "application:set_env(rabbit, channel_tick_interval, {})."
    )
    broker.evaluate(setting.format(milliseconds, 100))
    try:
        yield
    finally:
        broker.evaluate(setting.format(1_800_000, 60_000))


@pytest.mark.parametrize("kind", ["rabbitmq4"])
def test_a_call_may_run_past_the_consumer_timeout(broker, address, make_queue, make_breaker):
    first, second, breaker, during = make_queue(), make_queue(), make_breaker(), []

    def outlast_an_ordinary_message():
        with channel_to(address) as channel:
            channel.queue_declare(first.name + ".plain", durable=True)
            channel.basic_publish("", first.name + ".plain", b"held")
            eventually(lambda: channel.basic_get(first.name + ".plain")[0])
            eventually(lambda: not channel.is_open)
        during.append(second.replay())

    work = fallback(Defer(first, name="work"))(breaker(outlast_an_ordinary_message))
    fallback(Defer(second, name="work"))(breaker(int))
    breaker.force_open(), work(), breaker.reset()
    with consumer_timeout(broker, 200):
        assert (first.replay(), during) == (Replayed(done=1), [Replayed()])


@on_broker
def test_no_call_repeats_when_the_broker_ends_a_long_hold(
    broker, queue, mailer, make_breaker, monkeypatch
):
    monkeypatch.delitem(amqp.QUORUM, "x-consumer-timeout")  # As in a queue of the first release.
    breaker, runs, closed = make_breaker("slow"), [], []

    @fallback(Defer(queue))
    @breaker
    def slow(number):
        runs.append(number)
        if number == 1:
            (cursor,) = [each for each in queue._storage.cursors if each.held]
            closed.append(eventually(lambda: not cursor._channel.is_open))

    mailer.defer("held"), mailer.breaker.force_open()
    breaker.force_open(), slow(1), slow(2), slow(3), breaker.reset()
    with consumer_timeout(broker, 1000):
        assert queue.replay(rate=None) == Replayed(done=3)
    mailer.breaker.reset(), queue.replay(rate=None)
    assert (closed, runs, mailer.sent, queue.depth().waiting) == ([True], [1, 2, 3], ["held"], 0)


@pytest.fixture
def fetches(monkeypatch):
    fetched, real = [], amqp.Channel.get
    monkeypatch.setattr(amqp.Channel, "get", lambda *args: fetched.append(1) or real(*args))
    return fetched


@on_broker
def test_resting_calls_add_nothing_to_the_work_of_a_look(queue, make_mailer, fetches):
    mailer = make_mailer(queue, failure_on=KeyError)
    mailer.refuses = set(range(30))
    mailer.defer(*range(30)), queue.replay(rate=None), fetches.clear()
    assert (queue.replay(), len(fetches)) == (Replayed(), 2)


@on_broker
def test_calls_that_cannot_run_are_not_fetched_at_every_look(queue, mailer, make_mailer, fetches):
    other = make_mailer(queue, "other")
    mailer.defer(*range(100)), mailer.breaker.force_open(), queue.replay(), fetches.clear()
    assert (queue.replay(), len(fetches) < 10) == (Replayed(), True)
    other.defer("new")
    assert queue.replay() == Replayed(done=1)
