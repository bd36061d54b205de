"""A dependency that restarts cold, and is knocked over again by more load than it can take."""

import math
import random
from statistics import fmean

from benchmarks.protection.contenders import classic, ours
from benchmarks.protection.scenarios import arrivals
from benchmarks.protection.simulation import Simulation
from benchmarks.table import print_table

SECONDS = 180


class ColdDependency:
    """Cold, it serves a tenth of the demand; warm, one and a half times the demand.

    It warms over `warm_up` seconds within its capacity, and cools in 2 s above it, where the
    share of calls that succeed is the square of capacity over load.
    """

    def __init__(self, demand, warm_up):
        self.demand, self.warm_up = demand, warm_up
        self.warmth = self.load = self.last_call = 0.0

    def chance_of_success(self, now):
        gap, self.last_call = now - self.last_call, now
        self.load = self.load * math.exp(-gap / 0.25) + 1 / 0.25
        capacity = self.demand * (0.1 + 1.4 * self.warmth)
        if self.load > capacity:
            self.warmth = max(0.0, self.warmth - min(gap, 0.1) / 2)
            return (capacity / self.load) ** 2
        # Only calls warm it, so time behind an open circuit does not count.
        self.warmth = min(1.0, self.warmth + min(gap, 0.1) / self.warm_up)
        return 0.995


def successes(contender, demand, warm_up, seed):
    rng, simulation = random.Random(seed), Simulation(contender, seed)
    dependency = ColdDependency(demand, warm_up)
    for now in arrivals(demand, 0.0, SECONDS, rng):
        simulation.run_until(now)
        if (finish := simulation.admit()) is not None:
            simulation.send(finish, 0.02, rng.random() < dependency.chance_of_success(now))
    return simulation.successes


def report(seed):
    contenders = {
        "plain": ours(),
        "ramp_up=30": ours(ramp_up=30),
        "ramp_up=60": ours(ramp_up=60),
        "5 in a row, 2 s": classic(5, 2),
    }
    rows = []
    for demand, warm_up in ((100, 10), (100, 30), (400, 10), (400, 30)):
        served = {
            label: fmean(successes(each, demand, warm_up, seed + run) for run in range(3))
            for label, each in contenders.items()
        }
        rows.append((demand, warm_up, *served.values(), served["ramp_up=30"] / served["plain"]))
    print_table(
        f"Cold restart: successful calls in {SECONDS} s (ramp_up must give twice the plain figure)",
        ("calls/s", "warms in, s", *contenders, "ramp_up=30 / plain"),
        rows,
    )
