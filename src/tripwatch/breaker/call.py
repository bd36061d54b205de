"""The second half of the one path: judging an admitted call, and settling it once."""

from collections.abc import Callable
from contextvars import ContextVar, Token
from typing import TYPE_CHECKING, TypeAlias

from opentelemetry.context import Context, attach, detach, get_current

from tripwatch._collector import collecting, is_finalising
from tripwatch.breaker.classify import is_rejection, names_kind_of
from tripwatch.breaker.contention import wait_for
from tripwatch.core.phases import HalfOpen
from tripwatch.core.states import FAILURE, HALF_OPEN, IGNORED, SLOW, SUCCESS, TIMEOUT, Outcome
from tripwatch.telemetry.config import Fields
from tripwatch.telemetry.faults import error_type_of
from tripwatch.telemetry.reporter import Reported

if TYPE_CHECKING:
    from tripwatch.breaker.gate import Gate

running_probes: ContextVar[tuple["Call", ...]] = ContextVar("running_probes", default=())

Hearer: TypeAlias = Callable[["Call", Outcome, BaseException | None], None]
verdicts: ContextVar[Hearer | None] = ContextVar("verdicts", default=None)
"""How a fallback hears the ending of every call made beneath it."""

Scope: TypeAlias = tuple[Token[tuple["Call", ...]], Token[Context] | None]


class Call(Reported):
    """An admitted call. The first settlement wins; later ones do nothing."""

    __slots__ = ("gate",)

    gate: "Gate"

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
        failure_if = self.gate.settings.failure_if
        try:
            return FAILURE if failure_if is not None and failure_if(result) else SUCCESS
        except Exception as fault:
            self.gate.faults("failure_if", fault)
            return IGNORED

    def raised(self, error: BaseException, attributes: Fields | None = None) -> None:
        outcome = IGNORED
        try:
            if isinstance(error, Exception):
                if not self.ignores(error):
                    outcome = FAILURE if self.gate.settings.failure_on(error) else SUCCESS
            elif names_kind_of(self.gate.settings.ignore, error):
                outcome = IGNORED
            elif names_kind_of(self.gate.settings.failure_on, error):
                outcome = FAILURE
            # The rest is how asyncio, trio and gevent cancel.
            elif not isinstance(error, KeyboardInterrupt | SystemExit | GeneratorExit):
                outcome = self.judge_cancellation()
        except Exception as fault:
            self.gate.faults("failure_on", fault)
        finally:
            error_type = None if outcome is SUCCESS else error_type_of(error)
            self.settle(outcome, error_type, error, attributes)

    def ignores(self, error: BaseException) -> bool:
        try:
            return is_rejection(error) or bool(self.gate.settings.ignore(error))
        except Exception as fault:
            self.gate.faults("ignore", fault)
            return True

    def judge_cancellation(self) -> Outcome:
        """Timeouts often arrive as cancellation, and then they count."""
        gate = self.gate
        if self.first_item_after is not None:
            return IGNORED
        hung = gate.pace.was_hung(self.started, gate.clock(), gate.settings.slow_after)
        return TIMEOUT if hung else IGNORED

    def delivered(self) -> None:
        """A stream's first item came."""
        gate = self.gate
        with gate.lock:
            if self.first_item_after is None and self in gate.in_flight:
                now = gate.clock()
                gate.machine.delivered(self, now)
                if not gate.machine.is_slow(self, now):
                    gate.pace.succeeded(now, now - self.started)
        gate.outbox.deliver()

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
        gate = self.gate
        machine, clock, lock = gate.machine, gate.clock, gate.lock
        try:
            if not lock.acquire(False):
                wait_for(lock)
            try:
                gate.in_flight.remove(self)
            except KeyError:
                return
            if gate.spared:
                gate.spared.discard(self)
            now = clock()
            if gate.settings.slow_after and machine.is_slow(self, now):
                was_left_early = outcome is IGNORED and self.first_item_after is not None
                if outcome is SUCCESS or was_left_early:
                    outcome, error_type = SLOW, None
            gate.tally.calls[outcome] += 1
            if outcome is SUCCESS:
                if not machine.at_rest:
                    machine.succeeded(self, now)
                if self.first_item_after is None:
                    gate.pace.succeeded(now, now - self.started)
            else:
                self._count_setback(outcome, now, error_type, pushback)
        except BaseException:  # Ctrl-C must not leave a place taken.
            gate.in_flight.discard(self)
            machine.released(self)
            raise
        finally:
            lock.release()
        if (hear := verdicts.get()) is not None:
            hear(self, outcome, error)
        if (reporter := gate.reporter) is not None:
            took = now - self.started
            if collecting and is_finalising():
                gate.outbox.postpone(
                    reporter.call_ended, self, outcome, took, error_type, None, attributes
                )
            else:
                reporter.call_ended(self, outcome, took, error_type, error, attributes)
        if gate.outbox.pending:
            gate.outbox.deliver()

    def _count_setback(
        self, outcome: Outcome, now: float, error_type: str | None, pushback: float
    ) -> None:
        gate = self.gate
        if outcome is IGNORED:
            gate.machine.released(self)
        elif outcome is SLOW:
            gate.machine.failed(self, now)
        else:
            gate.machine.failed(self, now, (error_type or outcome).rpartition(".")[2], pushback)
        if gate.workers is not None and gate.workers.abandon(self) and self.state is HALF_OPEN:
            gate.machine.still_hangs(self)
