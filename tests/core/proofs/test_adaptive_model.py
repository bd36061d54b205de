"""The default rule against a plain record of every call, through random stories.

For calls made one after another, a recount says exactly when the rule first acts. For calls that
overlap, the record says when it must not act.
"""

from dataclasses import dataclass

from hypothesis import given
from hypothesis import strategies as st

from tests.core.proofs.strategies import seeded
from tripwatch import CircuitBreaker, CircuitOpenError
from tripwatch.testing import FakeClock


def recount(results):
    """What the rule does after the last of these, which is a failure: open, throttle or None."""
    count, limit, first = [], None, 0
    for index, failed in enumerate(results):
        if not count:
            if not failed:
                continue
            ages = (index - 1 - earlier for earlier in range(index) if results[earlier])
            limit = 8 + min(int(sum(2 * 0.98**age for age in ages)), 56)
            first = index + 1
        count.append(failed)
        if 2 * sum(count) == len(count):
            count = []
    failures, successes = sum(count), len(count) - sum(count)
    if successes and first <= 20:
        limit = max(limit, 24)
    if failures - successes < limit:
        return None
    return "open" if failures >= 5 * successes else "throttle"


def acted(breaker):
    snapshot = breaker.snapshot()
    return snapshot.reason and ("throttle" if snapshot.state == "closed" else "open")


@seeded(150)
@given(st.floats(0.3, 1), st.randoms(use_true_random=True))
def test_calls_in_turn_agree_with_a_recount(errors, rng):
    breaker, results = CircuitBreaker("model", clock=FakeClock(), telemetry=None), []
    while len(results) < 150 and not acted(breaker):
        permit = breaker.admit()
        results.append(rng.random() < errors)
        (permit.fail if results[-1] else permit.succeed)()
        assert acted(breaker) == (recount(results) if results[-1] else None)


@dataclass
class Call:
    permit: object
    began: float
    began_at_step: int
    failed: bool | None = None
    ended_at_step: int | None = None


def failures_justify_it(calls):
    """Four failures had ended, and among the calls that began next, failures lead by four."""
    ends = sorted(call.ended_at_step for call in calls if call.failed)
    for alarm in ends[3:]:
        lead = 0
        for call in calls:
            if call.began_at_step > alarm:
                lead += 1 if call.failed else -1
                if lead >= 4:
                    return True
    return False


def silence_justifies_it(calls, now):
    """Since the last success twelve calls have waited, over two seconds in all."""
    answered = max((call.ended_at_step for call in calls if call.failed is False), default=-1)
    waits = [now - call.began for call in calls if call.began_at_step > answered]
    return sum(wait >= 1 for wait in waits) >= 12 and max(waits) >= 2


@seeded(200)
@given(st.floats(0, 1), st.sampled_from([0.05, 0.3, 0.5]), st.randoms(use_true_random=True))
def test_calls_that_overlap_are_rejected_only_for_a_documented_reason(errors, endings, rng):
    clock, calls = FakeClock(), []
    breaker = CircuitBreaker("model", clock=clock, telemetry=None)
    for _ in range(5):
        breaker.call(int)
    for step in range(400):
        clock.advance(rng.choice([0, 0.01, 0.3]))
        waiting = [call for call in calls if call.failed is None]
        if acted(breaker):
            break
        if waiting and rng.random() < endings:
            call = rng.choice(waiting)
            call.failed, call.ended_at_step = rng.random() < errors, step
            (call.permit.fail if call.failed else call.permit.succeed)()
        else:
            calls.append(Call(breaker.admit(), clock(), step))
    if breaker.snapshot().cause == "unanswered":
        assert silence_justifies_it(calls, clock())
    elif acted(breaker):
        assert failures_justify_it(calls)

    # Whatever came before, an outage opens it and a recovery ends all rejecting.
    def calls_for(seconds, verdict):
        for _ in range(10 * seconds):
            clock.advance(0.1)
            try:
                getattr(breaker.admit(), verdict)()
            except CircuitOpenError:
                continue

    calls_for(120, "fail")
    assert breaker.state != "closed"
    calls_for(10, "succeed")
    assert (acted(breaker), breaker.snapshot().admitted_share) == (None, 1)
