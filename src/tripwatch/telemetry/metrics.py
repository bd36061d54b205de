"""The instruments. All but the histogram are read at collection from the breakers' own tallies."""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary, ref

from opentelemetry.metrics import CallbackOptions, MeterProvider, Observation, get_meter_provider

from tripwatch._fork import ForkSafeLock, on_fork
from tripwatch.telemetry import names, readings
from tripwatch.telemetry.config import Fields
from tripwatch.telemetry.series import Series, Source, registry

DURATION_BUCKETS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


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
            (level, names.STATUS, "{circuit}", "Circuits in each state", readings.status),
            (level, names.MODE_STATUS, "{circuit}", "Circuits in each mode", readings.modes),
            (level, names.ACTIVE_CALLS, "{call}", "Calls under way", readings.active_calls),
            (counter, names.CALLS, "{call}", "Calls by outcome", readings.calls),
            (counter, names.TRANSITIONS, "{transition}", "State changes", readings.transitions),
            (
                counter,
                names.SHADOW_REJECTIONS,
                "{call}",
                "Spared by shadow",
                readings.shadow_rejections,
            ),
            (gauge, names.LAST_OPENED, "s", "The last trip's time, or 0", readings.last_opened),
            (gauge, names.PRESSURE, "1", "How near the circuit is to tripping", readings.pressure),
            (gauge, names.ADMITTED, "1", "Share of calls that ramp_up lets in", readings.admitted),
        ):
            combine = max if create is gauge else sum
            create(name, [partial(self._observe, read, combine)], unit, description)

    def _is_global(self) -> bool:
        return self._was_global or self._provider() is get_meter_provider()

    def serves(self, other: "Meters") -> bool:
        """The global provider goes by several objects, and only one of them is called back."""
        return other is self or (self._is_global() and other._is_global())

    def _observe(
        self,
        read: Callable[[Series], readings.Points],
        combine: Callable[[list[float]], float],
        options: CallbackOptions,
    ) -> list[Observation]:
        with registry.value:
            every_series = [
                series
                for meters in _meters.values()
                if self.serves(meters) or (self.stands_in and meters._is_global())
                for series in meters.series.values()
                if meters is self or series.fields[names.NAME] not in self.kept
            ]
        points: dict[tuple[tuple[str, str | float], ...], list[float]] = {}
        for series in every_series:
            for labels, value in read(series):
                points.setdefault((*series.fields.items(), *labels.items()), []).append(value)
        return [Observation(combine(values), dict(key)) for key, values in points.items()]

    def series_for(self, name: str, attributes: Fields | None) -> Series:
        fields = dict(sorted({**(attributes or {}), names.NAME: name}.items()))
        with registry.value:
            return self.series.setdefault(
                tuple(fields.items()) if attributes else name, Series(fields)
            )

    def keep(self, like: Series, source: Source) -> None:
        name = str(like.fields[names.NAME])
        series = self.series_for(name, like.fields)
        series.add(source)
        self.kept.setdefault(name, set()).add(series)


_meters: WeakKeyDictionary[MeterProvider, Meters] = WeakKeyDictionary()
_making = ForkSafeLock()


def meters_for(provider: MeterProvider | None) -> Meters:
    current = get_meter_provider()
    provider = provider or current
    meters = _meters.get(provider)
    if meters is None:
        # Not under `registry`: making an instrument waits for a collection, which takes that lock.
        with _making.value:
            meters = _meters.get(provider) or Meters(provider, was_global=provider is current)
            with registry.value:
                _meters[provider] = meters
    return meters


def _forget_the_parents_totals() -> None:
    for meters in list(_meters.values()):
        for series in list(meters.series.values()):
            series.after_fork()


on_fork(_forget_the_parents_totals)
