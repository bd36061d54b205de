"""The public values that all parts share: states, modes, outcomes, changes and snapshots."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum


class State(StrEnum):
    """A closed circuit lets calls in, an open one rejects them, and a half-open one probes."""

    CLOSED = "closed"
    OPEN = "open"
    HALF_OPEN = "half_open"


class Mode(StrEnum):
    """Who is in charge, kept apart from the dependency's health."""

    NORMAL = "normal"
    SHADOW = "shadow"
    FORCED = "forced"


class Outcome(StrEnum):
    """How a call ended. Slow, failed and timed-out calls count against the circuit."""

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
    """What `on_state_change` is given.

    Attributes:
        name: The breaker's name.
        old: The state before.
        new: The state after.
        reason: Why it changed, in words.
        mode: Whether the change was real, forced or only in shadow.
        source: "local", "fleet" for news from Redis, or "command" for a local command.
        wait: Seconds until the next probe, or until a forced state ends.
        rejected_calls: How many calls were rejected since the circuit was last closed.
        numbers: What the trip rule had counted.
    """

    name: str
    old: State
    new: State
    reason: str
    mode: Mode = Mode.NORMAL
    source: str = "local"
    wait: float | None = None
    rejected_calls: int = 0
    numbers: Mapping[str, float] = field(default_factory=dict, hash=False)

    @property
    def is_trip(self) -> bool:
        """Whether a closed circuit opened without being forced."""
        return self.old is State.CLOSED and self.new is State.OPEN and self.mode is not Mode.FORCED


@dataclass(frozen=True, slots=True)
class Snapshot:
    """A breaker at one moment.

    Attributes:
        name: The breaker's name.
        state: Closed, open or half-open.
        mode: Normal, shadow or forced.
        reason: Why the circuit is not closed, is forced or is throttling.
        retry_after: Seconds until an open circuit next lets a call in, if that is known.
        calls: The lifetime count of each outcome, as in `calls["failure"]`.
        active: How many calls are under way.
        pressure: How near the circuit is to tripping, from 0 to 1.
        admitted_share: The share of calls let in. It is below 1 while throttling or ramping up.
        last_opened: The Unix time of the last trip.
        since: The Unix time at which the present outage, throttling or forced state began.
        cause: What began it, in one word, such as "ConnectionError", "503" or "forced".
        rejected: How many calls it has rejected.
        trace_id: The trace that holds the span of its start.
    """

    name: str
    state: State
    mode: Mode
    reason: str | None
    retry_after: float | None
    calls: Mapping[str, int] = field(hash=False)
    active: int
    pressure: float
    admitted_share: float
    last_opened: float | None
    since: float | None = None
    cause: str | None = None
    rejected: int = 0
    trace_id: str | None = None
