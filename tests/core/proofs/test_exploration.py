import inspect
import random
import textwrap

import pytest

from proofs.explore import explore, scenarios
from proofs.world import Violation, World
from tripwatch.core import machine, probing

QUICK = {scenario.name: scenario for scenario in scenarios(callers=3)}


@pytest.mark.parametrize("scenario", QUICK.values(), ids=QUICK)
def test_every_reachable_state_keeps_the_invariants(scenario):
    graph = explore(scenario)
    assert {circuit[0].__name__ for circuit, *_ in graph.numbers} == {
        "Closed",
        "Open",
        "HalfOpen",
        "Forced",
    }

    # The search merges worlds with one fingerprint. If that hid something that matters, a long
    # walk, which merges nothing, would leave the graph.
    choices, world, number = random.Random(0), World(scenario.policies[0]), 0
    for _ in range(5000):
        steps = world.steps(scenario)
        weights = [1 if step[0] in ("force", "reset", "fork") else 8 for step in steps]
        [index] = choices.choices(range(len(steps)), weights)
        world.take(steps[index])
        number = graph.successors[number][index]
        assert graph.numbers[world.fingerprint()] == number


@pytest.mark.parametrize(
    ("method", "line", "broken", "invariant"),
    [
        ("_count_success", "call.phase is not phase", "False", "a stale result moves nothing"),
        ("first_item", "call.phase is phase", "True", "closing takes enough probes"),
        (
            "_count_against",
            "if phase is not self.phase",
            "if False",
            "a stale result moves nothing",
        ),
        ("has_free_slot", "while slots", "while False", "a healthy dependency leads back"),
        ("has_free_slot", "now >= _next", "now < -_next", "a healthy dependency leads back"),
        ("has_free_slot", "now >= _next", "now >= -_next", "hung probes do not pile up"),
        ("has_free_slot", ">= policy.probes", "> policy.probes", "probes stay within their limit"),
        (
            "_free_slot",
            "phase.probe_slots.pop(call, None)",
            "pass",
            "ignored call moves|answered call holds",
        ),
        (
            "_answered",
            "call.phase is phase.outage.silent_phase",
            "False",
            "a late answer withdraws",
        ),
        ("_answered", "call.phase is phase.outage.silent_phase", "True", "a stale result moves"),
        ("was_burst", " and outage.was_served", "", "only a served burst needs no probes"),
        ("_move", "self._end_throttling(now, reason, cause)", "pass", "throttling ends before"),
        (
            "close",
            "self._end_throttling(now, reason, cause)",
            "pass",
            "start and end of throttling",
        ),
        ("advance", "throttle.is_over(now)", "throttle is None", "a healthy dependency leads back"),
    ],
)
def test_the_search_fails_when_a_safeguard_is_removed_from_the_source(
    method, line, broken, invariant, monkeypatch
):
    owner = probing if hasattr(probing, method) else machine.Machine
    source = textwrap.dedent(inspect.getsource(getattr(owner, method)))
    assert source.count(line) == 1
    scope = dict(getattr(owner, method).__globals__)
    exec(source.replace(line, broken), scope)
    monkeypatch.setattr(owner, method, scope[method])
    is_of_adaptive = (
        method in ("_answered", "_move", "close", "advance", "was_burst") or "pile" in invariant
    )
    with pytest.raises(Violation, match=invariant):
        explore(QUICK["the defaults" if is_of_adaptive else "one probe"])
