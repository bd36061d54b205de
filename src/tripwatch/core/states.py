"""The words that every other part speaks: states, modes, outcomes and changes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum


class State(StrEnum):
    CLOSED = "closed"
    OPEN = "open"
    HALF_OPEN = "half_open"


class Mode(StrEnum):
    """Who is in charge, kept apart from the dependency's health."""

    NORMAL = "normal"
    SHADOW = "shadow"
    FORCED = "forced"


class Outcome(StrEnum):
    SUCCESS = "success"
    SLOW = "slow"
    FAILURE = "failure"
    TIMEOUT = "timeout"
    IGNORED = "ignored"
    REJECTED = "rejected"


# Reading a member from its class costs more than the rest of most lines on the path of a call.
SUCCESS, SLOW, FAILURE, TIMEOUT, IGNORED, REJECTED = Outcome
CLOSED, OPEN, HALF_OPEN = State


@dataclass(frozen=True, slots=True)
class StateChange:
    """What `on_state_change` is given."""

    name: str
    old: State
    new: State
    reason: str
    mode: Mode = Mode.NORMAL
    source: str = "local"
    """`"fleet"` when the change was learned from a store."""
    wait: float | None = None
    """Seconds until the next probe, or until a forced state ends."""
    rejected_calls: int = 0
    """How many calls were rejected since the circuit was last closed."""
    numbers: Mapping[str, float] = field(default_factory=dict, hash=False)
    """What the trip rule had counted."""

    @property
    def is_trip(self) -> bool:
        return self.old is State.CLOSED and self.new is State.OPEN and self.mode is not Mode.FORCED


@dataclass(frozen=True, slots=True)
class Snapshot:
    """A breaker at one moment."""

    name: str
    state: State
    mode: Mode
    reason: str | None
    """Why the circuit is not closed, or why it is forced."""
    retry_after: float | None
    """Seconds until an open circuit next lets a call in, if that is known."""
    calls: Mapping[Outcome, int] = field(hash=False)
    """Lifetime counts."""
    active: int
    pressure: float
    """How near the circuit is to tripping, from 0 to 1."""
    admitted_share: float | None
    """With `ramp_up`, the share of calls let in."""
    last_opened: float | None
    """The Unix time of the last trip."""
