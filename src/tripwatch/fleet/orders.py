"""Carrying out an operator's orders on one breaker."""

import math

from tripwatch.breaker.engine import Engine
from tripwatch.core.machine import RemoteOrigin
from tripwatch.core.phases import Forced, Phase
from tripwatch.core.states import State
from tripwatch.fleet.records import Order


class Orders:
    def __init__(self, since: float) -> None:
        self._since = since
        self._last_id = ""
        self._override: Phase | None = None
        self._override_ends = -math.inf

    def obey(self, engine: Engine, order: Order, now: float) -> bool:
        """Whether it changed the circuit. The caller holds the engine's lock."""
        machine, at = engine.machine, engine.clock()
        # A reset in code, or the end of a force in code, must not cut an override short.
        has_escaped = at < self._override_ends and not isinstance(machine.phase, Forced)
        if order.id == self._last_id and not has_escaped:
            return False
        self._last_id, self._override_ends = order.id, -math.inf
        if order.action != "reset":
            state = State.OPEN if order.action == "open" else State.CLOSED
            length = order.expires - now
            machine.force(at, state, length, order.words, RemoteOrigin())
            self._override, self._override_ends = machine.phase, at + length
            return True
        # A reset that is older than the breaker ends only an override that it had obeyed.
        if order.at < self._since and machine.phase is not self._override:
            return False
        machine.close(at, f"reset: {order.words}", remote=RemoteOrigin())
        return True
