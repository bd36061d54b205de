"""The one path of every call: `admit` gives a `Call` or raises, and `Call.settle` ends it."""

import math
import sys
from contextvars import Token
from types import TracebackType
from typing import Self, TypeAlias

from opentelemetry.context import Context, attach, detach, get_current
from opentelemetry.trace import ProxyTracer

from tripwatch._gc import collecting, is_finalising, postponed, run_outside_gc, run_postponed
from tripwatch.breaker.classify import Verdict, judge_error
from tripwatch.breaker.contention import wait_for
from tripwatch.breaker.engine import Engine, replaying, running_probes
from tripwatch.core.hangs import WAITING_CALLS
from tripwatch.core.latency import LONG_WAIT, SAMPLES
from tripwatch.core.phases import NOT_WAITING, HalfOpen
from tripwatch.core.states import (
    CLOSED,
    FAILURE,
    HALF_OPEN,
    IGNORED,
    SLOW,
    SUCCESS,
    TIMEOUT,
    Outcome,
)
from tripwatch.telemetry.fields import error_type_of
from tripwatch.telemetry.names import SCOPE
from tripwatch.telemetry.providers import get_global_tracer
from tripwatch.telemetry.reporter import Subject, TracedCall

Scope: TypeAlias = tuple[Token[tuple[TracedCall, ...]], Token[Context] | None]

# Python looks up a method of an imported name slowly, and every call needs this one.
_current_replay = replaying.get
# A success that waited less than this is counted without the lock. Only the GIL makes that safe.
_QUICK = LONG_WAIT if getattr(sys, "_is_gil_enabled", lambda: True)() else -math.inf


def admit(engine: Engine, subject: Subject = None, on_worker: bool = False) -> "Call":
    """A call that must be settled, or a `RejectedError`."""
    # The call is filled in here, since an `__init__` would add a tenth to its cost.
    call = Call()
    call.engine = engine
    call.subject = subject
    call.outcome = call.span = call.context = call.attributes = call.first_item_after = None
    call.was_left = False
    call.may_be_silent = _current_replay()  # A replay that hangs must move no circuit.
    machine, settings, clock = engine.machine, engine.settings, engine.clock
    phase, latency = machine.unrestricted, machine.latency
    # A healthy circuit admits without the lock, unless it is time to look for hung or slow calls.
    if (
        phase is not None
        and not on_worker
        and settings.max_concurrent is None
        and ((unanswered := latency.unanswered) < WAITING_CALLS or clock() < phase.next_hang_check)
        and (settings.slow_after is None or not machine.watched or clock() < machine.next_due)
    ):
        call.phase = phase
        call.state = CLOSED
        call.started = call.waiting_since = clock()
        call.number = phase.admitted = phase.admitted + 1
        latency.unanswered = unanswered + 1
        engine.in_flight.add(call)
        if settings.slow_after is not None and not call.may_be_silent:
            machine.watched[call] = None
    elif rejection := engine.decide(call, on_worker):
        raise rejection.pop()  # A name for it would tie the error and this frame in a cycle.
    try:
        if (reporter := engine.reporter) is not None:
            # `started` would find this out too, but most calls are spared its cost.
            try:
                traces = reporter.traces
                is_traced = (
                    type(get_global_tracer(SCOPE)) is not ProxyTracer
                    if traces.is_unknown
                    else traces.tracer
                )
            except Exception:
                is_traced = True
            if is_traced:
                reporter.started(call)
        if engine.outbox.pending:
            # A slow listener must not make a probe look slow.
            call.pause()
            engine.outbox.deliver()
            call.started = call.resume()
    except BaseException as interruption:
        if engine.workers is not None:
            engine.workers.release(call)
        call.raised(interruption)
        raise
    return call


class Call(TracedCall):
    """An admitted call. The first settlement wins, and later ones do nothing.

    In a `with` block the call is current, and an error that leaves the block settles it.
    """

    __slots__ = ("_scope", "engine", "outcome", "was_left")

    engine: Engine
    outcome: Outcome | None
    was_left: bool
    """Whether the caller has said that it wants no more."""

    # While it runs

    def __enter__(self) -> Self:
        self._scope = self.enter()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._scope is not None:
            self.leave(self._scope, resumable=True)
            self._scope = None
        if error is not None:
            self.raised(error)

    def enter(self) -> Scope | None:
        """Make this the current call. Pass the result, unless it is None, to `leave`."""
        is_probe = type(self.phase) is HalfOpen
        if (self.span is None and not is_probe) or (collecting and is_finalising()):
            return None
        probes = running_probes.get()
        mark = running_probes.set((*probes, self) if is_probe else probes)
        return mark, None if self.span is None or self.context is None else attach(self.context)

    def leave(self, scope: Scope, resumable: bool = False) -> None:
        if collecting and is_finalising():
            return
        mark, token = scope
        try:
            running_probes.reset(mark)
        except ValueError:
            return  # Another task or thread is finalising it, whose context was never changed.
        if token is not None:
            if resumable:  # A generator's own spans must stay current at its next step.
                self.context = get_current()
            detach(token)

    def pause(self) -> None:
        """The call waits on its own side, so it is neither slow nor hung."""
        self.waiting_since = NOT_WAITING
        if self.engine.settings.slow_after:
            with self.engine.lock:
                self.engine.machine.unwatch(self)

    def resume(self, may_be_silent: bool = False) -> float:
        """The call waits for the dependency. That wait is timed from now, which is returned."""
        engine, is_replay = self.engine, bool(_current_replay())
        now = engine.clock()
        if self.first_item_after is None:
            self.may_be_silent = may_be_silent or is_replay
            self.waiting_since = now
            if engine.settings.slow_after and not is_replay:
                with engine.lock:
                    engine.machine.watch(self)
                    # This comes second, since another thread may settle it without the lock.
                    if self not in engine.in_flight or self.first_item_after is not None:
                        engine.machine.unwatch(self)
        return now

    def first_item(self) -> None:
        engine = self.engine
        with engine.lock:
            if self.first_item_after is None and self in engine.in_flight:
                now, machine = engine.clock(), engine.machine
                if engine.settings.slow_after and _current_replay() and machine.is_slow(self, now):
                    self.phase = None  # A replay's slowness moves no circuit.
                machine.first_item(self, now)
        if engine.outbox.pending:
            engine.outbox.deliver()

    # How it ends

    def returned(self, result: object, final: bool = True, retry_after: float = 0.0) -> None:
        """A good result that is not `final` is a stream's first item, and settles nothing."""
        outcome = IGNORED
        try:
            failure_if = self.engine.settings.failure_if
            outcome = FAILURE if failure_if is not None and failure_if(result) else SUCCESS
        except Exception as fault:
            self.engine.emitter.fault("failure_if", fault)
        finally:
            if outcome is FAILURE:
                self.settle(FAILURE, "failure_if", None, retry_after)
            elif final or outcome is IGNORED:
                self.settle(outcome)
            else:
                self.first_item()

    def raised(
        self,
        error: BaseException,
        outcome: Outcome | None = None,
        error_type: str | None = None,
        retry_after: float | None = None,
    ) -> None:
        """An adapter's `outcome` takes the place of `failure_on`, but not of `ignore`."""
        settings, verdict = self.engine.settings, Verdict(IGNORED)
        try:
            verdict = judge_error(
                error,
                settings.ignore,
                settings.failure_on,
                self.engine.emitter.fault,
                outcome,
                self.engine.latency.is_too_short,
                self.engine.clock() - self.started,
            ) or Verdict(self.judge_cancellation())
        finally:
            if verdict.outcome is SUCCESS:
                self.settle(SUCCESS, None, error)
            else:
                error_type = error_type or verdict.error_type or error_type_of(error)
                wait = verdict.retry_after if retry_after is None else retry_after
                self.settle(verdict.outcome, error_type, error, wait)

    def judge_cancellation(self) -> Outcome:
        """Timeouts often arrive as cancellation, and then they count."""
        engine = self.engine
        hung = engine.latency.was_hung(
            self.waiting_since, engine.clock(), engine.settings.slow_after
        )
        return TIMEOUT if hung else IGNORED

    def settle(
        self,
        outcome: Outcome,
        error_type: str | None = None,
        error: BaseException | None = None,
        retry_after: float = 0.0,
    ) -> None:
        """End the call. A success that took too long becomes slow.

        `error_type` is for anything but a success. `retry_after` is how many seconds the
        dependency asked to be left alone.
        """
        engine = self.engine
        machine, clock, slow_after = engine.machine, engine.clock, engine.settings.slow_after
        now = clock()
        if (
            outcome is SUCCESS
            and machine.ignores_successes
            and (waited := now - self.waiting_since) < _QUICK
            and (slow_after is None or now - self.started <= slow_after)
            and not engine.shadow_admitted
        ):
            try:
                engine.in_flight.remove(self)
            except KeyError:
                return
            if slow_after is not None:
                machine.watched.pop(self, None)
            self.outcome = outcome
            engine.totals.calls[outcome] += 1
            # This is `latency.succeeded`, whose call would add a twentieth to the cost.
            latency = machine.latency
            latency.last_success, latency.unanswered = now, 0
            if waited >= 0.0:
                latency.average += (waited - latency.average) / SAMPLES
        elif (counted := self._count(outcome, error_type, retry_after)) is None:
            return
        elif counted is not outcome:
            outcome, error_type = counted, None
        if (reporter := engine.reporter) is not None:
            if collecting:
                run_outside_gc(reporter.ended, self, outcome, now - self.started, error_type)
            else:
                reporter.ended(self, outcome, now - self.started, error_type, error)
        if postponed:
            run_postponed()
        if engine.outbox.pending:
            engine.outbox.deliver()

    def _count(
        self, outcome: Outcome, error_type: str | None, retry_after: float
    ) -> Outcome | None:
        """Tell the machine, and give the final outcome, or None if the call had already ended."""
        if sys.is_finalizing():
            return None  # The interpreter has stopped the other threads, perhaps inside the lock.
        engine = self.engine
        machine, lock = engine.machine, engine.lock
        try:
            if not lock.acquire(False):
                wait_for(lock)
            try:
                engine.in_flight.remove(self)
            except KeyError:
                return None
            if engine.shadow_admitted:
                engine.shadow_admitted.discard(self)
            now = engine.clock()
            if engine.settings.slow_after is not None and machine.is_slow(self, now):
                was_left_early = outcome is IGNORED and self.first_item_after is not None
                if outcome is SUCCESS or was_left_early:
                    outcome, error_type = SLOW, None
            self.outcome = outcome
            engine.totals.calls[outcome] += 1
            if outcome is SUCCESS:
                machine.succeeded(self, now)
                machine.latency.succeeded(now, now - self.waiting_since)
            else:
                self._count_non_success(outcome, now, error_type, retry_after)
        except BaseException:  # Ctrl-C must not leave a slot taken.
            engine.in_flight.discard(self)
            machine.released(self)
            raise
        finally:
            lock.release()
        return outcome

    def _count_non_success(
        self, outcome: Outcome, now: float, error_type: str | None, retry_after: float
    ) -> None:
        engine = self.engine
        if outcome is IGNORED and self.was_left and self.first_item_after is not None:
            engine.machine.left(self, now)
        elif outcome is IGNORED or _current_replay():
            engine.machine.ignored(self, now)
        elif outcome is SLOW:
            engine.machine.failed(self, now)
        else:
            short_type = (error_type or outcome).rpartition(".")[2]
            engine.machine.failed(self, now, short_type, retry_after)
        if engine.workers is not None and engine.workers.abandon(self) and self.state is HALF_OPEN:
            engine.machine.mark_still_running(self)
