"""What each observed instrument reads from a series: its points' own labels, and their values."""

from collections.abc import Iterator
from typing import TypeAlias

from tripwatch.core.states import Mode, State
from tripwatch.telemetry import names
from tripwatch.telemetry.config import Fields
from tripwatch.telemetry.series import Series

_USUAL_TRANSITIONS = (
    (State.CLOSED, State.OPEN),
    (State.OPEN, State.HALF_OPEN),
    (State.HALF_OPEN, State.OPEN),
    (State.HALF_OPEN, State.CLOSED),
)

Points: TypeAlias = Iterator[tuple[Fields, float]]


def calls(series: Series) -> Points:
    for outcome, count in series.total().calls.items():
        yield {names.OUTCOME: outcome.value}, count


def status(series: Series) -> Points:
    states = [snapshot.state for snapshot in series.snapshots()]
    for state in State:
        yield {names.STATE: state.value}, states.count(state)


def modes(series: Series) -> Points:
    seen = [snapshot.mode for snapshot in series.snapshots()]
    for mode in Mode:
        yield {names.MODE: mode.value}, seen.count(mode)


def _in_shadow(series: Series) -> bool:
    return any(snapshot.mode is Mode.SHADOW for snapshot in series.snapshots())


def transitions(series: Series) -> Points:
    # Exported at zero, or a rate would miss the first one.
    usual_mode = Mode.SHADOW if _in_shadow(series) else Mode.NORMAL
    zeros = {(old, new, usual_mode): 0 for old, new in _USUAL_TRANSITIONS}
    for (old, new, mode), times in (zeros | series.total().transitions).items():
        yield {names.PREVIOUS_STATE: old.value, names.STATE: new.value, **mode_field(mode)}, times


def shadow_rejections(series: Series) -> Points:
    if (count := series.total().shadow_rejections) or _in_shadow(series):
        yield {}, count


def last_opened(series: Series) -> Points:
    yield {}, series.total().last_opened


def pressure(series: Series) -> Points:
    yield {}, max((snapshot.pressure for snapshot in series.snapshots()), default=0.0)


def active_calls(series: Series) -> Points:
    yield {}, sum(snapshot.active for snapshot in series.snapshots())


def admitted(series: Series) -> Points:
    shares = [each.admitted_share for each in series.snapshots() if each.admitted_share is not None]
    if shares:
        yield {}, min(shares)


def mode_field(mode: Mode) -> Fields:
    return {} if mode is Mode.NORMAL else {names.MODE: mode.value}
