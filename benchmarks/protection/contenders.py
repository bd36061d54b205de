"""The real libraries on a virtual clock. Each entry makes a decorator for coroutine functions."""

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


def ours(**options):
    return lambda clock: tripwatch.CircuitBreaker(
        "simulated", clock=clock.monotonic, telemetry=None, **options
    )


def classic(**options):
    def make(clock):
        circuitbreaker.monotonic = clock.monotonic  # It takes no clock.
        return circuitbreaker.CircuitBreaker(**options)

    return make


def on_interlock(**options):
    config = interlock.Config(**options)
    return lambda clock: interlock.CircuitBreaker(name="peer", config=config, clock=clock)


DEFAULTS = {
    # pybreaker cannot overlap calls, so its rule runs on circuitbreaker.
    "pybreaker": classic(failure_threshold=5, recovery_timeout=60),
    "circuitbreaker": classic(),
    "interlock-cb": on_interlock(),
}
TUNED = {
    "Hystrix": on_interlock(
        window_type=interlock.WindowType.TIME_BASED,
        window_size=10,
        minimum_number_of_calls=20,
        wait_duration_in_open=5,
        permitted_calls_in_half_open=1,
    ),
    # Not on circuitbreaker, whose half-open state admits every call.
    "tuned classic": on_interlock(
        failure_rate_threshold=1.0,
        window_size=5,
        minimum_number_of_calls=5,
        wait_duration_in_open=2,
        permitted_calls_in_half_open=1,
    ),
}
CONTENDERS = {"tripwatch": ours(), **DEFAULTS, **TUNED}
