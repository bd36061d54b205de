"""What the mean hides: false trips, blocked workers, and how often the circuit probes."""

import heapq
import random

from benchmarks.protection.contenders import CONTENDERS, ours
from benchmarks.protection.engine import Simulation, decisions
from benchmarks.protection.scenarios import Spell, down, requests
from benchmarks.table import print_table
from tripwatch import State

RATES = (1, 20, 200, 2_000)


def _good_share_rejected(decided):
    good = rejected = 0
    for request, sent in decided:
        good += request.succeeds
        rejected += request.succeeds and not sent
    return rejected / good


def steady_errors(errors, rate, seed, seconds=3600):
    traffic = requests([Spell(seconds, errors)], rate, random.Random(seed))
    return _good_share_rejected(decisions(ours(), traffic, seed))


def connection_reset(rate, seed):
    """Every call in flight fails at once, in the middle of a healthy minute."""
    simulation = Simulation(ours(), seed)

    def decided():
        reset_at = 30.0
        for request in requests([Spell(60)], rate, random.Random(seed)):
            if reset_at is not None and request.at >= reset_at:
                simulation.run_until(reset_at)
                simulation.fail_all_under_way()
                reset_at = None
            yield request, simulation.attempt(request.at, request.takes, request.succeeds)

    return _good_share_rejected(decided())


def probing_rounds(rate, seed):
    changes = []
    traffic = requests([down(60)], rate, random.Random(seed))
    for _ in decisions(ours(on_state_change=changes.append), traffic, seed):
        pass
    return sum(change.new is State.HALF_OPEN for change in changes)


def blocked_share(contender, workers, hang=30.0, seconds=1800.0):
    """Of the time after the first rejection. Between calls, a worker does 50 ms of other work."""
    simulation = Simulation(contender)
    free_at = [index / 1000 for index in range(workers)]
    opened, hangs = None, []
    while (now := heapq.heappop(free_at)) < seconds:
        sent = simulation.attempt(now, hang, succeeds=False)
        if sent:
            hangs.append(now)
        elif opened is None:
            opened = now
        heapq.heappush(free_at, now + 0.05 + hang * sent)
    if opened is None:
        return "never opens"
    blocked = sum(max(0, min(at + hang, seconds) - max(at, opened)) for at in hangs)
    return f"{blocked / (workers * (seconds - opened)):.0%}"


def report(seed):
    print_table(
        "Good calls rejected (at 15% errors it must be under 0.1%), and probing (at most 60)",
        ("calls/s", "an hour at 15%", "an hour at 30%", "a minute with a reset", "rounds in 60 s"),
        [
            (
                rate,
                f"{steady_errors(0.15, rate, seed):.3%}",
                f"{steady_errors(0.30, rate, seed):.3%}",
                f"{connection_reset(rate, seed):.3%}",
                max(probing_rounds(rate, seed + each) for each in range(5)),
            )
            for rate in RATES
        ],
    )
    print_table(
        "Worker time blocked once open, when each call hangs for 30 s (must be under 40%)",
        ("workers", *CONTENDERS),
        [
            (workers, *(blocked_share(each, workers) for each in CONTENDERS.values()))
            for workers in (1, 8)
        ],
    )
