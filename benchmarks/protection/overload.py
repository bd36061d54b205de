"""Dependencies that can serve only part of the load, and refuse the rest."""

import heapq
import math
import random
from functools import partial
from statistics import fmean
from typing import NamedTuple

from benchmarks.protection.contenders import HYSTRIX, Throttling, classic, no_breaker, ours
from benchmarks.protection.scenarios import QUICKLY, around, arrivals, seeds_for
from benchmarks.protection.simulation import Simulation
from benchmarks.table import print_table


class TokenBucket:
    """A quota of a share of the load, of which up to a second's worth can be saved."""

    def __init__(self, rate, latency, share=1 / 3):
        self.refill, self.size = rate * share, max(2, rate * share)
        self.tokens, self.filled = self.size, 0.0

    def fill(self, now):
        self.tokens = min(self.size, self.tokens + (now - self.filled) * self.refill)
        self.filled = now

    def answer(self, now, takes, rng):
        self.fill(now)
        if self.tokens < 1:
            return QUICKLY, False
        self.tokens -= 1
        return takes, True


class FixedWindow:
    """A quota of a third of the load, which is renewed each second, or each 12 calls if later."""

    def __init__(self, rate, latency):
        self.length = max(1, 12 / rate)
        self.quota = round(rate * self.length / 3)
        self.window = self.used = 0

    def answer(self, now, takes, rng):
        if now // self.length != self.window:
            self.window, self.used = now // self.length, 0
        self.used += 1
        return (takes, True) if self.used <= self.quota else (QUICKLY, False)


class Workers:
    """Workers for a quarter of the load. A call that finds them all busy is refused."""

    def __init__(self, rate, latency):
        self.free_at = [0.0] * round(rate * latency / 4)

    def answer(self, now, takes, rng):
        if self.free_at[0] > now:
            return QUICKLY, False
        heapq.heapreplace(self.free_at, now + takes)
        return takes, True


class Shedding:
    """A capacity of a quarter of the load. Past it, calls time out at random."""

    def __init__(self, rate, latency):
        self.capacity, self.memory = rate / 4, max(1, 20 / rate)
        self.timeout = max(1.0, 3 * latency)
        self.load = self.last_call = 0.0

    def answer(self, now, takes, rng):
        self.load = self.load * math.exp((self.last_call - now) / self.memory) + 1 / self.memory
        self.last_call = now
        return (takes, True) if rng.random() * self.load < self.capacity else (self.timeout, False)


DEPENDENCIES = {
    "quota, token bucket": TokenBucket,
    "quota of a tenth": partial(TokenBucket, share=0.1),
    "quota, fixed window": FixedWindow,
    "capacity, refuses": Workers,
    "capacity, times out": Shedding,
}


class Result(NamedTuple):
    lost: float
    """The share of successes lost, against no breaker."""
    failed: float
    """Failed calls sent, against no breaker."""


def _length(rate, latency):
    return max(60, 600 / rate**0.4, 30 * latency)


def _play(contender, kind, rate, latency, seeds):
    successes = failures = 0
    for seed in seeds:
        rng, simulation = random.Random(seed), Simulation(contender, seed)
        dependency = kind(rate, latency)
        for at in arrivals(rate, 0.0, _length(rate, latency), random.Random(-seed - 1)):
            simulation.run_until(at)
            if (finish := simulation.admit()) is not None:
                simulation.send(finish, *dependency.answer(at, around(latency, rng), rng))
        simulation.finish_all()
        successes, failures = successes + simulation.successes, failures + simulation.failures
    return successes, failures


def measure(peers, first_seed, rates, latencies):
    """For each row, every contender's result, and tripwatch's trips a minute."""
    results, trips = {}, {}
    for name, kind in DEPENDENCIES.items():
        for rate in rates:
            for latency in latencies:
                # With under four workers, a call that is not sent mostly leaves one idle.
                if kind is Workers and rate * latency < 16:
                    continue
                changes, seeds = [], seeds_for(rate, first_seed, calls_a_second=20)
                contenders = {"tripwatch": ours(on_state_change=changes.append), **peers}
                served, refused = _play(no_breaker, kind, rate, latency, seeds)
                row = results[name, rate, latency] = {}
                for label, contender in contenders.items():
                    successes, failures = _play(contender, kind, rate, latency, seeds)
                    row[label] = Result(1 - successes / served, failures / refused)
                minutes = len(seeds) * _length(rate, latency) / 60
                trips[name, rate, latency] = sum(each.is_trip for each in changes) / minutes
    return results, trips


def report(seed, rates, latencies):
    peers = {"Hystrix": HYSTRIX, "5 in a row, 1 s": classic(5, 1), "throttling": Throttling}
    print_results(*measure(peers, seed, rates, latencies))


def print_results(results, trips):
    labels = list(next(iter(results.values())))
    print_table(
        "Overload: successes lost, and failed calls sent, against no breaker",
        ("dependency", "calls/s", "latency", *labels, "tripwatch's trips a minute"),
        [
            (
                name,
                f"{rate:g}",
                f"{latency:g} s",
                *(f"{each.lost:.1%}, {each.failed:.2f}" for each in row.values()),
                trips[name, rate, latency],
            )
            for (name, rate, latency), row in results.items()
        ],
    )
    columns = [[row[label] for row in results.values()] for label in labels]
    lost = [f"{max(each.lost for each in column):.1%}" for column in columns]
    failed = [fmean(each.failed for each in column) for column in columns]
    blank = [""] * (len(labels) - 1)
    print_table(
        f"Overload, over all {len(results)} rows",
        ("", *labels, "must reach", "goal"),
        [
            ("lost, worst row", *lost, "12%", "2%"),
            ("failed calls sent, mean", *failed, 0.7, 0.5),
            ("trips a minute, worst row", max(trips.values()), *blank, 6, 1),
        ],
    )
