"""The default rule, when calls come in batches with pauses between them."""

import pytest

from tripwatch import CircuitBreaker, State
from tripwatch.testing import FakeClock


def run_batches(script, batches, pause):
    """Start each batch's calls together, and end them newest first: F(ailure) or S(uccess)."""
    clock = FakeClock()
    breaker = CircuitBreaker("batches", clock=clock, telemetry=None)
    for _ in range(batches):
        clock.advance(pause)
        permits = [breaker.admit() for _ in script]
        clock.advance(0.05)
        for step in script:
            permit = permits.pop()
            permit.succeed() if step == "S" else permit.fail()
    return breaker


@pytest.mark.parametrize("pause", [1, 60])
def test_the_second_batch_in_which_nearly_all_calls_fail_opens_the_circuit(pause):
    script = ("S" + "F" * 9) * 5
    assert run_batches(script, 1, pause).state is State.CLOSED
    assert run_batches(script, 2, pause).state is State.OPEN


@pytest.mark.parametrize("pause", [1, 60])
def test_batches_in_which_two_calls_in_five_fail_are_all_admitted(pause):
    snapshot = run_batches("SFSFS" * 10, 20, pause).snapshot()
    assert (snapshot.state, snapshot.admitted_share) == (State.CLOSED, 1)
