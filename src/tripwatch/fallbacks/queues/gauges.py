"""A queue's depth and age, read from its storage at each collection."""

from collections.abc import Callable, Iterator
from functools import partial
from weakref import WeakMethod, ref

from opentelemetry.metrics import CallbackOptions, Observation

from tripwatch.fallbacks import names
from tripwatch.fallbacks.queues.storage import Depth, QueueError
from tripwatch.telemetry.metrics import Meters
from tripwatch.telemetry.providers import Providers
from tripwatch.telemetry.reporter import Reporter

# A queue that is out of reach must not use up the time that a collection has.
TIMEOUT = 1.0

# A plain dict, because a copy of it is atomic while other threads make queues.
_live: dict["ref[Gauges]", None] = {}


class Gauges(Providers):
    """Follows a breaker's `Telemetry` to whichever meter that means, for as long as it lives."""

    __slots__ = ("_faults", "_labels", "_measure")

    def __init__(
        self, name: str, measure: "WeakMethod[Callable[[float], Depth]]", reporter: Reporter
    ) -> None:
        config = reporter.providers.config
        self._labels = {**(config.attributes or {}), names.QUEUE_NAME: name}
        self._measure, self._faults = measure, reporter.faults
        super().__init__(config)
        _live[ref(self, _live.pop)] = None

    def connect(self) -> None:
        super().connect()
        meters = self.meters
        for name, unit, description in (
            (names.QUEUE_DEPTH, "{call}", "Deferred calls, by state"),
            (names.QUEUE_AGE, "s", "How long the oldest waiting call has waited"),
        ):
            if name not in meters.extras:
                meters.extras[name] = meters.meter.create_observable_gauge(
                    name, [partial(_observe, meters, name)], unit, description
                )

    def observations(self, instrument: str) -> Iterator[Observation]:
        try:
            depth = measure(TIMEOUT) if (measure := self._measure()) else None
        except QueueError as fault:
            self._faults("measuring a queue", fault)
            return
        if depth and instrument == names.QUEUE_AGE:
            yield Observation(depth.age, self._labels)
        elif depth:
            yield Observation(depth.waiting, self._labels | {names.QUEUE_STATE: names.WAITING})
            yield Observation(depth.set_aside, self._labels | {names.QUEUE_STATE: names.SET_ASIDE})


def _observe(meters: Meters, instrument: str, options: CallbackOptions) -> list[Observation]:
    return [
        observation
        for reference in _live.copy()
        if (gauges := reference()) is not None
        if meters.serves(gauges.meters)
        for observation in gauges.observations(instrument)
    ]
