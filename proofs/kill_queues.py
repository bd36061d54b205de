"""Kills producers and replayers at random, then checks what ran.

    python -m proofs.kill_queues [KILLS]

No call that got a receipt may be lost. A call may succeed twice only if it was the last one that
a killed replayer had started.
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from benchmarks.table import print_table
from tests.rabbitmq import RabbitMQ
from tripwatch import CircuitBreaker, fallback
from tripwatch.fallbacks import Defer, RabbitMQQueue, SQLiteQueue, deferred_id


def open_queue(address):
    kind = RabbitMQQueue if address.startswith("amqp:") else SQLiteQueue
    return kind(address, name="killed", retry_wait=0.01, max_failures=1000)


def say(*words):
    os.write(1, f"{' '.join(words)}\n".encode())


def play(role, address):
    queue, breaker = open_queue(address), CircuitBreaker("killed", telemetry=None)

    @fallback(Defer(queue, name="work"))
    @breaker
    def work():
        say("started", deferred_id())
        if random.random() < 0.1:  # So that some kills fall in the middle of a move.
            raise ConnectionError
        say("succeeded", deferred_id())

    say("ready", "-")
    if role == "produce":
        breaker.force_open()
        while True:
            say("receipt", work().id)
    with queue.worker(rate=None, interval=0.01):
        while role == "replay" or queue.depth().waiting:
            time.sleep(0.1)


def run(role, address, log):
    with log.open("wb") as output:
        command = [sys.executable, "-m", "proofs.kill_queues", role, address]
        return subprocess.Popen(command, stdout=output)


def prove(kind, address, folder, kills):
    seen, at_kill = Counter(), Counter()

    def read(log):
        lines = [tuple(line.split()) for line in log.read_text().splitlines()]
        seen.update(lines)
        return [call for event, call in lines if event == "started"]

    for _ in range(kills // 3):
        logs = [Path(folder, f"{n}.log") for n in range(3)]
        processes = list(map(run, ("produce", "replay", "replay"), [address] * 3, logs))
        try:
            while not all(log.stat().st_size for log in logs):
                assert all(process.poll() is None for process in processes)
                time.sleep(0.01)
            for process in random.sample(processes, 3):
                time.sleep(random.uniform(0.02, 0.2))
                process.kill()
        finally:
            for process in processes:
                process.kill(), process.wait()
        for log in logs:
            at_kill.update(read(log)[-1:])
    log = Path(folder, "drain.log")
    assert run("drain", address, log).wait() == 0
    read(log)
    receipts = [call for event, call in seen if event == "receipt"]
    lost = sum(not seen["succeeded", call] for call in receipts)
    repeats = Counter({call: n - 1 for (event, call), n in seen.items() if event == "succeeded"})
    return [kind, kills // 3 * 3, len(receipts), lost, repeats.total(), (repeats - at_kill).total()]


def main(kills=90):
    with tempfile.TemporaryDirectory() as folder:
        rows = [prove("SQLite", f"{folder}/killed.db", folder, kills)]
        for version in (3, 4):
            with RabbitMQ(f"{folder}/{version}", version) as broker:
                rows.append(prove(f"RabbitMQ {version}", broker.url, folder, kills))
    header = ["queue", "kills", "receipts", "lost", "repeats", "repeats with no kill"]
    print_table("Queues under kill -9", header, rows)
    return any(row[3] or row[5] for row in rows)


if __name__ == "__main__":
    arguments = sys.argv[1:]
    sys.exit(play(*arguments) if len(arguments) == 2 else main(*map(int, arguments)))
