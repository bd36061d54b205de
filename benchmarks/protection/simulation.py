"""Driving a breaker through overlapping calls in virtual time."""

import heapq
import itertools

from benchmarks.protection.contenders import Clock
from tripwatch.core.backoff import jitter_source


class Simulation:
    def __init__(self, contender, seed=0):
        jitter_source.seed(seed)
        self.clock = Clock()
        self.admit = contender(self.clock)
        self.successes = self.failures = 0
        self._under_way = []
        self._order = itertools.count()

    def send(self, finish, takes, succeeds):
        """Start a call that was admitted."""
        call = (self.clock.now + takes, next(self._order), finish, succeeds)
        heapq.heappush(self._under_way, call)

    def attempt(self, at, takes, succeeds):
        """Whether the breaker let the call through."""
        self.run_until(at)
        if (finish := self.admit()) is not None:
            self.send(finish, takes, succeeds)
        return finish is not None

    def run_until(self, now):
        while self._under_way and self._under_way[0][0] <= now:
            self.finish_next()
        self.clock.now = now

    def finish_next(self):
        self.clock.now, _, finish, succeeds = heapq.heappop(self._under_way)
        self.successes += succeeds
        self.failures += not succeeds
        finish(succeeds)

    def finish_all(self):
        while self._under_way:
            self.finish_next()

    @property
    def in_flight(self):
        return len(self._under_way)

    def reset(self, one_in=1):
        """Fail the calls in flight now: all of them, or those on one of several backends."""
        now = self.clock.now
        self._under_way = sorted(
            (ends, order, finish, succeeds) if order % one_in else (now, order, finish, False)
            for ends, order, finish, succeeds in self._under_way
        )
