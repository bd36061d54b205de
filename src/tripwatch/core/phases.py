"""A phase is one stay in one state, with the data that only that state needs.

Each change of state makes a new phase, so a late result is known by its phase's identity.
"""

import math
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, TypeAlias, final

from tripwatch.core.counters import RuleCounter
from tripwatch.core.majority import CommonestError
from tripwatch.core.ramp import Ramp
from tripwatch.core.states import State, StateChange
from tripwatch.core.throttle import Throttle

NOT_WAITING = math.inf


class CallRecord:
    """One call, as the machine knows it."""

    __slots__ = ("first_item_after", "may_be_silent", "number", "phase", "started", "waiting_since")

    started: float
    waiting_since: float
    """When it began to wait for the dependency, or `NOT_WAITING`."""
    phase: "Phase | None"
    """The phase that its result may move, or None if it moves nothing."""
    number: int
    """Its place in the order of admission, if a closed phase admitted it."""
    first_item_after: float | None
    """How long a stream took to deliver."""
    may_be_silent: object
    """It is true if the call may rightly get no answer for a long time, as a subscription may."""

    def waited(self, now: float) -> float:
        if self.first_item_after is not None:
            return self.first_item_after
        return max(0.0, now - self.waiting_since)


@dataclass(frozen=True, slots=True)
class RemoteOrigin:
    """Marks a change that was decided outside this process."""

    source: str = "fleet"


Cause: TypeAlias = CallRecord | RemoteOrigin | None


@dataclass(eq=False, slots=True)
class Outage:
    """The time from leaving closed until closing again, or a time of throttling."""

    reason: str
    cause: str
    """The reason in one word, such as an error's type."""
    since: float
    rejected: int = 0
    numbers: dict[str, float] = field(default_factory=dict)
    """What the trip rule had counted."""
    other_calls: int = 0
    """Probes, and what was rejected before a fork or a switch of `shadow`."""
    passed: int = 0
    failed: int = 0
    probes: dict[CallRecord, None] = field(default_factory=dict)
    """Unanswered probes of every round."""
    callers: int = 1
    """How many calls were in flight when it began."""
    failed_until: float = -math.inf
    """When the last probe that failed began."""
    probe_took: float = 0.0
    """How long it took to fail."""
    min_stream_time: float = 0.0
    """How long a stream must last to pass a probe, if streams broke after their first item."""
    silent_phase: "Closed | None" = None
    """The phase that ended in silence. A success from it shows that the trip was mistaken."""
    may_be_burst: bool = False
    """Whether the default rule tripped for failures, which one burst over a limit can cause."""
    was_served: bool = False
    """Whether a call from before the trip has succeeded, and no probe has failed since."""

    def reject(self) -> str:
        """Count a rejection, and give its reason."""
        self.rejected += 1
        return self.reason

    def restart_rejected(self) -> None:
        self.other_calls, self.rejected = self.other_calls + self.rejected, 0

    def call_gap(self, now: float) -> float:
        return (now - self.since) / max(1, self.rejected + self.other_calls)


class Transition(NamedTuple):
    """What the machine announces."""

    event: StateChange
    cause: Cause
    outage: Outage | None
    """The outage that the circuit is now in."""
    at: float
    is_throttling: bool = False
    """Whether it is the start or the end of throttling, and not a change of state."""


class Throttling(NamedTuple):
    throttle: Throttle
    outage: Outage


class Silence(NamedTuple):
    """The time since the last success, or since the circuit closed if that came later."""

    since: float
    error_percent: int
    """How common errors were before it."""
    timed_out: list[float]
    """When each of the first few calls that failed after a long wait began to wait."""


@final
@dataclass(eq=False, slots=True)
class Closed:
    state: ClassVar[State] = State.CLOSED
    counter: RuleCounter
    since: float
    after_outage: bool = False
    ramp: Ramp | None = None
    after_hang: bool = False
    admitted: int = 0
    throttling: Throttling | None = None
    silence: Silence | None = None
    next_hang_check: float = -math.inf
    """No hang can be proved before this."""
    causes: CommonestError = field(default_factory=CommonestError)


@final
@dataclass(eq=False, slots=True)
class Open:
    state: ClassVar[State] = State.OPEN
    outage: Outage
    until: float
    probe_delay: float = 0.0
    """Seconds past `until` in which other processes have the turn to probe."""


@final
@dataclass(eq=False, slots=True)
class HalfOpen:
    state: ClassVar[State] = State.HALF_OPEN
    outage: Outage
    last_call: float
    """When a call last arrived, or else when the wait passed."""
    idle_for: float
    """How long after the wait the circuit was next used."""
    passed: int = 0
    probe_slots: dict[CallRecord, None] = field(default_factory=dict)
    probing_streams: dict[CallRecord, None] = field(default_factory=dict)
    """Probes that have given a first item, and pass once they have lasted long enough."""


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
        return 1.0 if phase.throttling else phase.counter.pressure(now)
    return 0.0 if isinstance(phase, Forced) else 1.0


def admitted_share(phase: Phase, now: float) -> float:
    if not isinstance(phase, Closed):
        return 1.0 if phase.state is State.CLOSED else 0.0
    share = phase.ramp.share(now) if phase.ramp else 1.0
    return share * phase.throttling.throttle.share() if phase.throttling else share


def outage_of(phase: Phase) -> Outage | None:
    if isinstance(phase, Closed):
        return phase.throttling.outage if phase.throttling else None
    return phase.outage
