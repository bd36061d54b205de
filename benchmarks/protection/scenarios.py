"""What the dependency goes through, and the calls that meet it."""

import random
from bisect import bisect
from dataclasses import dataclass, replace
from typing import NamedTuple


@dataclass(frozen=True)
class Spell:
    seconds: float
    errors: float = 0.005
    sick: bool = False
    fails_after: float | None = None


class Request(NamedTuple):
    at: float
    takes: float
    succeeds: bool
    sick: bool


def down(seconds, **details):
    return replace(Spell(seconds, errors=1.0, sick=True), **details)


def _flapping(rng):
    periods = [rng.uniform(20, 40) for _ in range(4)]
    return [spell for each in periods for spell in (down(each / 3), Spell(each * 2 / 3))]


SCENARIOS = {
    "blip": lambda rng: [down(rng.uniform(2, 5))],
    "outage": lambda rng: [down(rng.uniform(20, 90))],
    "long outage": lambda rng: [down(rng.uniform(200, 400))],
    "black hole": lambda rng: [down(rng.uniform(20, 90), fails_after=2.0)],
    "brown-out": lambda rng: [down(rng.uniform(20, 90), errors=0.8)],
    # Most calls succeed, so the dependency counts as well and rejecting them is the harm.
    "steady 15%": lambda rng: [Spell(rng.uniform(90, 150), errors=0.15)],
    "flapping": _flapping,
    "glitches": lambda rng: [down(0.1), Spell(19.9)] * rng.randint(4, 8),
}


def cases_at(rates):
    pairs = ((name, rate) for name in SCENARIOS for rate in rates)
    return [(name, rate) for name, rate in pairs if name != "long outage" or rate < 200]


def requests(spells, rate, rng):
    """Random arrivals. Each call's fate is drawn here, so every breaker meets the same ones."""
    ends, now = [], 0.0
    for spell in spells:
        ends.append(spell.seconds + (ends[-1] if ends else 0))
    while (now := now + rng.expovariate(rate)) < ends[-1]:
        spell = spells[bisect(ends, now)]
        succeeds = rng.random() >= spell.errors
        takes = 0.02 * rng.lognormvariate(0, 0.25)
        yield Request(now, takes if succeeds else spell.fails_after or takes, succeeds, spell.sick)


def traffic(name, rate, seed):
    rng = random.Random(f"{name} {rate} {seed}")
    spells = [Spell(rng.uniform(20, 30)), *SCENARIOS[name](rng), Spell(60)]
    return list(requests(spells, rate, rng))
