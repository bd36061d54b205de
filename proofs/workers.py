"""Kills and replaces workers under load, and checks a real Prometheus against the calls made.

python -m proofs.workers [--kills 10] [SERVER ...]
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from tests.control.program import Scrape
from tests.control.servers import SERVERS, Server
from tests.grafana.live import prometheus
from tests.support import eventually

CALLS = "circuit_breaker_calls_total"
COUNTERS = CALLS, "circuit_breaker_call_duration_seconds_bucket", "process_cpu_seconds_total"


@contextmanager
def load(server):
    is_over = threading.Event()

    def call():
        while not is_over.wait(0.01):
            with suppress(httpx.TransportError):
                server.request()

    thread = threading.Thread(target=call)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def kill_one(server, chance):
    """Returns the number of calls that the worker may not have reported."""
    victim = chance.choice(server.wait_for_workers())

    def made():
        return sum(int(pid) == victim for pid, _ in server.calls())

    reported = made()
    Scrape(server.port)
    time.sleep(chance.uniform(0, 0.3))
    os.kill(victim, signal.SIGKILL)
    server.wait_for_workers(without=victim)
    return made() - reported


def kill_and_replace(server, folder, kills):
    """Returns what was measured, or fails an assertion."""
    chance, target = random.Random(0), {"targets": [f"127.0.0.1:{server.port}"]}
    with prometheus(folder, "shop", [target]) as monitor:

        def value(expression):
            return sum(float(each["value"][1]) for each in monitor.query(expression))

        eventually(lambda: value("up"))
        with load(server):
            unreported = sum(kill_one(server, chance) for _ in range(kills))
        # Celery may still have tasks in its queue, so the total is read until it rests.
        eventually(lambda: value(CALLS) == Scrape(server.port).total("calls_total"), within=60)
        found = {
            "made": len(server.calls()),
            "counted": Scrape(server.port).total("calls_total"),
            # A series that begins again, or that takes over another's total, would inflate this.
            "added up": value(f"max_over_time({CALLS}[1h])"),
            "may be unreported": unreported,
            "resets": sum(value(f"resets({name}[1h])") for name in COUNTERS),
            "slots": value(f"count(count by (worker_slot) (last_over_time({CALLS}[1h])))"),
        }
    # A worker can be killed between counting a call and noting it in the file.
    for total in found["counted"], found["added up"]:
        assert found["made"] - unreported <= total <= found["made"] + kills, found
    assert found["resets"] == 0, found
    assert found["slots"] <= 5, found  # A master shows its zeros until its first worker starts.
    return found


def recycle(server):
    """Workers that the server itself retires lose no call, and no counter goes backwards."""
    last = Scrape(server.port)
    with load(server):
        while len({pid for pid, _ in server.calls()}) < 16:
            # The port is closed while all the workers are being replaced at once.
            with suppress(httpx.TransportError):
                scrape = Scrape(server.port)
                assert not scrape.went_backwards_from(last)
                last = scrape
    eventually(lambda: total_if_up(server) == len(server.calls()), within=60)
    return {"exact with recycling": len(server.calls())}


def total_if_up(server):
    with suppress(httpx.TransportError):
        return Scrape(server.port).total("calls_total")


def time_with_a_stopped_worker(server, folder):
    """The seconds that a scrape and a whole command take."""
    stopped = server.wait_for_workers()[0]
    os.kill(stopped, signal.SIGSTOP)
    # Until the signal takes effect, the worker could still accept the scrape.
    threads = Path(f"/proc/{stopped}/task")
    eventually(lambda: all("(stopped)" in each.read_text() for each in threads.glob("*/status")))
    began = time.monotonic()
    scrape = Scrape(server.port)
    scraped = time.monotonic()
    said = subprocess.run(
        [sys.executable, "-m", "tripwatch", "open", "prices"],
        env=os.environ | {"TRIPWATCH_RUN_DIR": str(folder / "run"), "TRIPWATCH_REDIS_URL": ""},
        capture_output=True,
        text=True,
    )
    ended = time.monotonic()
    assert scrape.by("pid", "tripwatch_worker_up")[str(stopped)] == 0
    assert f"process {stopped}" in said.stderr, said
    return {"scrape s": round(scraped - began, 2), "command s": round(ended - scraped, 2)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("servers", nargs="*", metavar="SERVER", help=" | ".join(SERVERS))
    arguments = parser.parse_args()
    for kind in arguments.servers or SERVERS:
        with tempfile.TemporaryDirectory() as name, Server(kind, Path(name)) as server:
            found = kill_and_replace(server, Path(name), arguments.kills)
            found |= time_with_a_stopped_worker(server, Path(name))
        with tempfile.TemporaryDirectory() as name, Server(kind, Path(name), 20) as server:
            found |= recycle(server)
        print(f"{kind}:", ", ".join(f"{key} {number:g}" for key, number in found.items()))


if __name__ == "__main__":
    main()
