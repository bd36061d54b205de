"""The first half of the one path: admitting a call. `Call` is the second half."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tripwatch._fork import on_fork, reset_after_fork
from tripwatch.breaker.call import Call, running_probes, verdicts
from tripwatch.breaker.contention import wait_for
from tripwatch.breaker.errors import CircuitOpenError, ConcurrencyLimitError, RejectedError
from tripwatch.breaker.outbox import Outbox
from tripwatch.breaker.settings import Settings
from tripwatch.breaker.workers import Workers
from tripwatch.core import phases
from tripwatch.core.backoff import jitter_source
from tripwatch.core.latency import LatencyAverage
from tripwatch.core.machine import Machine
from tripwatch.core.phases import Closed, Forced, HalfOpen, Phase
from tripwatch.core.states import CLOSED, HALF_OPEN, OPEN, REJECTED, Snapshot
from tripwatch.core.totals import Totals
from tripwatch.telemetry import names
from tripwatch.telemetry.config import Telemetry
from tripwatch.telemetry.faults import FaultLog
from tripwatch.telemetry.limiter import SeriesLimiter
from tripwatch.telemetry.providers import Providers
from tripwatch.telemetry.readings import mode_field
from tripwatch.telemetry.reporter import Reporter, Subject

DEFAULT_WORKERS = 64


class Engine:
    """A machine with its lock, clock and totals. Adapters call `admit` and settle the `Call`."""

    __slots__ = (
        "__weakref__",
        "clock",
        "faults",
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
        self,
        name: str,
        settings: Settings,
        telemetry: Telemetry | None,
        clock: Callable[[], float],
        limiter: SeriesLimiter | None,
    ) -> None:
        self.name, self.settings, self.clock = name, settings, clock
        # Re-entrant, because the collector can finalise a guarded generator at any line.
        self.lock = threading.RLock()
        self.in_flight: set[Call] = set()
        self.workers: Workers | None = None
        self.shadow_admitted: set[Call] | None = None
        """Calls in flight that only shadow mode let in. They hold no `max_concurrent` place."""
        self.totals, self.latency = Totals(), LatencyAverage()
        providers = None if telemetry is None else Providers(telemetry)
        self.faults = FaultLog(name, providers)
        self.reporter = (
            None if providers is None else Reporter(name, providers, self.faults, limiter)
        )
        self.outbox = Outbox(self.totals, self.reporter, self.faults)
        self.outbox.listener = settings.on_state_change
        self.machine = Machine(name, settings, clock(), self.outbox.post, self.outbox.post_fault)
        reset_after_fork(self)
        if self.reporter is not None:
            self.reporter.enrol(self)

    def admit(self, subject: Subject = None, on_worker: bool = False) -> Call:
        """A call that must be settled, or a `RejectedError`."""
        # Filled in here, since an `__init__` would add a tenth to the cost of a call.
        call = Call()
        call.engine = self
        call.subject = subject
        call.span = call.context = call.notes = call.first_item_after = None
        call.phase = self.machine.unwatched
        if call.phase is not None and not on_worker and not self.settings.max_concurrent:
            clock = self.clock
            call.state, call.started = CLOSED, clock()
            self.in_flight.add(call)
        elif refusal := self._decide(call, on_worker):
            raise refusal.pop()  # A name for it would tie the error and this frame in a cycle.
        try:
            if self.reporter is not None:
                self.reporter.call_started(call)
            if self.outbox.pending:
                self._deliver_before(call)
        except BaseException as interruption:
            if self.workers is not None:
                self.workers.release(call)
            call.raised(interruption)
            raise
        return call

    def _deliver_before(self, call: Call) -> None:
        """A slow listener must not make a probe look slow."""
        with self.lock:
            self.machine.pause(call)
        self.outbox.deliver()
        with self.lock:
            self.machine.restart(call, self.clock())

    def _decide(self, call: Call, on_worker: bool) -> list[RejectedError] | None:
        machine, settings, clock, lock = self.machine, self.settings, self.clock, self.lock
        call.phase = None
        error: RejectedError | None = None
        try:
            if not lock.acquire(False):
                wait_for(lock)
            call.started = now = clock()
            machine.advance(now, call)
            phase = machine.phase
            call.state = state = phase.state
            if settings.shadow or type(phase) is Forced:
                call.notes = mode_field(machine.mode)
            # Limits come first, so that a call they turn away takes no probe's place.
            if (on_worker or settings.max_concurrent) and state is not OPEN:
                error = self._over_limit(on_worker)
            if self.workers and type(phase) is HalfOpen:
                self._forget_returned_probes(phase, self.workers)
            if error is None and not (state is HALF_OPEN and self._is_within_probe(phase)):
                reason = machine.admit(call, now)
                if reason is not None:
                    wait = phases.retry_after(phase, now)
                    error = CircuitOpenError(self.name, state, reason, wait)
            if error is None or settings.shadow:
                self._let_in(call, on_worker, error)
                return None
            self.totals.calls[REJECTED] += 1
        finally:
            lock.release()
        if (hear := verdicts.get()) is not None:
            hear(call, REJECTED, error)
        if self.reporter is not None:
            self.reporter.call_rejected(call, phase, error)
        if self.outbox.pending:
            self.outbox.deliver()
        return [error]

    def _forget_returned_probes(self, phase: HalfOpen, workers: Workers) -> None:
        for probe in list(phase.outage.probes):
            if probe not in self.in_flight and probe not in workers.abandoned:
                self.machine.released(probe)

    def _is_within_probe(self, phase: Phase) -> bool:
        """If so, the probe answers for this call."""
        return any(each.phase is phase and each in self.in_flight for each in running_probes.get())

    def _let_in(self, call: Call, on_worker: bool, shadow_admitted: RejectedError | None) -> None:
        self.in_flight.add(call)
        if shadow_admitted is not None:
            self.totals.shadow_rejections += 1
            self.shadow_admitted = self.shadow_admitted or set()
            self.shadow_admitted.add(call)
            call.notes = {
                **(call.notes or {}),
                names.WOULD_REJECT: True,
                names.REASON: shadow_admitted.reason,
            }
        if on_worker:
            self.workers = self.workers or Workers(self.name)
            if len(self.workers.busy) < self._worker_limit():
                self.workers.busy.add(call)

    def _over_limit(self, on_worker: bool) -> ConcurrencyLimitError | None:
        limit = self.settings.max_concurrent
        if limit and self._active() - len(self.shadow_admitted or ()) >= limit:
            return ConcurrencyLimitError(self.name, limit)
        if on_worker and self.workers and len(self.workers.busy) >= self._worker_limit():
            return ConcurrencyLimitError(self.name, self._worker_limit())
        return None

    def _worker_limit(self) -> int:
        return self.settings.max_concurrent or DEFAULT_WORKERS

    def _active(self) -> int:
        return len(self.in_flight) + (len(self.workers.abandoned) if self.workers else 0)

    @contextmanager
    def up_to_date(self) -> Iterator[float]:
        """Lock the machine, let time act on it and give the time. Changes are reported after."""
        try:
            with self.lock:
                now = self.clock()
                self.machine.advance(now)
                yield now
        finally:
            self.outbox.deliver()

    def snapshot(self) -> Snapshot:
        with self.up_to_date() as now:
            return self._snapshot(now)

    def observe(self) -> Snapshot:
        """A snapshot for a metric collection."""
        with self.lock:
            self.machine.advance(now := self.clock())
            snapshot = self._snapshot(now)
        self.outbox.deliver_from_collection()
        return snapshot

    def _snapshot(self, now: float) -> Snapshot:
        phase = self.machine.phase
        return Snapshot(
            name=self.name,
            state=phase.state,
            mode=self.machine.mode,
            reason=None if isinstance(phase, Closed) else phase.outage.reason,
            retry_after=phases.retry_after(phase, now),
            calls=self.totals.calls.copy(),
            active=self._active(),
            pressure=phases.pressure(phase, now),
            admitted_share=phases.admitted_share(phase, now) if self.settings.ramp_up else None,
            last_opened=self.totals.last_opened or None,
        )

    def after_fork(self) -> None:
        """The child keeps the circuit's state, but none of the parent's calls or totals."""
        self.lock = threading.RLock()
        self.in_flight.clear()
        self.workers = self.shadow_admitted = None
        self.machine.forget_calls()
        self.totals.clear()
        self.outbox.after_fork()


on_fork(jitter_source.seed)
