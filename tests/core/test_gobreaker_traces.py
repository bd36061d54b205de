"""The traces record what sony/gobreaker v2 (commit fed8e9e) did under a fake clock.

A step is [time, event, call id, state afterwards].
"""

import json
from pathlib import Path

import pytest

from tripwatch import CircuitBreaker, CircuitOpenError, ConsecutiveFailures, When

LINES = Path(__file__).with_name("gobreaker-traces.jsonl").read_text().splitlines()


def rule_of(settings):
    if "consecutive" in settings:
        return ConsecutiveFailures(settings["consecutive"])
    return When(
        lambda c: c.calls >= settings["min_calls"] and c.failures / c.calls >= settings["ratio"],
        reset_every=settings["reset_every"],
    )


@pytest.mark.parametrize("trace", [json.loads(line) for line in LINES], ids=range(len(LINES)))
def test_every_step_agrees_with_gobreaker(trace):
    settings, now, permits = trace["settings"], 0.0, {}
    breaker = CircuitBreaker(
        "trace",
        trip=rule_of(settings),
        open_for=settings["open_for"],
        probes=settings["probes"],
        probe_timeout=1e6,
        clock=lambda: now,
    )
    verdicts = {"success": "succeed", "failure": "fail", "ignored": "ignore"}
    for now, event, call, state in trace["steps"]:
        if event == "admitted":
            permits[call] = breaker.admit()
        elif event == "rejected":
            with pytest.raises(CircuitOpenError):
                breaker.admit()
        else:
            getattr(permits.pop(call), verdicts[event])()
        assert breaker.state == state, (now, event, call)
