"""All that the fleet and the operator's commands may see of a circuit, and do to it."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol, runtime_checkable

from opentelemetry.trace import SpanContext

from tripwatch.breaker.engine import Engine
from tripwatch.core.phases import Closed, Forced, HalfOpen, Open, Outage
from tripwatch.core.states import SUCCESS, Snapshot, State, StateChange
from tripwatch.telemetry.changes import TracedOrigin
from tripwatch.telemetry.emitter import Emitter


class SharedCircuit:
    """Reading does not advance the state, since only a call should make a circuit half-open."""

    __slots__ = ("_engine", "_machine")

    def __init__(self, engine: Engine) -> None:
        self._engine, self._machine = engine, engine.machine

    def weak(self) -> Callable[[], "SharedCircuit | None"]:
        """Like a weak reference, so that whoever keeps it does not keep the breaker alive."""
        reference = weakref.ref(self._engine)
        return lambda: SharedCircuit(engine) if (engine := reference()) else None

    def subscribe(self, callback: Callable[[StateChange], object]) -> None:
        self._engine.outbox.subscribers += (callback,)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold this to read several facts at once, or to change the circuit. Do no I/O in it."""
        try:
            with self._engine.lock:
                yield
        finally:
            self._engine.outbox.deliver()

    # Reading

    @property
    def name(self) -> str:
        return self._engine.name

    @property
    def emitter(self) -> Emitter:
        return self._engine.emitter

    @property
    def state(self) -> State:
        return self._machine.phase.state

    @property
    def is_shadow(self) -> bool:
        return self._engine.settings.shadow

    @property
    def has_incident(self) -> bool:
        """False for a circuit that is simply closed. It is much cheaper than a snapshot."""
        with self._engine.lock:
            return self._engine.incident() is not None

    @property
    def force_token(self) -> object | None:
        """While the state is forced, a token that is new for each time it is forced."""
        phase = self._machine.phase
        return phase if isinstance(phase, Forced) else None

    @property
    def outage(self) -> Outage | None:
        """The outage of a circuit that is open or half-open, and not forced."""
        phase = self._machine.phase
        return phase.outage if isinstance(phase, Open | HalfOpen) else None

    @property
    def has_recovered(self) -> bool:
        """Whether it is closed because probes passed, and not because it was reset."""
        phase = self._machine.phase
        return isinstance(phase, Closed) and phase.after_outage

    @property
    def failed_rounds(self) -> int:
        return self._machine.failed_rounds

    @property
    def wait(self) -> float:
        """The seconds that are left of an open circuit's own wait."""
        phase = self._machine.phase
        return phase.until - self.now() if isinstance(phase, Open) else 0.0

    @property
    def may_probe(self) -> bool:
        phase = self._machine.phase
        if isinstance(phase, Open):
            return self.now() >= phase.until + phase.probe_delay
        return isinstance(phase, HalfOpen)

    @property
    def probes_passed(self) -> int:
        phase = self._machine.phase
        return phase.passed if isinstance(phase, HalfOpen) else 0

    @property
    def probing_since(self) -> float | None:
        """When the oldest probe that holds a slot began."""
        phase = self._machine.phase
        slots = phase.probe_slots if isinstance(phase, HalfOpen) else ()
        return next((probe.started for probe in slots), None)

    @property
    def calls(self) -> tuple[int, int]:
        """How many calls have ended, and how many are under way."""
        return sum(self._engine.totals.calls.values()), len(self._engine.in_flight)

    @property
    def successes(self) -> int:
        return self._engine.totals.calls[SUCCESS]

    def now(self) -> float:
        """The time on the breaker's own clock."""
        return self._engine.clock()

    def trip_span(self) -> SpanContext | None:
        """Call it outside `locked`, since it may start the span."""
        incident = self._engine.outbox.last_incident
        return incident.span_context() if incident else None

    def snapshot(self) -> Snapshot:
        return self._engine.snapshot()

    def read_only_snapshot(self) -> Snapshot:
        """A snapshot that does not advance the state. Call it outside `locked`."""
        return self._engine.read_only_snapshot()

    # Changing

    def hold_open(self, wait: float, probe_delay: float, reason: str, origin: TracedOrigin) -> None:
        """Send no probe for `wait` seconds, nor for `probe_delay` more while others probe."""
        self._machine.hold_open(self.now(), wait, reason, origin, probe_delay)

    def cancel_probe_delay(self) -> None:
        self._machine.cancel_probe_delay()

    def adopt_failed_rounds(self, rounds: int) -> None:
        self._machine.adopt_failed_rounds(rounds)

    def force(self, state: State, duration: float, reason: str, origin: TracedOrigin) -> None:
        self._machine.force(self.now(), state, duration, reason, origin)

    def close(self, reason: str, origin: TracedOrigin, *, with_ramp_up: bool = False) -> None:
        self._machine.close(self.now(), reason, origin, with_ramp_up=with_ramp_up)


@runtime_checkable
class Store(Protocol):
    def attach(self, circuit: SharedCircuit) -> None:
        """Share this breaker's state from now on, without keeping it alive."""


on_new_circuit: list[Callable[[SharedCircuit], object]] = []
"""Each is called with every breaker that is made, before its first call."""
