"""Random calls to a dependency that goes through spells of health and sickness."""

from dataclasses import dataclass, replace
from typing import NamedTuple

QUICKLY = 0.002


@dataclass(frozen=True)
class Spell:
    seconds: float
    errors: float = 0.005
    sick: bool = False
    latency: float = 0.02
    fails_after: float | None = None
    """How long a failure takes. By default it takes as long as a success."""


class Request(NamedTuple):
    at: float
    takes: float
    succeeds: bool
    sick: bool


def down(seconds, **details):
    return replace(Spell(seconds, errors=1.0, sick=True), **details)


def around(median, rng):
    """A log-normal latency."""
    return median * rng.lognormvariate(0, 0.25)


def fate(spell, rng):
    """How long a call takes, and whether it succeeds."""
    succeeds, takes = rng.random() >= spell.errors, around(spell.latency, rng)
    return (takes if succeeds else spell.fails_after or takes), succeeds


def arrivals(rate, start, end, rng):
    while (start := start + rng.expovariate(rate)) < end:
        yield start


def requests(spells, rate, rng):
    """Random arrivals. Each call's fate is drawn here, so every breaker meets the same ones."""
    start = 0.0
    for spell in spells:
        for at in arrivals(rate, start, start := start + spell.seconds, rng):
            yield Request(at, *fate(spell, rng), spell.sick)


def seeds_for(rate, first, calls_a_second=400):
    """Thin traffic is noisy and cheap to simulate, so it gets more seeds."""
    return range(first, first + max(1, min(60, round(calls_a_second / rate**0.85))))
