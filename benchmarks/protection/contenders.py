"""The breakers that are compared, on a virtual clock.

A contender is a function of the clock. It returns `admit`, which gives None for a rejected call,
and otherwise a function to call with whether the call succeeded.
"""

import random
import types
from collections import deque
from contextvars import Context

import circuitbreaker
import interlock

import tripwatch

REJECTIONS = (
    tripwatch.RejectedError,
    interlock.CircuitOpenError,
    circuitbreaker.CircuitBreakerError,
)


class Clock:
    now = 0.0

    def monotonic(self):
        return self.now


@types.coroutine
def _answer():
    return (yield)


async def _dependency():
    if not await _answer():
        raise ConnectionError


def _through(decorator):
    """Drives a real library: each call is a guarded coroutine, started and finished by hand."""
    guarded = decorator(_dependency)

    def admit():
        run, send = Context().run, guarded().send  # Its own context, as a task has.

        def finish(succeeded):
            try:  # noqa: SIM105 - `suppress` would add a fifth to the time of a run.
                run(send, succeeded)
            except (StopIteration, ConnectionError):
                pass

        try:
            run(send, None)
        except REJECTIONS:
            return None
        return finish

    return admit


def ours(**options):
    return lambda clock: _through(
        tripwatch.CircuitBreaker("simulated", clock=clock.monotonic, telemetry=None, **options)
    )


def on_circuitbreaker(**options):
    def make(clock):
        circuitbreaker.monotonic = clock.monotonic  # It takes no clock.
        return _through(circuitbreaker.CircuitBreaker(**options))

    return make


def on_interlock(**options):
    config = interlock.Config(**options)
    return lambda clock: _through(interlock.CircuitBreaker(name="peer", config=config, clock=clock))


def no_breaker(clock):
    return lambda: bool


class Classic:
    """Opens at `failures` in a row, waits `wait` seconds, and then sends one probe.

    It is a model, because a grid of twelve on a real library takes five times as long.
    """

    def __init__(self, failures, wait, clock):
        self.failures, self.wait, self.clock = failures, wait, clock
        self.in_a_row = self.generation = 0
        self.open_until = None

    def __call__(self):
        if self.open_until is None:
            generation = self.generation
            return lambda succeeded: generation == self.generation and self._count(succeeded)
        if self.clock.now < self.open_until:
            return None
        self.open_until = float("inf")
        return self._end_round

    def _count(self, succeeded):
        self.in_a_row = 0 if succeeded else self.in_a_row + 1
        if self.in_a_row >= self.failures:
            self._end_round(succeeded=False)

    def _end_round(self, succeeded):
        self.in_a_row, self.generation = 0, self.generation + 1
        self.open_until = None if succeeded else self.clock.now + self.wait


class Throttling:
    """Client-side throttling over the last 10 s, as in Google's book on site reliability.

    It rejects with the chance (requests - 5 - 2 * accepts) / (requests + 1). A call that is sent
    counts when it ends, so that slow calls are not taken for refused ones.
    """

    def __init__(self, clock):
        self.clock, self.random = clock, random.Random(0).random
        self.requests, self.accepts = deque(), deque()

    def __call__(self):
        now = self.clock.now
        for times in (self.requests, self.accepts):
            while times and times[0] < now - 10:
                times.popleft()
        requests = len(self.requests)
        if self.random() >= (requests - 5 - 2 * len(self.accepts)) / (requests + 1):
            return self._count
        self.requests.append(now)
        return None

    def _count(self, succeeded):
        self.requests.append(self.clock.now)
        if succeeded:
            self.accepts.append(self.clock.now)


def classic(failures, wait):
    return lambda clock: Classic(failures, wait, clock)


DEFAULTS = {
    # pybreaker cannot overlap calls, so its rule runs on circuitbreaker.
    "pybreaker": on_circuitbreaker(failure_threshold=5, recovery_timeout=60),
    "circuitbreaker": on_circuitbreaker(),
    "interlock-cb": on_interlock(),
}
HYSTRIX = on_interlock(
    window_type=interlock.WindowType.TIME_BASED,
    window_size=10,
    minimum_number_of_calls=20,
    wait_duration_in_open=5,
    permitted_calls_in_half_open=1,
)
CLASSICS = {
    f"{failures} in a row, {wait:g} s": classic(failures, wait)
    for failures in (3, 5, 8)
    for wait in (0.5, 1, 2, 5)
}
PEERS = {**DEFAULTS, "Hystrix": HYSTRIX, "throttling": Throttling}
