"""Driving a real breaker through overlapping calls in virtual time."""

import heapq
import itertools
import types
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import NamedTuple

from benchmarks.protection.contenders import REJECTIONS, Clock
from tripwatch.core.backoff import jitter_source


@types.coroutine
def _answer():
    return (yield)


async def _dependency():
    if not await _answer():
        raise ConnectionError


class Simulation:
    """Each call is a guarded coroutine, started and finished by hand."""

    def __init__(self, contender, seed=0):
        jitter_source.seed(seed)
        self.clock = Clock()
        self._guarded = contender(self.clock)(_dependency)
        self._under_way = []
        self._order = itertools.count()

    def run_until(self, now):
        while self._under_way and self._under_way[0][0] <= now:
            self.clock.now, _, resume, succeeds = heapq.heappop(self._under_way)
            with suppress(StopIteration, ConnectionError):
                resume(succeeds)
        self.clock.now = now

    def attempt(self, at, takes, succeeds):
        """Whether the breaker let the call through. `succeeds` may be a function to ask then."""
        self.run_until(at)
        resume = partial(Context().run, self._guarded().send)  # Its own context, as a task has.
        try:
            resume(None)
        except REJECTIONS:
            return False
        succeeds = succeeds() if callable(succeeds) else succeeds
        heapq.heappush(self._under_way, (at + takes, next(self._order), resume, succeeds))
        return True

    def fail_all_under_way(self):
        now = self.clock.now
        self._under_way = sorted((now, order, call, False) for _, order, call, _ in self._under_way)


class Harm(NamedTuple):
    failed: float
    """Failed calls sent while the dependency was sick."""
    rejected: float
    """Good calls rejected while it was well."""


def decisions(contender, requests, seed=0):
    simulation = Simulation(contender, seed)
    for request in requests:
        yield request, simulation.attempt(request.at, request.takes, request.succeeds)
    simulation.run_until(simulation.clock.now + 3600)


def harm_of(decided):
    failed = rejected = 0
    for request, sent in decided:
        failed += sent and request.sick and not request.succeeds
        rejected += not sent and not request.sick and request.succeeds
    return Harm(failed, rejected)
