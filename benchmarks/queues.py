"""What deferring and replaying one call cost, with 10,000 and with 1,000,000 calls stored.

Elapsed time, since most of it is spent waiting for a disk or a broker.
"""

import logging
import os
import sqlite3
import tempfile
import time
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import pika

from benchmarks.table import print_table
from benchmarks.timing import cpu_times, repeat
from tests.rabbitmq import RabbitMQ
from tests.support import eventually
from tripwatch import CircuitBreaker, fallback
from tripwatch.fallbacks import Defer, RabbitMQQueue, SQLiteQueue
from tripwatch.fallbacks.queues import record

SIZES = (10_000, 1_000_000)
ORDER = {"sku": "sku-1", "count": 2, "note": "x" * 100}
STEPS = ("defer", "replay", "depth")


class Sender:
    def __init__(self, queue):
        self.queue, self.breaker = queue, CircuitBreaker("bench")
        self.send = fallback(Defer(queue, name="send"))(self.breaker(lambda order: None))

    def defer(self, times):
        self.breaker.force_open()
        for _ in range(times):
            self.send(ORDER)

    def replay(self, times):
        self.breaker.reset()
        assert self.queue.replay(times, rate=None).done == times

    def depth(self, times):
        repeat(self.queue.depth)(times)


def stored_calls(size):
    return (record.new_call(str(n), "send", (ORDER,), {}, time.time()) for n in range(size))


def sqlite_queue(folder, size):
    """Filled directly, as is RabbitMQ: waiting for the disk after each call would take minutes."""
    queue = SQLiteQueue(path := Path(folder, f"{size}.db"), max_size=2 * size)
    with closing(sqlite3.connect(path)) as database, database:
        database.executemany(
            "INSERT INTO calls (state, function, stored_at, payload) VALUES ('waiting', ?, ?, ?)",
            ((call.function, call.stored_at, record.encode(call)) for call in stored_calls(size)),
        )
    return queue


def rabbitmq_queue(url, size):
    queue = RabbitMQQueue(url, name=str(size), max_size=2 * size, timeout=120)
    queue.depth()
    persistent = pika.BasicProperties(delivery_mode=pika.DeliveryMode.Persistent)
    with pika.Connection(pika.URLParameters(url)) as connection:
        channel = connection.channel()
        for call in stored_calls(size):
            channel.basic_publish("", f"{queue.name}.waiting", record.encode(call), persistent)
        eventually(lambda: time.sleep(1) or queue.depth().waiting == size, within=600)
    return queue


def measure(kind, filled):
    batches = {}
    with ExitStack() as stack:
        for size in SIZES:
            sender = Sender(stack.enter_context(filled(size)))
            batches |= {f"{step} {size}": getattr(sender, step) for step in STEPS}
        times = cpu_times(batches, times=20, rounds=101, clock=time.perf_counter)
    for step in STEPS:
        small, large = (times[f"{step} {size}"] for size in SIZES)
        yield [kind, step, small, large, large / small]


def main():
    logging.disable()  # Each round forces a circuit open, which is logged.
    with tempfile.TemporaryDirectory() as folder:
        rows = list(measure("SQLite", partial(sqlite_queue, folder)))
        if "RABBITMQ4_PREFIX" not in os.environ:
            print("RABBITMQ4_PREFIX does not say where RabbitMQ 4 is, so it is left out.")
        else:
            with RabbitMQ(Path(folder, "rabbitmq"), version=4) as broker:
                rows += measure("RabbitMQ 4", partial(rabbitmq_queue, broker.url))
    header = ["queue", "step", *(f"{size:,} stored" for size in SIZES), "ratio"]
    print_table("Queues: elapsed µs a call", header, rows)


if __name__ == "__main__":
    main()
