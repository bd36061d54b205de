"""The instruments. All but the histogram are read at collection from the breakers' own tallies."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary, ref

from opentelemetry.metrics import CallbackOptions, MeterProvider, Observation, get_meter_provider

from tripwatch._fork import SharedLock, on_fork
from tripwatch.core.states import Mode, State
from tripwatch.telemetry import names
from tripwatch.telemetry.config import Fields
from tripwatch.telemetry.series import (
    ERROR_TYPES_PER_MEMBER,
    NAMED_MEMBERS,
    NAMED_MEMBERS_PER_GROUP,
    OTHER,
    Series,
    Source,
    registry,
)

DURATION_BUCKETS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)

_USUAL_TRANSITIONS = (
    (State.CLOSED, State.OPEN),
    (State.OPEN, State.HALF_OPEN),
    (State.HALF_OPEN, State.OPEN),
    (State.HALF_OPEN, State.CLOSED),
)

Points: TypeAlias = Iterator[tuple[Fields, float]]


def _calls(series: Series) -> Points:
    for outcome, calls in series.total().calls.items():
        yield {names.OUTCOME: outcome.value}, calls


def _status(series: Series) -> Points:
    states = [snapshot.state for snapshot in series.snapshots()]
    for state in State:
        yield {names.STATE: state.value}, states.count(state)


def _modes(series: Series) -> Points:
    modes = [snapshot.mode for snapshot in series.snapshots()]
    for mode in Mode:
        yield {names.MODE: mode.value}, modes.count(mode)


def _in_shadow(series: Series) -> bool:
    return any(snapshot.mode is Mode.SHADOW for snapshot in series.snapshots())


def _transitions(series: Series) -> Points:
    # Exported at zero, or a rate would miss the first one.
    usual_mode = Mode.SHADOW if _in_shadow(series) else Mode.NORMAL
    zeros = {(old, new, usual_mode): 0 for old, new in _USUAL_TRANSITIONS}
    for (old, new, mode), times in (zeros | series.total().transitions).items():
        yield {names.PREVIOUS_STATE: old.value, names.STATE: new.value, **mode_field(mode)}, times


def _shadow_rejections(series: Series) -> Points:
    if (calls := series.total().shadow_rejections) or _in_shadow(series):
        yield {}, calls


def _last_opened(series: Series) -> Points:
    yield {}, series.total().last_opened


def _pressure(series: Series) -> Points:
    yield {}, max((snapshot.pressure for snapshot in series.snapshots()), default=0.0)


def _active_calls(series: Series) -> Points:
    yield {}, sum(snapshot.active for snapshot in series.snapshots())


def _admitted(series: Series) -> Points:
    shares = [each.admitted_share for each in series.snapshots() if each.admitted_share is not None]
    if shares:
        yield {}, min(shares)


def mode_field(mode: Mode) -> Fields:
    return {} if mode is Mode.NORMAL else {names.MODE: mode.value}


class Meters:
    """One provider's instruments. They are made once, since the SDK drops a second callback."""

    def __init__(self, provider: MeterProvider, *, was_global: bool) -> None:
        self._provider = ref(provider)
        self._was_global = was_global
        self.stands_in = False
        """Whether a test has put this provider in place of the global one."""
        self.kept: dict[object, set[Series]] = {}
        """A stand-in's own series, which hide those of earlier breakers with the same name."""
        self.series: WeakValueDictionary[object, Series] = WeakValueDictionary()
        self.named_members: WeakSet[Series] = WeakSet()
        self.extras: dict[str, Any] = {}
        """Instruments that other parts make, by name."""
        self.meter = meter = provider.get_meter(names.SCOPE)
        self.duration = meter.create_histogram(
            names.CALL_DURATION,
            "s",
            "How long admitted calls took",
            explicit_bucket_boundaries_advisory=DURATION_BUCKETS,
        )
        counter, gauge = meter.create_observable_counter, meter.create_observable_gauge
        level = meter.create_observable_up_down_counter
        # The status comes first: reading it lets time act on idle circuits.
        for create, name, unit, description, read in (
            (level, names.STATUS, "{circuit}", "Circuits in each state", _status),
            (level, names.MODE_STATUS, "{circuit}", "Circuits in each mode", _modes),
            (level, names.ACTIVE_CALLS, "{call}", "Calls under way", _active_calls),
            (counter, names.CALLS, "{call}", "Calls by outcome", _calls),
            (counter, names.TRANSITIONS, "{transition}", "State changes", _transitions),
            (counter, names.SHADOW_REJECTIONS, "{call}", "Spared by shadow", _shadow_rejections),
            (gauge, names.LAST_OPENED, "s", "Unix time of the last trip, or 0", _last_opened),
            (gauge, names.PRESSURE, "1", "How near the circuit is to tripping", _pressure),
            (gauge, names.ADMITTED, "1", "Share of calls that ramp_up lets in", _admitted),
        ):
            combine = max if create is gauge else sum
            create(name, [partial(self._observe, read, combine)], unit, description)

    def _is_global(self) -> bool:
        return self._was_global or self._provider() is get_meter_provider()

    def _observe(
        self,
        read: Callable[[Series], Points],
        combine: Callable[[list[float]], float],
        options: CallbackOptions,
    ) -> list[Observation]:
        with registry.lock:
            # The global provider goes by several objects, and only one of them is called back.
            twins = [each for each in _meters.values() if each._is_global()]
            serving = twins if self.stands_in or self in twins else []
            every_series = list(self.series.values()) + [
                series
                for meters in serving
                if meters is not self
                for series in meters.series.values()
                if series.fields[names.NAME] not in self.kept
            ]
        points: dict[tuple[tuple[str, str | float], ...], list[float]] = {}
        for series in every_series:
            for labels, value in read(series):
                points.setdefault((*series.fields.items(), *labels.items()), []).append(value)
        return [Observation(combine(values), dict(key)) for key, values in points.items()]

    def series_for(self, name: str, attributes: Fields | None) -> Series:
        fields = dict(sorted({**(attributes or {}), names.NAME: name}.items()))
        with registry.lock:
            return self.series.setdefault(
                tuple(fields.items()) if attributes else name, Series(fields)
            )

    def keep(self, like: Series, source: Source) -> None:
        name = str(like.fields[names.NAME])
        series = self.series_for(name, like.fields)
        series.add(source)
        self.kept.setdefault(name, set()).add(series)


class Roster:
    """Gives a group's first keys a series each, and all later ones a single series to share."""

    def __init__(self, group: str) -> None:
        self._group = group
        self._series: dict[str, Series] = {}

    def series_for(self, meters: Meters, name: str, attributes: Fields | None) -> Series:
        with registry.lock:
            if name not in self._series and (
                len(self._series) >= NAMED_MEMBERS_PER_GROUP
                or len(meters.named_members) >= NAMED_MEMBERS
            ):
                name = f"{self._group}/{OTHER}"
            if name not in self._series:
                series = self._series[name] = meters.series_for(name, attributes)
                series.room = min(series.room, ERROR_TYPES_PER_MEMBER)
                meters.named_members.add(series)
            return self._series[name]


_meters: WeakKeyDictionary[MeterProvider, Meters] = WeakKeyDictionary()
_making = SharedLock()


def meters_for(provider: MeterProvider | None) -> Meters:
    current = get_meter_provider()
    provider = provider or current
    meters = _meters.get(provider)
    if meters is None:
        # Not under `registry`: making an instrument waits for a collection, which takes that lock.
        with _making.lock:
            meters = _meters.get(provider) or Meters(provider, was_global=provider is current)
            with registry.lock:
                _meters[provider] = meters
    return meters


def _forget_the_parents_totals() -> None:
    for meters in list(_meters.values()):
        for series in list(meters.series.values()):
            series.after_fork()


on_fork(_forget_the_parents_totals)
