"""Harm in each kind of outage, and its mean as a ratio to the peers'."""

import random
from dataclasses import replace
from statistics import fmean, geometric_mean
from typing import NamedTuple

from benchmarks.protection.contenders import CLASSICS, DEFAULTS, PEERS, ours
from benchmarks.protection.scenarios import QUICKLY, Spell, down, requests, seeds_for
from benchmarks.protection.simulation import Simulation
from benchmarks.table import print_table


def _flapping(rng):
    periods = [rng.uniform(20, 40) for _ in range(4)]
    return [spell for each in periods for spell in (down(each / 3), Spell(each * 2 / 3))]


SCENARIOS = {
    "blip": lambda rng: [down(rng.uniform(2, 5))],
    "outage": lambda rng: [down(rng.uniform(20, 90))],
    "long outage": lambda rng: [down(rng.uniform(200, 400))],
    "black hole": lambda rng: [down(rng.uniform(20, 90), fails_after=2.0)],
    "30 s hang": lambda rng: [down(rng.uniform(20, 90), fails_after=30.0)],
    "slow dependency": lambda rng: [down(rng.uniform(20, 90), fails_after=QUICKLY)],
    "brown-out": lambda rng: [down(rng.uniform(20, 90), errors=0.8)],
    # Most calls succeed, so the dependency counts as well and rejecting them is the harm.
    "steady 15%": lambda rng: [Spell(rng.uniform(90, 150), errors=0.15)],
    "flapping": _flapping,
    "glitches": lambda rng: [down(0.1), Spell(19.9)] * rng.randint(4, 8),
}


class Harm(NamedTuple):
    failed: float
    """Failed calls sent while the dependency was sick."""
    rejected: float
    """Good calls rejected while it was well."""


def cases_at(rates):
    pairs = ((name, rate) for name in SCENARIOS for rate in rates)
    return [(name, rate) for name, rate in pairs if name != "long outage" or rate < 200]


def traffic(name, rate, seed, latency):
    rng = random.Random(f"{name} {rate} {seed}")
    spells = [Spell(rng.uniform(20, 30)), *SCENARIOS[name](rng), Spell(60)]
    latency = 10.0 if name == "slow dependency" else latency
    spells = [replace(spell, latency=latency) for spell in spells]
    return list(requests(spells, rate, rng))


def decisions(contender, calls, seed=0):
    simulation = Simulation(contender, seed)
    for request in calls:
        yield request, simulation.attempt(request.at, request.takes, request.succeeds)
    simulation.finish_all()


def harm_of(decided):
    failed = rejected = 0
    for request, sent in decided:
        failed += sent and request.sick and not request.succeeds
        rejected += not sent and not request.sick and request.succeeds
    return Harm(failed, rejected)


def measure(contenders, first_seed, cases, latency):
    """For each contender and case, the harm averaged over the seeds."""
    results = {label: {} for label in contenders}
    for case in cases:
        runs = {seed: traffic(*case, seed, latency) for seed in seeds_for(case[1], first_seed)}
        for label, contender in contenders.items():
            harms = [harm_of(decisions(contender, run, seed)) for seed, run in runs.items()]
            results[label][case] = Harm(*map(fmean, zip(*harms, strict=True)))
    return results


def mean_harm(by_case):
    return geometric_mean(sum(harm) + 10 for harm in by_case.values()) - 10


def report(seed, rates, latency):
    contenders = {"tripwatch": ours(), **PEERS, **CLASSICS}
    print_results(measure(contenders, seed, cases_at(rates), latency))


def print_results(results):
    means = {label: mean_harm(by_case) for label, by_case in results.items()}
    best_default, best_classic = min(DEFAULTS, key=means.get), min(CLASSICS, key=means.get)
    shown = ["tripwatch", *PEERS, best_classic]
    rows = []
    for case in results["tripwatch"]:
        totals = {label: sum(results[label][case]) for label in shown}
        cells = ["{:.0f} + {:.0f}".format(*results[label][case]) for label in shown]
        least = min(totals, key=totals.get)
        loses_to = least if totals["tripwatch"] - totals[least] >= 1 else ""
        is_near = totals["tripwatch"] <= 2 * min(totals[label] for label in DEFAULTS) + 50
        rows.append((case[0], f"{case[1]:g}", *cells, loses_to, "yes" if is_near else "NO"))
    print_table(
        "Harm: failed calls sent while sick + good calls rejected while well",
        ("scenario", "calls/s", *shown, "loses to", "within 2x + 50"),
        rows,
    )
    print_table("Mean harm", shown, [[means[label] for label in shown]])
    print_table(
        "Ratios",
        ("against", "ratio", "must reach", "goal"),
        [
            (label, f"{means['tripwatch'] / means[peer]:.3f}", must, goal)
            for label, peer, must, goal in (
                (f"the best defaults ({best_default})", best_default, 0.3, 0.15),
                ("Hystrix's defaults", "Hystrix", 0.5, 0.33),
                (f"the best classic ({best_classic})", best_classic, 0.75, 0.5),
                ("throttling", "throttling", 0.33, 0.2),
            )
        ],
    )
