"""Instruments whose values are read at each collection, and the histogram of durations.

Pushing a count to the SDK costs several times as much as the whole breaker, so the parts keep
their own counts, and describe how to read them with an `Instrument`.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias
from weakref import ref

from opentelemetry.metrics import Meter, Observation

from tripwatch._fork import ForkSafeLock
from tripwatch.core.states import IGNORED, SUCCESS, Outcome
from tripwatch.telemetry import names
from tripwatch.telemetry.config import Fields
from tripwatch.telemetry.limiter import Labels, SeriesLabels, SeriesLimiter

DURATION_BUCKETS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
MAX_CACHED_LABELS = 32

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
    combine: Callable[[list[float]], float] = sum
    """How the values of sources that share a series become one."""
    width: int = 1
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
        self.instrument, self.limiter = instrument, SeriesLimiter(instrument.width)

    def collect(self, sources: Callable[[], list[Source]]) -> list[Observation]:
        instrument, limiter = self.instrument, self.limiter
        points = [
            (source.labels, labels, value)
            for source in sources()
            if (owner := source.owner()) is not None
            for labels, value in instrument.read(owner)
        ]
        values: dict[Labels, list[float]] = {}
        with lock.value:
            for who, labels, value in points:
                is_optional = not value and instrument.kind != "gauge"
                if key := limiter.choose(who, labels, optional=is_optional):
                    values.setdefault(key, []).append(value)
            return [
                Observation(instrument.combine(values.get(key, [0])), fields)
                for key, fields in limiter.series.items()
                if key in values or instrument.falls_to_zero
            ]

    def retire(self, source: Source) -> None:
        """The source's owner is gone, and the source will not be seen again."""

    def after_fork(self) -> None:
        pass


class ObservedCounter(Observed):
    """Adds each source's growth to a series, so a total never falls when sources come or go."""

    def __init__(self, instrument: Instrument) -> None:
        super().__init__(instrument)
        self._totals: dict[Labels, float] = {}
        self.last_read: dict[Source, dict[Labels, float]] = {}

    def collect(self, sources: Callable[[], list[Source]]) -> list[Observation]:
        # The sources are listed under the lock, or one that is retired meanwhile would count twice.
        with lock.value:
            for source in sources():
                # A rate misses a series' first increment, so zeros get their series too.
                self._add_growth(source, with_zeros=True)
            return [
                Observation(self._totals.get(key, 0), fields)
                for key, fields in self.limiter.series.items()
            ]

    def _add_growth(self, source: Source, *, with_zeros: bool) -> None:
        before = self.last_read.get(source, {})
        now = self.last_read[source] = dict(self.instrument.read(source.totals))
        for labels, value in now.items():
            growth = value - before.get(labels, 0)
            if (growth or with_zeros) and (
                key := self.limiter.choose(source.labels, labels, optional=not growth)
            ):
                self._totals[key] = self._totals.get(key, 0) + growth

    def retire(self, source: Source) -> None:
        self._add_growth(source, with_zeros=False)
        del self.last_read[source]

    def after_fork(self) -> None:
        self._totals, self.last_read = {}, {}


class Durations:
    """The histogram on one provider."""

    def __init__(self, meter: Meter) -> None:
        self._limiter = SeriesLimiter(width=4)
        self.record = meter.create_histogram(
            names.CALL_DURATION,
            "s",
            "How long admitted calls took",
            explicit_bucket_boundaries_advisory=DURATION_BUCKETS,
        ).record

    def choose(self, who: SeriesLabels, outcome: Outcome, error_type: str | None) -> Fields:
        """The attributes to record with. Those of a success are also at `who.cache[self]`."""
        key = self if outcome is SUCCESS else (self, outcome, error_type)
        if fields := who.cache.get(key):
            return fields
        labels: Labels = ((names.OUTCOME, outcome.value),)
        if error_type is not None and outcome is not IGNORED:
            labels += ((names.ERROR_TYPE, error_type),)
        with lock.value:
            fields = self._limiter.series[self._limiter.choose(who, labels) or ()]
            if len(who.cache) >= MAX_CACHED_LABELS:
                who.cache.clear()
            who.cache[key] = fields
        return fields
