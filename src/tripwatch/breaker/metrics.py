"""A breaker's observed instruments, and how each is read."""

from enum import IntEnum
from functools import cache

from tripwatch.breaker.engine import Engine
from tripwatch.core import phases
from tripwatch.core.phases import Closed, Forced, HalfOpen
from tripwatch.core.states import CLOSED, HALF_OPEN, OPEN, Mode, Outcome, State
from tripwatch.core.totals import Totals
from tripwatch.telemetry import names
from tripwatch.telemetry.changes import mode_field
from tripwatch.telemetry.instruments import Instrument, Points
from tripwatch.telemetry.limiter import Labels

IDLE_AFTER = 120.0
_USUAL_TRANSITIONS = ((CLOSED, OPEN), (OPEN, HALF_OPEN), (HALF_OPEN, OPEN), (HALF_OPEN, CLOSED))

# Labels are made once, since each collection needs them for every breaker.
_STATES = {state: ((names.STATE, state.value),) for state in State}
_MODES = {mode: ((names.MODE, mode.value),) for mode in Mode}
_OUTCOMES: dict[str, Labels] = {each: ((names.OUTCOME, each.value),) for each in Outcome}


class Condition(IntEnum):
    """The values of `circuit_breaker.condition`. A higher one needs attention sooner."""

    CLOSED = 0
    IDLE = 1
    """Half-open with no calls, so nobody knows whether the dependency has recovered."""
    FORCED_CLOSED = 2
    SHADOW_THROTTLED = 3
    SHADOW_OPEN = 4
    RAMPING_UP = 5
    THROTTLED = 6
    FORCED_OPEN = 7
    OPEN = 8


def _condition_of(engine: Engine) -> Condition:
    with engine.lock:
        phase, now, shadow = engine.machine.phase, engine.clock(), engine.settings.shadow
        if isinstance(phase, Closed):
            if engine.incident() is None:
                return Condition.CLOSED
            if shadow:
                return Condition.SHADOW_THROTTLED
            return Condition.THROTTLED if phase.throttling else Condition.RAMPING_UP
        if phase.state is CLOSED:
            return Condition.FORCED_CLOSED
        is_idle = isinstance(phase, HalfOpen) and now - phase.last_call >= IDLE_AFTER
        if is_idle and not phase.outage.probes:
            return Condition.IDLE
        if shadow:
            return Condition.SHADOW_OPEN
        return Condition.FORCED_OPEN if isinstance(phase, Forced) else Condition.OPEN


def _status(engine: Engine) -> Points:
    # Time acts here, so that an idle circuit's state is right in this and the later instruments.
    with engine.lock:
        engine.machine.advance(engine.clock())
        present = engine.machine.phase.state
    engine.outbox.deliver_from_collection()
    return [(labels, int(state is present)) for state, labels in _STATES.items()]


def _mode(engine: Engine) -> Points:
    present = engine.machine.mode
    return [(labels, int(mode is present)) for mode, labels in _MODES.items()]


def _incident_start(engine: Engine) -> Points:
    with engine.lock:
        incident = engine.incident()
    if incident and incident.outage:
        yield ((names.CAUSE, incident.outage.cause),), incident.unix_time


def _pressure(engine: Engine) -> Points:
    with engine.lock:
        return [((), phases.pressure(engine.machine.phase, engine.clock()))]


def _admitted(engine: Engine) -> Points:
    with engine.lock:
        return [((), phases.admitted_share(engine.machine.phase, engine.clock()))]


def _calls(totals: Totals) -> Points:
    return [(_OUTCOMES[outcome], n) for outcome, n in totals.calls.copy().items()]


def _transitions(totals: Totals) -> Points:
    # The usual ones are exported at zero, or a rate would miss the first.
    usual_mode = Mode.SHADOW if totals.in_shadow else Mode.NORMAL
    zeros = {(old, new, usual_mode): 0 for old, new in _USUAL_TRANSITIONS}
    return [(_transition_labels(*key), n) for key, n in (zeros | totals.transitions).items()]


@cache
def _transition_labels(old: State, new: State, mode: Mode) -> Labels:
    return ((names.PREVIOUS_STATE, old.value), *_STATES[new], *mode_field(mode).items())


def _shadow_rejections(totals: Totals) -> Points:
    return [((), totals.shadow_rejections)] if totals.shadow_rejections or totals.in_shadow else []


INSTRUMENTS = (
    Instrument(
        names.STATUS, "up_down_counter", "{circuit}", "Circuits in each state", _status,
        series_each=3, falls_to_zero=True,
    ),
    Instrument(
        names.MODE_STATUS, "up_down_counter", "{circuit}", "Circuits in each mode", _mode,
        series_each=2, falls_to_zero=True,
    ),
    Instrument(
        names.ACTIVE_CALLS, "up_down_counter", "{call}", "Calls under way",
        lambda engine: [((), engine.active())], falls_to_zero=True,
    ),
    Instrument(names.CALLS, "counter", "{call}", "Calls by outcome", _calls, series_each=4),
    Instrument(
        names.TRANSITIONS, "counter", "{transition}", "State changes", _transitions, series_each=4
    ),
    Instrument(
        names.SHADOW_REJECTIONS, "counter", "{call}", "Calls that only shadow mode let in",
        _shadow_rejections,
    ),
    Instrument(
        names.CONDITION, "gauge", "{condition}", "How urgently the circuit needs attention",
        lambda engine: [((), _condition_of(engine).value)], max, falls_to_zero=True,
    ),
    Instrument(
        names.INCIDENT_START, "gauge", "s", "When the present incident began, or 0",
        _incident_start, min, series_each=3, falls_to_zero=True,
    ),
    Instrument(
        names.LAST_OPENED, "gauge", "s", "The last trip's time, or 0",
        lambda engine: [((), engine.totals.last_opened)], max,
    ),
    Instrument(names.PRESSURE, "gauge", "1", "How near the circuit is to tripping", _pressure, max),
    Instrument(names.ADMITTED, "gauge", "1", "The share of calls that are let in", _admitted, min),
)  # fmt: skip
