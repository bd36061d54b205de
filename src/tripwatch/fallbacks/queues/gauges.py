"""A queue's depth and age, read from its storage at each collection."""

from collections.abc import Callable
from weakref import WeakMethod

from tripwatch.fallbacks import names
from tripwatch.fallbacks.queues.storage import Depth, QueueError
from tripwatch.telemetry.config import Telemetry
from tripwatch.telemetry.emitter import Emitter
from tripwatch.telemetry.instruments import Instrument, Points

# A queue that is out of reach must not use up the time that a collection has.
TIMEOUT = 1.0


class Gauges:
    def __init__(
        self, name: str, measure: "WeakMethod[Callable[[float], Depth]]", config: Telemetry
    ) -> None:
        self._measure, self._emitter = measure, Emitter(config, {names.QUEUE_NAME: name})
        self._emitter.observe(self, _INSTRUMENTS)

    def _read(self) -> Depth | None:
        try:
            return measure(TIMEOUT) if (measure := self._measure()) else None
        except QueueError as fault:
            self._emitter.fault("measuring a queue", fault)
            return None

    def depth(self) -> Points:
        if depth := self._read():
            yield ((names.QUEUE_STATE, names.WAITING),), depth.waiting
            yield ((names.QUEUE_STATE, names.SET_ASIDE),), depth.set_aside

    def age(self) -> Points:
        if depth := self._read():
            yield (), depth.age


_INSTRUMENTS = (
    Instrument(names.QUEUE_DEPTH, "gauge", "{call}", "Deferred calls, by state", Gauges.depth, max),
    Instrument(names.QUEUE_AGE, "gauge", "s", "The oldest waiting call's age", Gauges.age, max),
)
