import argparse
import asyncio
import faulthandler
import gc
import logging
import os
import random
import resource
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

# The children never use gRPC, and its fork handlers would wait for every call in flight.
os.environ |= {"GRPC_ENABLE_FORK_SUPPORT": "0", "GRPC_VERBOSITY": "NONE"}

import structlog
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import SpanProcessor

from benchmarks.table import print_table
from proofs.soak import worker
from proofs.soak.callers import EXPECTED, IN_CHILDREN, IN_TASKS, ON_THREADS, Callers
from proofs.soak.chaos import World
from proofs.soak.operations import Operations
from tests.support import eventually, free_port
from tripwatch import Outcome, setup_telemetry
from tripwatch.fleet import RedisStore
from tripwatch.telemetry import names

PAUSE = 0.01
EVENTS = ("trips", "throttlings", "forks", "workers", "scrapes", "commands")
MISHAPS = ("bad forks", "bad workers", "bad scrapes", "bad commands", "faults")


class Ledger(SpanProcessor):
    """Counts calls, spans and records, apart from the breakers' own counting."""

    def __init__(self):
        self.reader, self._lock, self.totals = InMemoryMetricReader(), threading.RLock(), Counter()
        os.register_at_fork(after_in_child=lambda: setattr(self, "_lock", threading.RLock()))

    def count(self, *key):
        with self._lock:
            self.totals[key] += 1

    def on_end(self, span):
        if span.name.startswith(names.CALL_EVENT):
            self.count("spans", span.attributes[names.NAME])

    def on_record(self, logger, level, record):
        if record["event"] == names.CALL_EVENT:
            self.count("records", record[names.NAME])
        elif record["event"] == names.FAULT_EVENT:
            self.count("faults")
        elif record["event"] == names.STATE_CHANGE_EVENT and level == "warning":
            self.count("trips")
        elif record["event"] == names.THROTTLE_EVENT and level == "warning":
            self.count("throttlings")
        raise structlog.DropEvent

    def read_metrics(self):
        for scope in self.reader.get_metrics_data().resource_metrics[0].scope_metrics:
            for metric in scope.metrics:
                for point in metric.data.data_points if metric.name == names.CALLS else ():
                    self.totals["metric", point.attributes[names.NAME]] += point.value


def on_a_thread(callers, ledger, name, goes_on):
    while goes_on():
        ledger.count("made", name)
        with suppress(*EXPECTED):
            getattr(callers, name)()
        time.sleep(PAUSE)


async def in_tasks(callers, ledger, goes_on):
    async def task(name):
        while goes_on():
            ledger.count("made", name)
            with suppress(*EXPECTED):
                await getattr(callers, name)()
            await asyncio.sleep(4 * PAUSE)

    async with callers.open_aio_channel():
        await asyncio.gather(*map(task, IN_TASKS * 4))


def forking(callers, ledger, stopping):
    while not stopping.wait(1):
        ledger.count("forks" if callers.fork() else "bad forks")


def memory():
    gc.collect()
    return sys.getallocatedblocks(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def soak(world, callers, operations, ledger, seconds, seed):
    """Gives memory at each tenth of the run."""
    stopping, finished, samples = threading.Event(), threading.Event(), []

    def goes_on():
        return not finished.is_set()

    with ThreadPoolExecutor(40) as pool:
        faults = [
            pool.submit(
                world.break_at_random, part, kinds, random.Random(f"{seed}{part}"), stopping
            )
            for part, kinds in world.faults_by_part().items()
        ]
        breakers = list(callers.breakers.values())
        faults += [
            pool.submit(forking, callers, ledger, stopping),
            pool.submit(operations.keep_scraping, stopping),
            pool.submit(operations.steer, breakers, random.Random(seed), stopping),
            *(pool.submit(operations.replace_workers, stopping) for _ in range(2)),
        ]
        load = [pool.submit(on_a_thread, callers, ledger, name, goes_on) for name in ON_THREADS * 2]
        load.append(pool.submit(asyncio.run, in_tasks(callers, ledger, goes_on)))
        try:
            for _ in range(10):
                time.sleep(seconds / 10)
                samples.append(memory())
            stopping.set()
            for future in faults:
                future.result()
            # With all well again, every circuit must find its way back.
            eventually(lambda: all(each.state == "closed" for each in breakers), within=90)
        finally:
            stopping.set()
            finished.set()
        for future in load:
            future.result()
    return samples


def verdict(world, callers, operations, ledger, samples):
    """Prints the totals, and gives what went wrong."""

    def all_have_ended():
        gc.collect()
        return not any(each.snapshot().active for each in callers.breakers.values())

    with suppress(AssertionError):  # Abandoned streams and timed-out workers end in a moment.
        eventually(all_have_ended)
    time.sleep(0.5)
    ledger.read_metrics()
    operations.scrape()
    totals, rows, outcomes, wrong = ledger.totals, [], Counter(), []
    for name, breaker in callers.breakers.items():
        snapshot = breaker.snapshot()
        outcomes.update(snapshot.calls)
        counts = [totals[column, breaker.name] for column in ("metric", "spans", "records")]
        # Forked children may have added calls of their own to the port's totals.
        on_port = operations.scraped[breaker.name]
        counts += [
            totals["made", name],
            min(on_port, counts[0]) if name in IN_CHILDREN else on_port,
        ]
        rows.append((name, *map(int, counts), snapshot.active))
        if set(counts) != {sum(snapshot.calls.values())} or snapshot.active:
            wrong.append(f"{name} miscounted, or leaked a slot")
    if operations.scraped[worker.NAME] != worker.CALLS * totals[("workers",)]:
        wrong.append("the port miscounted the other workers' calls")
    header = ("breaker", "metric", "spans", "records", "made", "on the port", "still active")
    print_table("Calls", header, rows)
    print_table("Outcomes", ("all", *Outcome), [(outcomes.total(), *outcomes.values())])
    events = {key: totals[(key,)] for key in (*EVENTS, *MISHAPS)}
    print_table("Events", ("what", "times"), [*sorted(world.faults.items()), *events.items()])
    blocks, peak = zip(*samples, strict=True)
    tenths = [f"{tenth}0%" for tenth in range(1, 11)]
    print_table("Memory", ("at", *tenths), [("blocks", *blocks), ("peak MiB", *peak)])
    # The least of each half, since the exporters' queues fill while the collector is down.
    if min(blocks[5:]) > 1.05 * min(blocks[1:5]):
        wrong.append("memory grew")
    wrong += [f"no {key}, so the run shows too little" for key in EVENTS if not events[key]]
    return wrong + [key for key in MISHAPS if events[key]]


def main():
    parser = argparse.ArgumentParser(description="Soak every part while all around it fails.")
    parser.add_argument("--seconds", type=float, default=1800)
    parser.add_argument("--seed", type=int, default=0, help="for the faults")
    arguments = parser.parse_args()
    faulthandler.enable()
    faulthandler.dump_traceback_later(arguments.seconds + 180, exit=True)  # A deadlock fails too.
    logging.getLogger("opentelemetry").setLevel(logging.CRITICAL)
    ledger = Ledger()
    with World() as world, tempfile.TemporaryDirectory() as os.environ["TRIPWATCH_RUN_DIR"]:
        operations = Operations(port := free_port(), ledger)
        os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = world.collector.url
        os.environ["OTEL_METRIC_EXPORT_INTERVAL"] = "1000"
        setup_telemetry(
            "soak",
            prometheus_port=port,
            log_level="debug",
            span_processors=[ledger],
            metric_readers=[ledger.reader],
            log_processors=[ledger.on_record],
        )
        callers = Callers(world, RedisStore(world.redis.url, "soak"))
        ledger.count("made", "automatic")  # `Callers` made one, to find its breaker.
        samples = soak(world, callers, operations, ledger, arguments.seconds, arguments.seed)
        wrong = verdict(world, callers, operations, ledger, samples)
    print(f"\nFAILED: {'; '.join(wrong)}" if wrong else "\nEvery call was counted once.")
    return bool(wrong)


raise SystemExit(main())
