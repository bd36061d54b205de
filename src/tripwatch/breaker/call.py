"""The second half of the one path: judging an admitted call, and settling it once."""

from collections.abc import Callable
from contextvars import ContextVar, Token
from typing import TYPE_CHECKING, TypeAlias

from opentelemetry.context import Context, attach, detach, get_current

from tripwatch._gc import collecting, is_finalising
from tripwatch.breaker.classify import is_rejection, names_kind_of
from tripwatch.breaker.contention import wait_for
from tripwatch.core.phases import HalfOpen
from tripwatch.core.states import FAILURE, HALF_OPEN, IGNORED, SLOW, SUCCESS, TIMEOUT, Outcome
from tripwatch.telemetry.config import Fields
from tripwatch.telemetry.fields import error_type_of
from tripwatch.telemetry.reporter import TracedCall

if TYPE_CHECKING:
    from tripwatch.breaker.engine import Engine

running_probes: ContextVar[tuple["Call", ...]] = ContextVar("running_probes", default=())

Hearer: TypeAlias = Callable[["Call", Outcome, BaseException | None], None]
verdicts: ContextVar[Hearer | None] = ContextVar("verdicts", default=None)
"""How a fallback hears the ending of every call made beneath it."""

Scope: TypeAlias = tuple[Token[tuple["Call", ...]], Token[Context] | None]


class Call(TracedCall):
    """An admitted call. The first settlement wins; later ones do nothing."""

    __slots__ = ("engine",)

    engine: "Engine"

    def enter(self) -> Scope | None:
        """Make this the current call, while guarded code runs. Pass the result to `leave`."""
        is_probe = type(self.phase) is HalfOpen
        if (self.context is None and not is_probe) or (collecting and is_finalising()):
            return None
        probes = running_probes.get()
        mark = running_probes.set((*probes, self) if is_probe else probes)
        return mark, None if self.context is None else attach(self.context)

    def leave(self, scope: Scope, *, resumable: bool = False) -> None:
        if collecting and is_finalising():
            return
        mark, token = scope
        try:
            running_probes.reset(mark)
        except ValueError:
            return  # Finalised from another task or thread, whose context was never changed.
        if token is not None:
            if resumable:  # A generator's own spans stay current inside it.
                self.context = get_current()
            detach(token)

    def returned(self, result: object, attributes: Fields | None = None) -> None:
        outcome = IGNORED
        try:
            outcome = self.judge_result(result)
        finally:
            self.settle(outcome, "failure_if" if outcome is FAILURE else None, None, attributes)

    def judge_result(self, result: object) -> Outcome:
        failure_if = self.engine.settings.failure_if
        try:
            return FAILURE if failure_if is not None and failure_if(result) else SUCCESS
        except Exception as fault:
            self.engine.faults("failure_if", fault)
            return IGNORED

    def raised(self, error: BaseException, attributes: Fields | None = None) -> None:
        outcome = IGNORED
        try:
            if isinstance(error, Exception):
                if not self.ignores(error):
                    outcome = FAILURE if self.engine.settings.failure_on(error) else SUCCESS
            elif names_kind_of(self.engine.settings.ignore, error):
                outcome = IGNORED
            elif names_kind_of(self.engine.settings.failure_on, error):
                outcome = FAILURE
            # The rest is how asyncio, trio and gevent cancel.
            elif not isinstance(error, KeyboardInterrupt | SystemExit | GeneratorExit):
                outcome = self.judge_cancellation()
        except Exception as fault:
            self.engine.faults("failure_on", fault)
        finally:
            error_type = None if outcome is SUCCESS else error_type_of(error)
            self.settle(outcome, error_type, error, attributes)

    def ignores(self, error: BaseException) -> bool:
        try:
            return is_rejection(error) or bool(self.engine.settings.ignore(error))
        except Exception as fault:
            self.engine.faults("ignore", fault)
            return True

    def judge_cancellation(self) -> Outcome:
        """Timeouts often arrive as cancellation, and then they count."""
        engine = self.engine
        if self.first_item_after is not None:
            return IGNORED
        hung = engine.latency.was_hung(self.started, engine.clock(), engine.settings.slow_after)
        return TIMEOUT if hung else IGNORED

    def delivered(self) -> None:
        """A stream's first item came."""
        engine = self.engine
        with engine.lock:
            if self.first_item_after is None and self in engine.in_flight:
                now = engine.clock()
                engine.machine.delivered(self, now)
                if not engine.machine.is_slow(self, now):
                    engine.latency.succeeded(now, now - self.started)
        engine.outbox.deliver()

    def settle(
        self,
        outcome: Outcome,
        error_type: str | None = None,
        error: BaseException | None = None,
        attributes: Fields | None = None,
        pushback: float = 0.0,
    ) -> None:
        """End the call. A success that took too long becomes slow.

        `error_type` is for anything but a success. `attributes` go on the span and the log
        record. `pushback` is how many seconds the server asked to be left alone.
        """
        engine = self.engine
        machine, clock, lock = engine.machine, engine.clock, engine.lock
        try:
            if not lock.acquire(False):
                wait_for(lock)
            try:
                engine.in_flight.remove(self)
            except KeyError:
                return
            if engine.shadow_admitted:
                engine.shadow_admitted.discard(self)
            now = clock()
            if engine.settings.slow_after and machine.is_slow(self, now):
                was_left_early = outcome is IGNORED and self.first_item_after is not None
                if outcome is SUCCESS or was_left_early:
                    outcome, error_type = SLOW, None
            engine.totals.calls[outcome] += 1
            if outcome is SUCCESS:
                if not machine.at_rest:
                    machine.succeeded(self, now)
                if self.first_item_after is None:
                    engine.latency.succeeded(now, now - self.started)
            else:
                self._count_setback(outcome, now, error_type, pushback)
        except BaseException:  # Ctrl-C must not leave a place taken.
            engine.in_flight.discard(self)
            machine.released(self)
            raise
        finally:
            lock.release()
        if (hear := verdicts.get()) is not None:
            hear(self, outcome, error)
        if (reporter := engine.reporter) is not None:
            took = now - self.started
            if collecting and is_finalising():
                engine.outbox.postpone(
                    reporter.call_ended, self, outcome, took, error_type, None, attributes
                )
            else:
                reporter.call_ended(self, outcome, took, error_type, error, attributes)
        if engine.outbox.pending:
            engine.outbox.deliver()

    def _count_setback(
        self, outcome: Outcome, now: float, error_type: str | None, pushback: float
    ) -> None:
        engine = self.engine
        if outcome is IGNORED:
            engine.machine.released(self)
        elif outcome is SLOW:
            engine.machine.failed(self, now)
        else:
            engine.machine.failed(self, now, (error_type or outcome).rpartition(".")[2], pushback)
        if engine.workers is not None and engine.workers.abandon(self) and self.state is HALF_OPEN:
            engine.machine.still_hangs(self)
