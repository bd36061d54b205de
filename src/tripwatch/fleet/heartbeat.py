"""What a heartbeat says of a process's breakers. Only differences are sent."""

import json
from collections.abc import Sequence
from dataclasses import replace

from tripwatch.breaker.sharing import SharedCircuit
from tripwatch.control.reports import HEALTHY, report_on
from tripwatch.fleet.link import CircuitSync

REFRESH_EVERY = 20.0
"""A third of the time for which Redis remembers a host."""
DETAILS = "\n"
"""Before a breaker's name, this makes the field for its report. No name can start with it."""


class HeartbeatDiff:
    """Made anew whenever Redis may have missed or lost something."""

    def __init__(self) -> None:
        self._states: dict[str, str] = {}
        self._present: dict[str, tuple[float, bool]] = {}
        """When each name was last sent to count this host, and whether it had calls then."""

    def differences(
        self, members: Sequence[tuple[CircuitSync, SharedCircuit]], now: float
    ) -> dict[str, object]:
        present: dict[str, bool] = {}
        for link, circuit in members:
            link.count_calls(circuit, now)
            sent_at, sent_calls = self._present.get(link.name, (-REFRESH_EVERY * 2, False))
            has_calls = link.last_call > link.made and now - link.last_call < REFRESH_EVERY
            is_due = now - sent_at >= REFRESH_EVERY or (has_calls and not sent_calls)
            if is_due and not circuit.is_shadow:
                present[link.name] = has_calls
                self._present[link.name] = now, has_calls
        states = {link.name: HEALTHY.state for link, _ in members}
        unusual = [each for _, each in members if each.has_incident or each.is_shadow]
        for name, report in report_on(
            (each, each.read_only_snapshot()) for each in unusual
        ).items():
            states[name] = report.state
            if report is not HEALTHY:
                # The state has its own field, and the wait would change at each heartbeat.
                details = replace(report, state="closed", retry_after=None).as_json()
                states[DETAILS + name] = json.dumps(details)
        changed: dict[str, object] = {
            name: state for name, state in states.items() if self._states.get(name) != state
        }
        for name in self._states.keys() - states.keys():
            changed[name] = False
            self._present.pop(name, None)
        self._states = states
        return {"states": changed, "present": present}
