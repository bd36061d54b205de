"""One spell in one state, holding only its own data.

A phase's identity is the generation number: each change of state makes a new one.
"""

from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeAlias, final

from tripwatch.core.counters import RuleCounter
from tripwatch.core.ramp import Ramp
from tripwatch.core.states import State, StateChange


class CallRecord:
    """One call, as the machine knows it."""

    __slots__ = ("first_item_after", "phase", "started")

    started: float
    phase: "Phase | None"
    """The phase that its result may move, or None if it moves nothing."""
    first_item_after: float | None
    """How long a stream took to deliver."""


@dataclass(eq=False, slots=True)
class Transition:
    """A `StateChange` with what telemetry needs to place it in a trace."""

    event: StateChange
    cause: CallRecord | None
    origin: object = None
    """For news from the fleet, the span context of the change that began it."""
    trace_context: Any = None
    notice: object = None
    """This and `trace_context` are kept for whoever reports the change."""


@dataclass(eq=False, slots=True)
class Outage:
    """The time from leaving closed until closing again."""

    reason: str
    since: float
    rejected: int = 0
    probed: int = 0
    opening: Transition | None = None
    probes: dict[CallRecord, None] = field(default_factory=dict)
    """Unanswered probes of every round."""

    def call_gap(self, now: float) -> float:
        return (now - self.since) / max(1, self.rejected + self.probed)


@final
@dataclass(eq=False, slots=True)
class Closed:
    state: ClassVar[State] = State.CLOSED
    counter: RuleCounter
    since: float
    after_outage: bool = False
    ramp: Ramp | None = None
    last_outage: Outage | None = None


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
