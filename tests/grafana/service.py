"""One instance of a service. It takes a step for each line it reads, and answers with a line.

Usage: service.py JOB INSTANCE [PROMETHEUS_PORT]. Only instance "a" has the odd circuits.
"""

import contextlib
import json
import sys
import time

from tripwatch import CircuitBreaker, NetFailures, RejectedError, fallback, setup_telemetry
from tripwatch.fallbacks import Default, Defer, SQLiteQueue
from tripwatch.testing import FakeClock

job, instance, *port = sys.argv[1:]
# Breakers share no clock, so that one's calls do not end another's wait.
clocks, breakers, trips, held = {}, {}, {}, []


def add(name, **options):
    clocks[name] = FakeClock()
    breakers[name] = CircuitBreaker(
        name, trip=NetFailures(8), open_for=10, probes=1, clock=clocks[name], **options
    )


def call(name, times, error=None, seconds=0.0):
    for _ in range(times):
        with contextlib.suppress(RejectedError):
            permit = breakers[name].admit()
            clocks[name].advance(seconds)
            permit.fail(error) if error else permit.succeed()


def trip(name, failures=8):
    before = time.time()
    call(name, failures, ConnectionRefusedError(), 0.02)
    trips.setdefault(name, []).append([before, time.time()])


def recover(name):
    clocks[name].advance(10)
    call(name, 1, seconds=0.02)


add("catalog")
add("payments")
# The instances share this file, so each reports all of the queue.
queue = SQLiteQueue("refunds.db", clock=(queue_clock := FakeClock()))
pay = fallback(Default("later"))(breakers["payments"](lambda: "paid"))
refund = fallback(Defer(queue, name="refund"))(breakers["payments"](lambda: "refunded"))


def warm_up():
    """The histogram's series begin with a call that rate() misses."""
    call("catalog", 1, seconds=0.02)
    call("payments", 1, TimeoutError(), 0.02)
    trip("payments", failures=7)
    pay()
    refund()


def work():
    call("catalog", 70, seconds=0.02)
    call("catalog", 27, seconds=0.2)
    call("catalog", 3, seconds=3)
    call("catalog", 2 if instance == "a" else 1, TimeoutError(), 0.02)
    held.extend(breakers["catalog"].admit() for _ in range(3))
    for _ in range(59):
        pay()
    for _ in range(9):
        refund()
    queue_clock.advance(45)
    if instance != "a":
        return
    for _ in range(2):
        trip("search")
        recover("search")
        clocks["search"].advance(100)
    recover("ramping")
    clocks["ramping"].advance(50)
    breakers["legacy"].force_open()
    call("legacy", 30)
    breakers["pinned"].force_closed()
    trip("trial")
    call("trial", 20)


if instance == "a":
    for name in ("search", "idle", "legacy", "pinned"):
        add(name)
    add("ramping", ramp_up=100)
    add("trial", shadow=True)
    trip("idle")
    clocks["idle"].advance(600)
    trip("ramping")

setup_telemetry(job, prometheus_port=int(port[0]) if port else None, log_level="error")
steps = {
    "start": lambda: None,
    "warm up": warm_up,
    "work": work,
    "recover": lambda: recover("payments"),
}
for line in sys.stdin:
    steps[line.strip()]()
    print(json.dumps(trips), flush=True)
