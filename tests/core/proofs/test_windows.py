"""Each rule's running totals against a plain list of everything that happened."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.core.proofs.naive import Event, failures, holds
from tests.core.proofs.strategies import RULE_KINDS, durations, real_rule, rules_of, seeded
from tripwatch import FailureRate
from tripwatch.core.counters import Failure

KINDS = ["success", "failure", "slow", "admission", "reading"]
histories = st.lists(st.tuples(st.just(0) | durations, st.sampled_from(KINDS)), min_size=15)


@pytest.mark.parametrize("rule_kind", RULE_KINDS)
@seeded(50)
@given(data=st.data(), history=histories)
def test_a_rule_holds_exactly_when_a_recount_says_so(rule_kind, data, history):
    rule, now = data.draw(rules_of(rule_kind)), 100
    counter, events = real_rule(rule).start(now, pytest.fail), [Event(now, "start")]
    for pause, kind in history:
        now += pause
        if kind == "reading":
            assert 0 <= counter.pressure(now) <= 1
            continue
        events.append(Event(now, kind))
        if kind == "admission":
            counter.admitted(now)
        elif kind == "success":
            counter.succeeded(now, 1)
        else:
            assert bool(counter.failed(now, Failure(1, 1, 0, kind == "slow"))) == holds(
                rule, events
            )


@seeded(100)
@given(st.lists(st.tuples(st.integers(0, 15) | st.integers(970, 1010), st.booleans()), min_size=15))
def test_a_time_window_forgets_at_most_a_hundredth_early_and_never_late(history):
    # With so low a ratio every failure gives evidence, which shows what the window holds.
    counter = FailureRate(1e-9, within=1000, min_calls=1).start(0, pytest.fail)
    now, results = 0, []
    for pause, failed in history:
        now += pause
        results.append(Event(now, "failure" if failed else "success"))
        if not failed:
            counter.succeeded(now, 1)
            continue
        _, numbers = counter.failed(now, Failure(1, 1, 0, False))
        least, most = (sum(now - each.time <= age for each in results) for age in (990, 1000))
        assert least <= numbers["calls"] <= most
        assert numbers["failures"] == failures(results[-numbers["calls"] :])
