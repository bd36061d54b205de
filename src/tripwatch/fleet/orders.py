"""Carrying out an operator's orders on one breaker."""

import math

from tripwatch.breaker.sharing import SharedCircuit
from tripwatch.core.states import State
from tripwatch.fleet.records import Order
from tripwatch.telemetry.changes import TracedOrigin


class Orders:
    def __init__(self, since: float) -> None:
        self._since = since
        self._last_id = ""
        self._override: object = None
        self._override_ends = -math.inf

    def obey(self, circuit: SharedCircuit, order: Order, now: float) -> bool:
        """Whether it changed the circuit. The caller holds the circuit's lock."""
        at = circuit.now()
        # A reset in code, or the end of a force in code, must not cut an override short.
        has_escaped = at < self._override_ends and not circuit.forcing
        if order.id == self._last_id and not has_escaped:
            return False
        self._last_id, self._override_ends = order.id, -math.inf
        if order.action != "reset":
            state = State.OPEN if order.action == "open" else State.CLOSED
            length = order.expires - now
            circuit.force(state, length, order.words, TracedOrigin())
            self._override, self._override_ends = circuit.forcing, at + length
            return True
        # A reset that is older than the breaker ends only an override that it had obeyed.
        if order.at < self._since and not (circuit.forcing and circuit.forcing is self._override):
            return False
        circuit.close(f"reset: {order.words}", TracedOrigin())
        return True
