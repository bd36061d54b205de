"""What a heartbeat says of a process's breakers. Only differences are sent."""

from collections.abc import Iterable

from tripwatch.breaker.sharing import SharedCircuit
from tripwatch.fleet.link import Link

REFRESH_EVERY = 20.0
"""A third of the time for which Redis remembers a host."""


class HeartbeatDiff:
    """Made anew whenever Redis may have missed or lost something."""

    def __init__(self) -> None:
        self._states: dict[str, str] = {}
        self._present: dict[str, tuple[float, bool]] = {}

    def differences(
        self, members: Iterable[tuple[Link, SharedCircuit]], now: float
    ) -> dict[str, object]:
        states: dict[str, str] = {}
        present: dict[str, bool] = {}
        for link, circuit in members:
            states[link.name] = f"{'forced_' * bool(circuit.forcing)}{circuit.state}"
            link.count_calls(circuit, now)
            sent_at, sent_calls = self._present.get(link.name, (-REFRESH_EVERY * 2, False))
            has_calls = link.last_call > link.made and now - link.last_call < REFRESH_EVERY
            is_due = now - sent_at >= REFRESH_EVERY or (has_calls and not sent_calls)
            if is_due and not circuit.is_shadow:
                present[link.name] = has_calls
                self._present[link.name] = now, has_calls
        changed: dict[str, object] = dict(states.items() - self._states.items())
        for name in self._states.keys() - states.keys():
            changed[name] = False
            self._present.pop(name, None)
        self._states = states
        return {"states": changed, "present": present}
