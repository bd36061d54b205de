"""Instruments whose values are read at each collection, and the histogram of durations.

Pushing a count to the SDK costs several times as much as the whole breaker, so the parts keep
their own counts, and describe how to read them with an `Instrument`.
"""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias
from weakref import ref

from opentelemetry.metrics import Meter, Observation

from tripwatch._fork import ForkSafeLock, reset_after_fork
from tripwatch.core.states import IGNORED, Outcome
from tripwatch.telemetry import names
from tripwatch.telemetry.config import Fields
from tripwatch.telemetry.limiter import Labels, Series, SeriesLabels, SeriesLimiter

DURATION_BUCKETS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)

Points: TypeAlias = Iterable[tuple[Labels, float]]

lock = ForkSafeLock()
"""Guards which sources and series exist. Nothing may wait for the SDK while it is held."""


@dataclass(frozen=True, eq=False)
class Instrument:
    name: str
    kind: Literal["counter", "up_down_counter", "gauge"]
    unit: str
    description: str
    read: Callable[[Any], Points]
    """A counter's is given the source's totals, and must not block. Others get its owner."""
    combine: Callable[[float, float], float] = operator.add
    """How the values of sources that share a series become one."""
    series_each: int = 1
    """How many series one circuit needs in an incident."""
    falls_to_zero: bool = False
    """Report 0 for a series that has no source left, since a pushed value would linger."""


class Source:
    """Something that is observed. Its totals outlive it until they have been read."""

    __slots__ = ("instruments", "labels", "owner", "totals")

    def __init__(
        self,
        owner: object,
        totals: object,
        labels: SeriesLabels,
        instruments: tuple[Instrument, ...],
    ) -> None:
        self.owner, self.totals = ref(owner), totals
        self.labels, self.instruments = labels, instruments


class Observed:
    """One instrument on one provider."""

    def __init__(self, instrument: Instrument) -> None:
        self.instrument, self.limiter = instrument, SeriesLimiter(instrument.series_each)

    def collect(self, sources: Callable[[], list[Source]]) -> list[Observation]:
        instrument, limiter = self.instrument, self.limiter
        # Owners are read outside the lock, since a queue's reader does I/O.
        readings = [
            (source.labels, list(instrument.read(owner)))
            for source in sources()
            if (owner := source.owner()) is not None
        ]
        zero_is_optional = instrument.kind != "gauge"
        values: dict[Series, float] = {}
        with lock.value:
            for who, points in readings:
                for labels, value in points:
                    if series := limiter.choose(who, labels, zero_is_optional and not value):
                        if series in values:
                            value = instrument.combine(values[series], value)
                        values[series] = value
            reported = limiter.series.values() if instrument.falls_to_zero else values
            return [Observation(values.get(series, 0), series.fields) for series in reported]


class ObservedCounter(Observed):
    """Adds each source's growth to a series, so a total never falls when sources come or go."""

    def __init__(self, instrument: Instrument) -> None:
        super().__init__(instrument)
        self.last_read: dict[Source, dict[Labels, float]] = {}
        reset_after_fork(self)

    def collect(self, sources: Callable[[], list[Source]]) -> list[Observation]:
        # The sources are listed under the lock, or one that is retired meanwhile would count twice.
        with lock.value:
            for source in sources():
                # A rate misses a series' first increment, so zeros get their series too.
                self._add_growth(source, with_zeros=True)
            return [Observation(each.total, each.fields) for each in self.limiter.series.values()]

    def _add_growth(self, source: Source, *, with_zeros: bool) -> None:
        before = self.last_read.get(source, {})
        now = self.last_read[source] = dict(self.instrument.read(source.totals))
        for labels, value in now.items():
            growth = value - before.get(labels, 0)
            if (growth or with_zeros) and (
                series := self.limiter.choose(source.labels, labels, optional=not growth)
            ):
                series.total += growth

    def retire(self, source: Source) -> None:
        """Read a source whose owner is gone for the last time."""
        self._add_growth(source, with_zeros=False)
        del self.last_read[source]

    def after_fork(self) -> None:
        """A child starts from zero. Each living source clears its own totals."""
        self.last_read = {}
        for series in self.limiter.series.values():
            series.total = 0


class Durations:
    """The histogram on one provider."""

    def __init__(self, meter: Meter) -> None:
        self._limiter = SeriesLimiter(series_each=4)
        self.record: Callable[..., None] = meter.create_histogram(
            names.CALL_DURATION,
            "s",
            "How long admitted calls took",
            explicit_bucket_boundaries_advisory=DURATION_BUCKETS,
        ).record

    def choose(self, who: SeriesLabels, outcome: Outcome, error_type: str | None) -> Fields:
        """The attributes to record with."""
        labels: Labels = ((names.OUTCOME, outcome.value),)
        if error_type is not None and outcome is not IGNORED:
            labels += ((names.ERROR_TYPE, error_type),)
        with lock.value:
            series = self._limiter.choose(who, labels)
        assert series is not None  # Only an optional point may get none.
        return series.fields
