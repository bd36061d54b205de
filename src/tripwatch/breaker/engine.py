"""A state machine with its lock, clock, totals and signals. It decides which calls get in."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tripwatch._fork import on_fork, reset_after_fork
from tripwatch._gc import postponed, run_postponed
from tripwatch.breaker.contention import wait_for
from tripwatch.breaker.errors import CircuitOpenError, ConcurrencyLimitError, RejectedError
from tripwatch.breaker.outbox import Outbox
from tripwatch.breaker.settings import Settings
from tripwatch.breaker.workers import Workers
from tripwatch.core import phases
from tripwatch.core.backoff import jitter_source
from tripwatch.core.machine import Machine
from tripwatch.core.phases import Closed, Forced, HalfOpen, Open, Phase, retry_after
from tripwatch.core.states import CLOSED, HALF_OPEN, IGNORED, OPEN, REJECTED, Snapshot
from tripwatch.core.totals import Totals
from tripwatch.telemetry import names
from tripwatch.telemetry.changes import StateChangeSpan, mode_field
from tripwatch.telemetry.emitter import Emitter
from tripwatch.telemetry.reporter import CallReporter, TracedCall

DEFAULT_WORKERS = 64

running_probes: ContextVar[tuple[TracedCall, ...]] = ContextVar("running_probes", default=())
replaying: ContextVar[list[str] | None] = ContextVar("replaying", default=None)
"""Not empty while a deferred call is replayed. Its failures then move no circuit."""


class Engine:
    __slots__ = (
        "__weakref__",
        "clock",
        "emitter",
        "in_flight",
        "latency",
        "lock",
        "machine",
        "name",
        "outbox",
        "reporter",
        "settings",
        "shadow_admitted",
        "totals",
        "workers",
    )

    def __init__(
        self, name: str, settings: Settings, emitter: Emitter, clock: Callable[[], float]
    ) -> None:
        self.name, self.emitter, self.clock = name, emitter, clock
        self.reporter = None if emitter.config is None else CallReporter(emitter, emitter.config)
        # The lock is re-entrant, because the collector can finalise a generator at any line.
        self.lock = threading.RLock()
        self.in_flight: set[TracedCall] = set()
        self.workers: Workers | None = None
        self.shadow_admitted: set[TracedCall] | None = None
        """Calls in flight that only shadow mode let in. They hold no `max_concurrent` slot."""
        self.totals = Totals()
        self.outbox = Outbox(self.totals, emitter)
        self.machine = Machine(
            name, settings, clock(), self.outbox.post, self.outbox.post_fault, self.in_flight
        )
        self.latency = self.machine.latency
        self._apply_settings(settings)
        reset_after_fork(self)

    def _apply_settings(self, settings: Settings) -> None:
        self.settings = settings
        self.outbox.listener, self.totals.in_shadow = settings.on_state_change, settings.shadow

    def reconfigure(self, change: Callable[[Settings], Settings]) -> None:
        with self.lock_and_advance() as now:
            self._apply_settings(change(self.settings))
            self.machine.reconfigure(now, self.settings)

    # Admission

    def decide(self, call: TracedCall, on_worker: bool) -> list[RejectedError] | None:
        """Let the call in, or count and report its rejection and give that in a list."""
        machine, settings, clock, lock = self.machine, self.settings, self.clock, self.lock
        call.phase = None
        error: RejectedError | None = None
        try:
            if not lock.acquire(False):
                wait_for(lock)
            call.started = call.waiting_since = now = clock()
            phase = machine.phase
            if type(phase) is Open and now < phase.until and not settings.shadow:
                # Most rejections are these, and time and limits have nothing to add to them.
                call.state = state = OPEN
                error = CircuitOpenError(self.name, OPEN, phase.outage.reject(), phase.until - now)
            else:
                machine.advance(now, call)
                phase = machine.phase
                call.state = state = phase.state
                if settings.shadow or type(phase) is Forced:
                    call.attributes = mode_field(machine.mode)
                # Limits come first, so that a call they turn away takes no probe's slot.
                if (on_worker or settings.max_concurrent) and state is not OPEN:
                    error = self._over_limit(on_worker)
                if self.workers and type(phase) is HalfOpen:
                    self._forget_returned_probes(phase, self.workers)
                if error is None and not (state is HALF_OPEN and self._is_within_probe(phase)):
                    reason = machine.admit(call, now)
                    if reason is not None:
                        error = CircuitOpenError(self.name, state, reason, retry_after(phase, now))
                    elif call.may_be_silent:  # At admission, only a replay has this set.
                        machine.unwatch(call)
            if error is None or settings.shadow:
                self._let_in(call, on_worker, error)
                return None
            self.totals.calls[REJECTED] += 1
            incident = self.outbox.last_incident if state is not CLOSED else self.incident()
        finally:
            lock.release()
        if self.reporter is not None:
            self.reporter.rejected(call, error, incident)
        if self.outbox.pending:
            self.outbox.deliver()
        return [error]

    def _forget_returned_probes(self, phase: HalfOpen, workers: Workers) -> None:
        for probe in list(phase.outage.probes):
            if probe not in self.in_flight and probe not in workers.abandoned:
                self.machine.released(probe)

    def _is_within_probe(self, phase: Phase) -> bool:
        """A probe may call its own breaker, and then the probe answers for the inner call."""
        return any(each.phase is phase and each in self.in_flight for each in running_probes.get())

    def _let_in(self, call: TracedCall, on_worker: bool, rejection: RejectedError | None) -> None:
        self.in_flight.add(call)
        if rejection is not None:
            self.totals.shadow_rejections += 1
            self.shadow_admitted = self.shadow_admitted or set()
            self.shadow_admitted.add(call)
            call.add_attributes({names.WOULD_REJECT: True, names.REASON: rejection.reason})
        if on_worker:
            self.workers = self.workers or Workers(self.name)
            if len(self.workers.busy) < self._worker_limit():
                self.workers.busy.add(call)

    def _over_limit(self, on_worker: bool) -> ConcurrencyLimitError | None:
        limit = self.settings.max_concurrent
        if limit and self._slots_taken() >= limit:
            # Only some rejections scan for lost calls, so that the cost of one does not grow.
            rejections = self.totals.calls[REJECTED] + self.totals.shadow_rejections
            if rejections % (1 + len(self.in_flight) // 32) == 0:
                self._forget_lost_calls()
            if self._slots_taken() >= limit:
                return ConcurrencyLimitError(self.name, limit)
        if on_worker and self.workers and len(self.workers.busy) >= self._worker_limit():
            return ConcurrencyLimitError(self.name, self._worker_limit())
        return None

    def _slots_taken(self) -> int:
        return self.active() - len(self.shadow_admitted or ())

    def _forget_lost_calls(self) -> None:
        """Drop the calls that nothing refers to any more, which can never be settled.

        An exception from a signal handler can land between any two lines, so no `try` can make
        sure that an admitted call is settled. Weak references would double the cost of a call.
        """
        calls, only_in_a_set = [*self.in_flight], {TracedCall()}
        calls += only_in_a_set
        *counts, count_if_lost = map(sys.getrefcount, calls)
        for call, count in zip(calls, counts, strict=False):
            if count <= count_if_lost and call in self.in_flight:
                self.in_flight.remove(call)
                self.totals.calls[IGNORED] += 1
                self.machine.released(call)

    def _worker_limit(self) -> int:
        return self.settings.max_concurrent or DEFAULT_WORKERS

    # Reading

    def active(self) -> int:
        return len(self.in_flight) + (len(self.workers.abandoned) if self.workers else 0)

    def incident(self) -> StateChangeSpan | None:
        """What began the present outage, ramp-up, throttling or forced state. Hold the lock."""
        phase = self.machine.phase
        is_normal = type(phase) is Closed and not phase.ramp and not phase.throttling
        return None if is_normal else self.outbox.last_incident

    @contextmanager
    def lock_and_advance(self) -> Iterator[float]:
        """Lock the machine, let time act on it and give the time. Changes are reported after."""
        try:
            with self.lock:
                now = self.clock()
                self.machine.advance(now)
                yield now
        finally:
            if postponed:
                run_postponed()
            self.outbox.deliver()

    def snapshot(self) -> Snapshot:
        with self.lock_and_advance():
            if self.settings.max_concurrent:
                self._forget_lost_calls()
        return self.read_only_snapshot()

    def read_only_snapshot(self) -> Snapshot:
        """A snapshot that does not advance the state."""
        with self.lock:
            now, phase, incident = self.clock(), self.machine.phase, self.incident()
            present = (
                self.name,
                phase.state,
                self.machine.mode,
                outage.reason if (outage := phases.outage_of(phase)) else None,
                retry_after(phase, now),
                self.totals.calls.copy(),
                self.active(),
                phases.pressure(phase, now),
                phases.admitted_share(phase, now),
                self.totals.last_opened or None,
            )
        if incident is None or incident.outage is None:
            return Snapshot(*present)
        span = incident.span_context()
        return Snapshot(
            *present,
            since=incident.unix_time,
            cause=incident.outage.cause,
            rejected=incident.outage.rejected,
            trace_id=f"{span.trace_id:032x}" if span else None,
        )

    def after_fork(self) -> None:
        """The child keeps the circuit's state, but none of the parent's calls or totals."""
        self.lock = threading.RLock()
        self.in_flight.clear()
        self.workers = self.shadow_admitted = None
        self.machine.forget_calls()
        self.totals.clear()
        self.outbox.forget_pending()


on_fork(jitter_source.seed)
