"""An operator's override, and what it does to one breaker. Redis and local commands share it."""

import math
import secrets
import time
from dataclasses import dataclass
from typing import Literal, Self, TypeAlias

from tripwatch.breaker.sharing import SharedCircuit
from tripwatch.core.checks import printable
from tripwatch.core.states import State
from tripwatch.telemetry.changes import TracedOrigin

Action: TypeAlias = Literal["open", "close", "reset"]

RESET_LIFE = 60.0
"""How long a reset waits for processes that are slow to hear of it."""


@dataclass(frozen=True, slots=True)
class Override:
    """Times are `time.monotonic`'s."""

    id: str
    action: Action
    reason: str
    by: str
    at: float
    expires: float

    @classmethod
    def new(cls, action: Action, duration: float | None, reason: str, by: str) -> Self:
        now = time.monotonic()
        expires = now + (duration or RESET_LIFE)
        return cls(secrets.token_hex(8), action, printable(reason), printable(by), now, expires)

    @property
    def state(self) -> State:
        return State.OPEN if self.action == "open" else State.CLOSED

    @property
    def description(self) -> str:
        return f"{self.reason} (by {self.by})" if self.reason else f"by {self.by}"


class OverrideTracker:
    """Remembers what was applied to one breaker, so that each override acts once."""

    __slots__ = ("_ends", "_forcing", "_last_id", "_made", "_origin")

    def __init__(self, origin: TracedOrigin) -> None:
        self._origin = origin
        self._made = time.monotonic()
        self._last_id = ""
        self._forcing: object = self
        self._ends = -math.inf

    def apply(self, circuit: SharedCircuit, override: Override, now: float) -> bool:
        """Whether it changed the circuit. The caller holds `circuit.locked()`."""
        # A reset in code, or the end of a force in code, must not cut an override short.
        was_cut_short = circuit.now() < self._ends and circuit.force_token is None
        if override.id == self._last_id and not was_cut_short:
            return False
        self._last_id, self._ends = override.id, -math.inf
        if override.action != "reset":
            duration = override.expires - now
            self._ends = circuit.now() + duration
            circuit.force(override.state, duration, override.description, self._origin)
            self._forcing = circuit.force_token
            return True
        # A reset that is older than the breaker ends only an override, not a force in code.
        if override.at < self._made and circuit.force_token is not self._forcing:
            return False
        circuit.close(f"reset: {override.description}", self._origin)
        return True
