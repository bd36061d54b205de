"""Callers that are easy to misjudge: long polls, bursts, cold batches and partial hangs."""

import heapq
import itertools
import math
import random
from functools import partial
from statistics import fmean

from benchmarks.protection.contenders import no_breaker, ours
from benchmarks.protection.half_working import batch, successes
from benchmarks.protection.overload import TokenBucket, Workers
from benchmarks.protection.scenarios import QUICKLY, Spell, around, requests
from benchmarks.protection.simulation import Simulation
from benchmarks.table import print_table

POLL = 20.0
BUSY_FOR, EMPTY_FOR = 900.0, 300.0
COLD_STARTS = 2_000


def long_polls(pollers, work, messages_a_second, seed):
    """For each of three times that a queue runs nearly empty, the seconds spent rejecting.

    A poller waits up to 20 s for a message, and works on it for up to `work` seconds. After a
    rejection it sleeps for about a second.
    """
    rng, changes = random.Random(seed), []
    simulation = Simulation(ours(on_state_change=lambda c: changes.append((clock.now, c))), seed)
    clock, period = simulation.clock, BUSY_FOR + EMPTY_FOR
    free_at = [rng.uniform(0, work) for _ in range(pollers)]
    heapq.heapify(free_at)
    while (now := heapq.heappop(free_at)) < 3 * period:
        takes = around(0.02, rng)
        if now % period >= BUSY_FOR:
            takes += min(POLL, rng.expovariate(messages_a_second / pollers))
        if simulation.attempt(now, takes, succeeds=True):
            heapq.heappush(free_at, now + takes + rng.uniform(0, work) * (takes < POLL))
        else:
            heapq.heappush(free_at, now + rng.uniform(0.5, 1.5))
    rejecting = [0.0] * 4
    for (at, change), (until, _) in itertools.pairwise(changes):
        rejecting[int(at // period)] += (until - at) * (change.new != "closed")
    return rejecting[:3]


def bursts(make_dependency, size, every, spread, latency, simulation, rng):
    """Each burst of `size` calls arrives within `spread` seconds."""
    dependency = make_dependency()
    for burst, index in itertools.product(range(60), range(size)):
        simulation.run_until(at := burst * every + spread * index / size)
        if (finish := simulation.admit()) is not None:
            simulation.send(finish, *dependency.answer(at, around(latency, rng), rng))


def _quota(size, every):
    """It serves a third of each burst."""
    bucket = TokenBucket(size / every, 0)
    bucket.tokens = bucket.size = size / 3
    return bucket


def burst_scenarios():
    # `Workers` serves a quarter of the load that it is told of, which makes three at a time.
    for every, spread in itertools.product((0.25, 1, 4, 30), (0.001, 0.04, 0.1)):
        play = partial(bursts, partial(Workers, rate=12, latency=1), 100, every, spread, 0.1)
        yield "a concurrency limit of 3", 100, every, spread, play
    for size, every, spread in itertools.product((60, 600), (2, 10, 60), (0.001, 0.04, 0.5)):
        play = partial(bursts, partial(_quota, size, every), size, every, spread, 0.1)
        yield "a quota of a third", size, every, spread, play


def lost(play, seed):
    return 1 - successes(ours(), play, seed) / successes(no_breaker, play, seed)


def cold_batches(errors, fails_after, workers, seed):
    """The share of batches that lose over a tenth of their successes, and the mean loss."""
    play = partial(batch, errors, fails_after, workers, 0.05, items=200)
    losses = [lost(play, seed + each) for each in range(COLD_STARTS)]
    return f"{fmean(loss > 0.1 for loss in losses):.2%}", f"{fmean(losses):.2%}"


def seconds_to_react(errors, fails_after, rate, seed):
    """From the start of a partial hang to the first rejection."""
    simulation = Simulation(ours(), seed)
    spells = [Spell(30), Spell(120, errors, fails_after=fails_after)]
    for request in requests(spells, rate, random.Random(seed)):
        if not simulation.attempt(request.at, request.takes, request.succeeds):
            return f"{request.at - 30:.0f}"
    return "never"


def report_long_polls(seed):
    print_table(
        "Long polls of 20 s: seconds spent rejecting, each time that a busy queue runs empty",
        ("pollers", "work, s", "messages/s", "first time", "second", "third"),
        [
            (*map("{:g}".format, case), *(f"{seconds:.0f}" for seconds in long_polls(*case, seed)))
            for case in itertools.product((15, 50, 200), (3, 10), (0.001, 0.1, 0.5))
        ],
    )


def report_bursts(seed):
    print_table(
        "Bursts: successes lost, against no breaker",
        ("dependency", "calls", "every, s", "within, s", "lost"),
        [
            (name, size, f"{every:g}", f"{spread:g}", f"{lost(play, seed):.1%}")
            for name, size, every, spread, play in burst_scenarios()
        ],
    )


def report_cold_batches(seed):
    print_table(
        f"{COLD_STARTS:,} cold batches of 200 items, with no retries",
        ("errors", "fail after, s", "at a time", "batches that lose over 10%", "successes lost"),
        [
            (f"{errors:.0%}", f"{after:g}", workers, *cold_batches(errors, after, workers, seed))
            for errors, after, workers in itertools.product((0.3, 0.4), (QUICKLY, 1), (1, 8, 50))
        ],
    )


def report_partial_hangs(seed):
    print_table(
        "Partial hangs: seconds until the first rejection",
        ("calls that hang", "for, s", "1.5 calls/s", "15", "150"),
        [
            (
                f"{errors:.0%}",
                f"{after:g}",
                *(seconds_to_react(errors, after, rate, seed) for rate in (1.5, 15, 150)),
            )
            for errors, after in itertools.product((0.9, 0.95), (30, math.inf))
        ],
    )


def report(seed):
    report_long_polls(seed)
    report_bursts(seed)
    report_cold_batches(seed)
    report_partial_hangs(seed)
