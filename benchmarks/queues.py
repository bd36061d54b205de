"""What deferring and replaying one call cost, with 10,000 and with 100,000 calls stored.

Elapsed time, since most of it is spent waiting for a disk or a broker.
"""

import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from benchmarks.table import print_table
from benchmarks.timing import cpu_times, repeat
from tests.rabbitmq import RabbitMQ
from tripwatch import CircuitBreaker, fallback
from tripwatch.fallbacks import Defer, RabbitMQQueue, SQLiteQueue

SIZES = (10_000, 100_000)
STEPS = ("defer", "replay", "depth")


class Sender:
    def __init__(self, queue):
        self.queue, self.breaker = queue, CircuitBreaker("bench")
        self.send = fallback(Defer(queue, name="send"))(self.breaker(lambda order: None))

    def defer(self, times):
        self.breaker.force_open()
        for _ in range(times):
            self.send({"sku": "sku-1", "count": 2, "note": "x" * 100})

    def replay(self, times):
        self.breaker.reset()
        assert self.queue.replay(times, rate=None).done == times

    def depth(self, times):
        repeat(self.queue.depth)(times)


def fill(make, size, producers):
    def produce(_):
        with make(size) as queue:
            Sender(queue).defer(size // producers)

    with ThreadPoolExecutor(producers) as pool:
        list(pool.map(produce, range(producers)))


def measure(kind, make, producers=1):
    batches = {}
    with ExitStack() as stack:
        for size in SIZES:
            fill(make, size, producers)
            sender = Sender(stack.enter_context(make(size)))
            assert sender.queue.depth().waiting == size
            batches |= {f"{step} {size}": getattr(sender, step) for step in STEPS}
        times = cpu_times(batches, times=200, rounds=9, clock=time.perf_counter)
    for step in STEPS:
        small, large = (times[f"{step} {size}"] for size in SIZES)
        yield [kind, step, small, large, large / small]


def main():
    with tempfile.TemporaryDirectory() as folder:
        rows = list(measure("SQLite", lambda size: SQLiteQueue(Path(folder, f"{size}.db"))))
        if shutil.which("epmd") is None:
            print("RabbitMQ is not installed, and is left out.")
        else:
            with RabbitMQ(Path(folder, "rabbitmq")) as broker:
                # The broker confirms many producers' calls with one write to its disk.
                rows += measure("RabbitMQ", lambda n: RabbitMQQueue(broker.url, name=str(n)), 8)
    header = ["queue", "step", *(f"{size:,} stored" for size in SIZES), "ratio"]
    print_table("Queues: elapsed µs a call", header, rows)


if __name__ == "__main__":
    main()
