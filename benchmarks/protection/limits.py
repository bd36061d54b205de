"""What the means hide: blocked workers, and how often the circuit probes."""

import heapq
import random

from benchmarks.protection.contenders import PEERS, ours
from benchmarks.protection.outages import decisions
from benchmarks.protection.scenarios import Spell, down, requests
from benchmarks.protection.simulation import Simulation
from benchmarks.table import print_table
from tripwatch import State

RATES = (1, 20, 200, 2_000)


def good_share_rejected(errors, rate, seed):
    calls = requests([Spell(min(3600, 500_000 / rate), errors)], rate, random.Random(seed))
    good = rejected = 0
    for request, sent in decisions(ours(), calls, seed):
        good += request.succeeds
        rejected += request.succeeds and not sent
    return rejected / good


def probing_rounds(rate, seed):
    changes = []
    calls = requests([down(60)], rate, random.Random(seed))
    for _ in decisions(ours(on_state_change=changes.append), calls, seed):
        pass
    return sum(change.new is State.HALF_OPEN for change in changes)


def blocked_share(contender, workers, hang=30.0, healthy_for=10.0, seconds=1800.0):
    """Of the time after the first rejection. Between calls, a worker does 50 ms of other work."""
    simulation = Simulation(contender)
    free_at = [index / 1000 for index in range(workers)]
    opened, hangs = None, []
    while (now := heapq.heappop(free_at)) < seconds:
        is_well = now < healthy_for
        takes = 0.02 if is_well else hang
        sent = simulation.attempt(now, takes, succeeds=is_well)
        if sent and not is_well:
            hangs.append(now)
        elif not sent and opened is None:
            opened = now
        heapq.heappush(free_at, now + 0.05 + takes * sent)
    if opened is None:
        return "never opens"
    blocked = sum(max(0, min(at + hang, seconds) - max(at, opened)) for at in hangs)
    return f"{blocked / (workers * (seconds - opened)):.0%}"


def report(seed):
    print_table(
        "Good calls rejected in an hour or 500,000 calls (at 15% errors it must be under 0.1%), "
        "and rounds of probing in a minute's outage (at most 120)",
        ("calls/s", "15% errors", "30% errors", "40% errors", "rounds"),
        [
            (
                rate,
                *(f"{good_share_rejected(errors, rate, seed):.3%}" for errors in (0.15, 0.3, 0.4)),
                max(probing_rounds(rate, seed + each) for each in range(3)),
            )
            for rate in RATES
        ],
    )
    contenders = {"tripwatch": ours(), **PEERS}
    print_table(
        "Worker time blocked once open, when each call hangs for 30 s (must be under 40%)",
        ("workers", *contenders),
        [
            (workers, *(blocked_share(each, workers) for each in contenders.values()))
            for workers in (1, 2, 4, 8, 32)
        ],
    )
