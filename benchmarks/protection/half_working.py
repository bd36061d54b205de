"""Dependencies that serve most calls. The measure is successes lost, against no breaker."""

import random
from functools import partial
from statistics import fmean

from benchmarks.protection.contenders import HYSTRIX, Throttling, classic, no_breaker, ours
from benchmarks.protection.scenarios import QUICKLY, Spell, fate, requests, seeds_for
from benchmarks.protection.simulation import Simulation
from benchmarks.table import print_table

# A mistaken trip loses the rest of a batch, so many short batches say more than a few long ones.
ITEMS_IN_ALL_BATCHES = 40_000


def _drive(simulation, calls, resets=(), one_in=1):
    resets = list(resets)
    for request in calls:
        if resets and request.at >= resets[0]:
            simulation.run_until(resets.pop(0))
            simulation.reset(one_in)
        simulation.attempt(request.at, request.takes, request.succeeds)


def steady(errors, fails_after, rate, latency, simulation, rng):
    spell = Spell(_length(rate, latency), errors, latency=latency, fails_after=fails_after)
    _drive(simulation, requests([spell], rate, rng))


def resets(errors, rate, latency, simulation, rng):
    """Twice, every call in flight fails at once."""
    seconds = _length(rate, latency)
    calls = requests([Spell(seconds, errors, latency=latency, fails_after=QUICKLY)], rate, rng)
    _drive(simulation, calls, [seconds * rng.uniform(0.2, 0.4), seconds * rng.uniform(0.6, 0.8)])


def rolling_restart(rate, latency, simulation, rng):
    """Each of three backends in turn drops its calls, and then refuses new ones for a while."""
    step = _length(rate, latency) / 7
    well = Spell(step, latency=latency)
    restarting = Spell(step, 1 / 3, latency=latency, fails_after=QUICKLY)
    calls = requests([well, restarting] * 3 + [well], rate, rng)
    _drive(simulation, calls, [step, 3 * step, 5 * step], one_in=3)


def slows_down(rate, latency, simulation, rng):
    spells = [Spell(30, latency=latency), Spell(60, latency=3.0), Spell(30, latency=latency)]
    _drive(simulation, requests(spells, rate, rng))


def batch(errors, fails_after, workers, latency, simulation, rng, items=None):
    """Items behind a semaphore, from a cold start. A rejection frees its worker at once."""
    spell = Spell(0, errors, latency=latency, fails_after=fails_after)
    for _ in range(items or _batch_size(workers)):
        if simulation.in_flight >= workers:
            simulation.finish_next()
        simulation.attempt(simulation.clock.now + 2e-5, *fate(spell, rng))


def _batch_size(workers):
    return max(500, 10 * workers)


def _length(rate, latency):
    return max(30 if rate > 1000 else 120, 10 * latency)


def scenarios(rates, latencies):
    """Each row's label, how many runs it takes, and the function that plays it."""
    for latency in latencies:
        timeout = max(1.0, 3 * latency)
        errors = {
            f"{share:.0%} {how}": (share, fails_after)
            for share in (0.01, 0.15, 0.4)
            for how, fails_after in (("fail at once", QUICKLY), ("time out", timeout))
        }
        for rate in rates:
            if rate * _length(rate, latency) > 100_000:
                continue
            plays = {label: partial(steady, *each) for label, each in errors.items()}
            plays["resets"] = partial(resets, 0.0)
            plays["resets, 10% errors"] = partial(resets, 0.1)
            plays["rolling restart"] = rolling_restart
            if latency < 0.2:
                plays["slows to 3 s"] = slows_down
            for label, play in plays.items():
                runs = len(seeds_for(rate, 0, calls_a_second=60))
                yield (label, f"{rate:g}/s", latency), runs, partial(play, rate, latency)
        for workers in (1, 8, 50, 1000) if latency in (latencies[0], latencies[-1]) else ():
            for label, each in errors.items():
                row = f"batch, {label}", f"{workers} at a time", latency
                runs = ITEMS_IN_ALL_BATCHES // _batch_size(workers)
                yield row, runs, partial(batch, *each, workers, latency)


def successes(contender, play, seed):
    simulation = Simulation(contender, seed)
    play(simulation, random.Random(seed))
    simulation.finish_all()
    return simulation.successes


def measure(contenders, first_seed, rates, latencies):
    """For each row and contender, the share of successes lost."""
    results = {}
    for index, (row, runs, play) in enumerate(scenarios(rates, latencies)):
        seeds = range(first_seed + 100 * index, first_seed + 100 * index + runs)
        best = sum(successes(no_breaker, play, seed) for seed in seeds)
        results[row] = {
            label: 1 - sum(successes(contender, play, seed) for seed in seeds) / best
            for label, contender in contenders.items()
        }
    return results


def report(seed, rates, latencies):
    contenders = {
        "tripwatch": ours(),
        "Hystrix": HYSTRIX,
        "5 in a row, 1 s": classic(5, 1),
        "throttling": Throttling,
    }
    print_results(measure(contenders, seed, rates, latencies))


def print_results(results):
    labels = list(next(iter(results.values())))

    def cells(rows, summary):
        return [f"{summary(results[row][label] for row in rows):.2%}" for label in labels]

    kinds = {row[0]: [each for each in results if each[0] == row[0]] for row in results}
    worst = {
        kind: max(rows, key=lambda row: results[row]["tripwatch"]) for kind, rows in kinds.items()
    }
    print_table(
        "Half working: successes lost, in the worst row of each kind",
        ("scenario", *labels, "tripwatch's worst row"),
        [
            (kind, *cells(rows, max), "{1}, {2:g} s".format(*worst[kind]))
            for kind, rows in kinds.items()
        ],
    )
    print_table(
        f"Half working: successes lost, over all {len(results)} rows",
        ("", *labels, "must reach", "goal"),
        [
            ("mean", *cells(results, fmean), "1%", "0.1%"),
            ("worst row", *cells(results, max), "5%", "1%"),
        ],
    )
