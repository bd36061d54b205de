"""A phase is one stay in one state, with the data that only that state needs.

Each change of state makes a new phase, so a late result is known by its phase's identity.
"""

import math
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, TypeAlias, final

from tripwatch.core.counters import RuleCounter
from tripwatch.core.ramp import Ramp
from tripwatch.core.states import State, StateChange

NOT_WAITING = math.inf


class CallRecord:
    """One call, as the machine knows it."""

    __slots__ = ("first_item_after", "phase", "started", "waiting_since")

    started: float
    waiting_since: float
    """When it began to wait for the dependency, or `NOT_WAITING`."""
    phase: "Phase | None"
    """The phase that its result may move, or None if it moves nothing."""
    first_item_after: float | None
    """How long a stream took to deliver."""


@dataclass(frozen=True, slots=True)
class RemoteOrigin:
    """Marks a change that was decided outside this process."""

    source: str = "fleet"


Cause: TypeAlias = CallRecord | RemoteOrigin | None


@dataclass(eq=False, slots=True)
class Outage:
    """The time from leaving closed until closing again."""

    reason: str
    cause: str
    """The reason in one word, such as an error's type."""
    since: float
    rejected: int = 0
    probed: int = 0
    probes: dict[CallRecord, None] = field(default_factory=dict)
    """Unanswered probes of every round."""

    def call_gap(self, now: float) -> float:
        return (now - self.since) / max(1, self.rejected + self.probed)


class Transition(NamedTuple):
    """What the machine announces."""

    event: StateChange
    cause: Cause
    outage: Outage | None
    """The outage that the circuit is now in."""


@final
@dataclass(eq=False, slots=True)
class Closed:
    state: ClassVar[State] = State.CLOSED
    counter: RuleCounter
    since: float
    after_outage: bool = False
    ramp: Ramp | None = None


@final
@dataclass(eq=False, slots=True)
class Open:
    state: ClassVar[State] = State.OPEN
    outage: Outage
    until: float
    standby: float = 0.0
    """Seconds past `until` in which other processes have the turn to probe."""


@final
@dataclass(eq=False, slots=True)
class HalfOpen:
    state: ClassVar[State] = State.HALF_OPEN
    outage: Outage
    last_call: float
    """When a call last arrived, or else when the wait passed."""
    passed: int = 0
    probe_slots: dict[CallRecord, None] = field(default_factory=dict)


@final
@dataclass(eq=False, slots=True)
class Forced:
    state: State
    outage: Outage
    until: float | None


Phase: TypeAlias = Closed | Open | HalfOpen | Forced


def retry_after(phase: Phase, now: float) -> float | None:
    """Seconds until an open circuit lets a call in. Probes in flight make it unknown."""
    if type(phase) is Open:
        return phase.until - now if now < phase.until else None
    if isinstance(phase, Forced) and phase.state is State.OPEN and phase.until is not None:
        return phase.until - now
    return None


def pressure(phase: Phase, now: float) -> float:
    if isinstance(phase, Closed):
        return phase.counter.pressure(now)
    return 0.0 if isinstance(phase, Forced) else 1.0


def admitted_share(phase: Phase, now: float) -> float:
    if isinstance(phase, Closed) and phase.ramp:
        return phase.ramp.share(now)
    return 1.0 if phase.state is State.CLOSED else 0.0
