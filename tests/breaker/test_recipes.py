"""Rules as people state them, and how to write them."""

from tests.support import fail
from tripwatch import CircuitBreaker, ConsecutiveFailures, FailureRate, When


def take(breaker, clock, seconds, times=1):
    for _ in range(times):
        breaker.call(clock.advance, seconds)


def test_five_calls_and_sixty_percent_failed_cleared_every_five_seconds(clock):
    rule = When(lambda c: c.calls >= 5 and c.failures / c.calls >= 0.6, reset_every=5)
    breaker = CircuitBreaker("b", trip=rule, open_for=10, probes=3, clock=clock)
    fail(breaker, 4)
    clock.advance(5.1)
    take(breaker, clock, 0, times=2)
    fail(breaker, 2)
    assert breaker.state == "closed"
    fail(breaker)
    clock.advance(9.9)
    assert breaker.state == "open"
    clock.advance(0.2)
    take(breaker, clock, 0, times=2)
    assert breaker.state == "half_open"
    take(breaker, clock, 0)
    assert breaker.state == "closed"


def test_the_sixth_failure_in_a_row_opens_it(clock):
    breaker = CircuitBreaker("b", trip=ConsecutiveFailures(6), clock=clock)
    fail(breaker, 5)
    take(breaker, clock, 0)
    fail(breaker, 5)
    assert breaker.state == "closed"
    fail(breaker)
    assert breaker.state == "open"


def test_half_of_the_last_twenty_calls_took_over_two_seconds(clock):
    breaker = CircuitBreaker("b", trip=FailureRate(0.5, last=20), slow_after=2, clock=clock)
    take(breaker, clock, 2, times=50)
    take(breaker, clock, 2.1, times=9)
    assert breaker.state == "closed"
    take(breaker, clock, 2.1)
    assert breaker.snapshot().reason == "10 of 20 calls failed, last: slower than 2 s"


def test_half_of_the_last_minutes_calls_took_over_five_seconds(clock):
    breaker = CircuitBreaker("b", trip=FailureRate(0.5, within=60), slow_after=5, clock=clock)
    take(breaker, clock, 0, times=100)
    clock.advance(61)
    take(breaker, clock, 1, times=5)
    take(breaker, clock, 6, times=4)
    assert breaker.state == "closed"
    take(breaker, clock, 6)
    assert breaker.snapshot().reason == "5 of 10 calls failed, last: slower than 5 s"
