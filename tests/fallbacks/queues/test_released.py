"""Queues that the first release wrote replay whole. `released/write.py` says how they were made."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pika
import pytest

from tripwatch import fallback
from tripwatch.fallbacks import Defer, Depth, Replayed, deferred_id

RELEASED = Path(__file__).with_name("released")
BODIES = json.loads((RELEASED / "rabbitmq.json").read_text("utf-8"))


@pytest.fixture
def released(kind, address, make_queue):
    if kind == "sqlite":
        shutil.copy(RELEASED / "queue.db", address)
        return make_queue()
    queue = make_queue()
    with pika.Connection(pika.URLParameters(address)) as connection:
        channel = connection.channel()
        for suffix, bodies in BODIES.items():
            name, classic = queue.name + suffix, {"x-queue-type": "classic"}
            channel.queue_declare(name, durable=True, arguments=classic)
            for body in bodies:
                channel.basic_publish("", name, body.encode())
            while channel.queue_declare(name, passive=True).method.message_count < len(bodies):
                pass
    return queue


def test_every_call_is_replayed_and_new_ones_can_follow(released, make_breaker):
    breaker, got, ids = make_breaker(), [], set()

    @fallback(Defer(released, name="shop.send"))
    @breaker
    def send(*args, **kwargs):
        got.append((args, kwargs)), ids.add(deferred_id())

    breaker.force_open(), send("new"), breaker.reset()
    assert released.depth() == Depth(waiting=4, set_aside=1, age=0)
    (aside,) = released.set_aside()
    assert (aside.failures, aside.reason) == (2, "failed 2 times, last: ConnectionError")
    assert released.replay(rate=None) == Replayed(done=4)
    assert (released.retry_all(), released.replay()) == (1, Replayed(done=1))
    assert got == [
        (("resting",), {}),
        (("zoë", [1, 2.5, None]), {"urgent": True}),
        (("last",), {}),
        (("new",), {}),
        (("set aside",), {}),
    ]
    assert (len(ids), released.depth()) == (5, Depth(0, 0, 0))


@pytest.mark.parametrize("kind", ["sqlite"])
def test_an_upgraded_file_has_the_format_of_a_new_one(released, address, tmp_path):
    def describe(path):
        with closing(sqlite3.connect(path)) as database:
            schema = database.execute("SELECT name, sql FROM sqlite_master ORDER BY name")
            words = [(name, (sql or "").split()) for name, sql in schema]
            return words, database.execute("PRAGMA user_version").fetchone()

    type(released)(tmp_path / "new.db")
    assert describe(address) == describe(tmp_path / "new.db")
    assert describe(address)[1] == (2,)
