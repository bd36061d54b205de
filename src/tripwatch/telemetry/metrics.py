"""The one registry of what is observed, and of the meter providers that observe it."""

import logging
from functools import partial
from weakref import WeakKeyDictionary, ref

from opentelemetry.metrics import CallbackOptions, MeterProvider, Observation, get_meter_provider

from tripwatch._fork import ForkSafeLock, reset_after_fork
from tripwatch.core.states import SUCCESS, Outcome
from tripwatch.telemetry import names, sdk
from tripwatch.telemetry.instruments import (
    Durations,
    Instrument,
    Observed,
    ObservedCounter,
    Source,
    lock,
)
from tripwatch.telemetry.limiter import Recorders, SeriesLabels
from tripwatch.telemetry.providers import stdlib_logger, write

MAX_CACHED_LABELS = 32

_instruments: dict[Instrument, None] = {}
_meters: "WeakKeyDictionary[MeterProvider, Meters]" = WeakKeyDictionary()
_global: list["Meters"] = []
# Making an instrument waits for any collection under way, which needs `lock`, so this is apart.
_making = ForkSafeLock()


class Meters:
    """One provider's instruments, and the sources that report to it."""

    def __init__(self, provider: MeterProvider) -> None:
        self._provider = ref(provider)
        self._meter = provider.get_meter(names.SCOPE)
        self._sources: list[Source] = []
        self._prune_at = 8
        self._has_warned = False
        self.observed: dict[Instrument, Observed] = {}
        self.histogram = Durations(self._meter)
        self.mirrors: tuple[Meters, ...] = ()
        """Other providers that report the same sources."""
        reset_after_fork(self)
        with _making.value:
            with lock.value:
                _meters[provider] = self
            for instrument in _instruments:
                self._create(instrument)

    def _create(self, instrument: Instrument) -> None:
        observed = (ObservedCounter if instrument.kind == "counter" else Observed)(instrument)
        with lock.value:
            self.observed[instrument] = observed
        create = getattr(self._meter, f"create_observable_{instrument.kind}")
        callback = partial(self._collect, observed)
        create(instrument.name, [callback], instrument.unit, instrument.description)

    def set_mirrors(self, *mirrors: "Meters") -> None:
        with lock.value:
            self.mirrors = mirrors
            for source in self._sources:
                source.labels.cache.clear()

    def recorders(self, who: SeriesLabels, outcome: Outcome, error_type: str | None) -> Recorders:
        """How to record a duration. For a success, the result is kept at `who.cache[SUCCESS]`."""
        key, cache = outcome if outcome is SUCCESS else (outcome, error_type), who.cache
        if (found := cache.get(key)) is None:
            with lock.value:
                if len(cache) >= MAX_CACHED_LABELS:
                    cache.clear()
                histograms = [each.histogram for each in (self, *self.mirrors)]
                cache[key] = found = [
                    (each.record, each.choose(who, outcome, error_type)) for each in histograms
                ]
        return found

    def add(self, source: Source) -> None:
        if not all(instrument in _instruments for instrument in source.instruments):
            _declare(source.instruments)
        with lock.value:
            if len(self._sources) >= self._prune_at:
                self.prune()
            self._sources.append(source)

    def prune(self) -> None:
        """Read the totals of sources whose owner is gone for the last time, and forget them."""
        with lock.value:
            dead = dict.fromkeys(source for source in self._sources if source.owner() is None)
            for meters in list(_meters.values()):
                for source in dead if meters._reports(self) else ():
                    for instrument in source.instruments:
                        # A provider that is still making its instruments has read nothing yet.
                        if isinstance(counter := meters.observed.get(instrument), ObservedCounter):
                            counter.retire(source)
            self._sources = [source for source in self._sources if source not in dead]
            self._prune_at = 2 * len(self._sources) + 8

    def _reports(self, other: "Meters") -> bool:
        # A provider that was given by name and then made global has two `Meters`. The SDK calls
        # back only the first, so each reports the sources of both.
        return other is self or self in other.mirrors or (self._is_global() and other._is_global())

    def _is_global(self) -> bool:
        return self in _global or self._provider() is get_meter_provider()

    def sources(self) -> list[Source]:
        with lock.value:
            reported = filter(self._reports, list(_meters.values()))
            return [source for meters in reported for source in meters._sources]

    def _collect(self, observed: Observed, options: CallbackOptions) -> list[Observation]:
        def sources() -> list[Source]:
            return [each for each in self.sources() if observed.instrument in each.instruments]

        observations = observed.collect(sources)
        if observed.limiter.is_full and not self._has_warned:
            self._has_warned = True
            reason = (
                f"{observed.instrument.name} is at its limit of {observed.limiter.limit} series, "
                "so further circuits are reported as _OTHER; see set_series_limit"
            )
            write(stdlib_logger, logging.WARNING, names.FAULT_EVENT, {names.REASON: reason})
        return observations

    def after_fork(self) -> None:
        """The last totals of a source that is gone belong to the parent."""
        self._sources = [source for source in self._sources if source.owner() is not None]
        # The SDK would have each child repeat the durations that the parent recorded.
        provider = get_meter_provider() if self in _global else self._provider()
        sdk.reset_metrics(provider, names.SCOPE)


def _declare(instruments: tuple[Instrument, ...]) -> None:
    with _making.value:
        for instrument in instruments:
            if instrument not in _instruments:
                for meters in list(_meters.values()):
                    meters._create(instrument)
                _instruments[instrument] = None


def meters_for(provider: MeterProvider | None) -> Meters:
    """None means the global provider, even if that is set later."""
    if provider is None and _global:
        return _global[0]
    with _making.value:
        current = get_meter_provider()
        if provider is not None and provider is not current:
            return _meters.get(provider) or Meters(provider)
        if not _global:
            _global.append(_meters.get(current) or Meters(current))
        return _global[0]


def mirror_to(provider: MeterProvider) -> None:
    """Have a further provider report everything that goes to the global one."""
    with _making.value:
        meters = meters_for(None)
        meters.set_mirrors(*meters.mirrors, meters_for(provider))
