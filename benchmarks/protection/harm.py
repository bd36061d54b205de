"""Harm in each scenario, and its mean as a ratio to the peers'."""

from statistics import fmean, geometric_mean

from benchmarks.protection.contenders import CONTENDERS, DEFAULTS
from benchmarks.protection.engine import Harm, decisions, harm_of
from benchmarks.protection.scenarios import traffic
from benchmarks.table import print_table


def seeds_for(rate, first):
    """Thin traffic is noisy and cheap to simulate, so it gets more seeds."""
    return range(first, first + (100 if rate < 10 else 30 if rate < 100 else 10))


def measure(contenders, first_seed, cases):
    """For each contender and case, the harm averaged over the seeds."""
    results = {label: {} for label in contenders}
    for case in cases:
        runs = {seed: traffic(*case, seed) for seed in seeds_for(case[1], first_seed)}
        for label, contender in contenders.items():
            harms = [harm_of(decisions(contender, run, seed)) for seed, run in runs.items()]
            results[label][case] = Harm(*map(fmean, zip(*harms, strict=True)))
    return results


def mean_harm(by_case):
    return geometric_mean(sum(harm) + 10 for harm in by_case.values()) - 10


def report(first_seed, cases):
    results = measure(CONTENDERS, first_seed, cases)
    rows = []
    for case in cases:
        totals = {label: sum(results[label][case]) for label in CONTENDERS}
        cells = [
            f"{results[label][case][0]:.0f} + {results[label][case][1]:.0f}" for label in totals
        ]
        allowed = 2 * min(totals[label] for label in DEFAULTS) + 50
        first, second = sorted(totals, key=totals.get)[:2]
        least = "tie" if max(totals[second], totals["tripwatch"]) - totals[first] < 1 else first
        rows.append(
            (
                case[0],
                f"{case[1]:g}",
                *cells,
                least,
                "yes" if totals["tripwatch"] <= allowed else "NO",
            )
        )
    print_table(
        "Harm: failed calls sent while sick + good calls rejected while well",
        ("scenario", "calls/s", *CONTENDERS, "least harm", "within 2x + 50"),
        rows,
    )
    means = {label: mean_harm(by_case) for label, by_case in results.items()}
    print_table("Mean harm", list(means), [means.values()])
    best = min(DEFAULTS, key=means.get)
    print_table(
        "Ratios",
        ("against", "ratio", "must reach", "goal"),
        [
            (label, f"{means['tripwatch'] / means[peer]:.3f}", must, goal)
            for label, peer, must, goal in (
                (f"the best defaults ({best})", best, 0.3, 0.15),
                ("Hystrix's defaults", "Hystrix", 0.6, 0.33),
                ("a hand-tuned classic", "tuned classic", 0.72, 0.5),
            )
        ],
    )
