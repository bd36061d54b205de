"""The fallback counter. It is observed, so that zeros outlast a meter provider being set late."""

from collections import Counter
from weakref import WeakSet

from opentelemetry.metrics import CallbackOptions, Observation

from tripwatch._fork import ForkSafeLock, reset_after_fork
from tripwatch.fallbacks import names
from tripwatch.telemetry.config import Fields
from tripwatch.telemetry.metrics import Meters

_all: "WeakSet[Uses]" = WeakSet()
_counting = ForkSafeLock()


class Uses:
    """One provider's counts."""

    def __init__(self, meters: Meters) -> None:
        self._meters = meters
        self._counts: Counter[tuple[tuple[str, str | float], ...]] = Counter()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._counts = Counter(dict.fromkeys(self._counts, 0))

    def _observe(self, options: CallbackOptions) -> list[Observation]:
        totals: Counter[tuple[tuple[str, str | float], ...]] = Counter()
        with _counting.value:
            for uses in _all:
                if self._meters.serves(uses._meters):
                    totals.update(uses._counts)
        return [Observation(times, dict(labels)) for labels, times in totals.items()]

    @classmethod
    def add(cls, meters: Meters, labels: Fields, times: int) -> None:
        with _counting.value:
            if is_new := names.FALLBACKS not in meters.extras:
                _all.add(meters.extras.setdefault(names.FALLBACKS, cls(meters)))
            uses: Uses = meters.extras[names.FALLBACKS]
            uses._counts[tuple(labels.items())] += times
        if is_new:  # Outside the lock, since this waits for a collection, which takes it.
            meters.meter.create_observable_counter(
                names.FALLBACKS, [uses._observe], "{call}", "Calls given to a fallback handler"
            )
