"""Running stored calls through their breakers.

A call leaves the queue only after it has run, so a crash repeats it and never loses it.
An outage is not the call's fault: it keeps its place, and nothing counts against it.
"""

import asyncio
import logging
import math
from collections import Counter
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from opentelemetry.context import Context
from opentelemetry.trace import Link, get_current_span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tripwatch.breaker.classify import is_rejection
from tripwatch.core import checks
from tripwatch.core.states import State
from tripwatch.fallbacks import names
from tripwatch.fallbacks.attempt import FAILED_RESULT, Attempt
from tripwatch.fallbacks.names import SET_ASIDE, WAITING
from tripwatch.fallbacks.queues.clerk import Clerk
from tripwatch.fallbacks.queues.options import Options
from tripwatch.fallbacks.queues.pacer import Pacer
from tripwatch.fallbacks.queues.record import DeferredCall
from tripwatch.fallbacks.queues.storage import Cursor, Storage, entry_for
from tripwatch.fallbacks.signals import emitter_for
from tripwatch.fallbacks.target import Target
from tripwatch.telemetry.emitter import Emitter
from tripwatch.telemetry.fields import error_type_of
from tripwatch.telemetry.names import ERROR_TYPE, FUNCTION, REASON

MAX_DOUBLINGS = 6
# A bad call at the front would fail every probe, and keep the circuit of an idle service open.
PROBES_IN_A_ROW = 3
MAX_STEPPED_ASIDE = 100

# What became of a call. With SET_ASIDE, these are the values of REPLAY_OUTCOME.
DONE, FAILED, POSTPONED, REJECTED = "done", "failed", "postponed", "rejected"
_LEVELS = {SET_ASIDE: logging.WARNING, FAILED: logging.INFO, POSTPONED: logging.INFO}


@dataclass(frozen=True, slots=True)
class Replayed:
    done: int = 0
    failed: int = 0
    """Calls that ran, failed and are still waiting."""
    set_aside: int = 0


class Replayer:
    def __init__(self, name: str, storage: Storage, clerk: Clerk, options: Options) -> None:
        self.name, self.storage, self.clerk, self.options = name, storage, clerk, options
        self.functions: dict[str, Target] = {}
        self.failed_probes: dict[str, Counter[str]] = {}
        """For each function, how many of this outage's probes each of its calls has failed."""
        self._strangers: set[str] = set()

    def emitter(self, function: str = "") -> Emitter:
        target = self.functions.get(function) or next(iter(self.functions.copy().values()), None)
        return emitter_for(target.engine if target else None)

    def check_runnable(self, on_loop: bool) -> None:
        for name, target in self.functions.copy().items():
            if target.is_async and not on_loop:
                raise TypeError(
                    f"{name} is async and needs an event loop; use `await queue.areplay()` or "
                    "`async with queue.worker()`"
                )

    def report_stranger(self, function: str) -> None:
        if function not in self._strangers and len(self._strangers) < 100:
            self._strangers.add(function)
            reason = "no such function is registered here; its calls stay in the queue"
            self.warn({FUNCTION: checks.printable(function), REASON: reason})

    def warn(self, fields: dict[str, Any]) -> None:
        self.emitter().log(
            logging.WARNING, names.REPLAY_EVENT, {names.QUEUE_NAME: self.name} | fields
        )

    async def replay(self, limit: int | None, pacer: Pacer) -> Replayed:
        self.check_runnable(pacer.on_loop)
        run = _Run(self, math.inf if limit is None else limit, pacer)
        while await run.sweep():
            pass
        seen = run.outcomes
        return Replayed(seen[DONE], seen[FAILED] + seen[POSTPONED], seen[SET_ASIDE])


class _Run:
    """One call of `replay`."""

    def __init__(self, replayer: Replayer, limit: float, pacer: Pacer) -> None:
        self._replayer, self._left, self._pacer = replayer, limit, pacer
        self._options = replayer.options
        self._ask = partial(replayer.clerk.ask, on_loop=pacer.on_loop)
        self._blocked: set[str] = set()
        """Functions whose calls must all wait, so that they stay in order."""
        self.outcomes: Counter[str] = Counter()

    async def sweep(self) -> bool:
        """Go through the queue from its front. True if it should start from there again."""
        replayer = self._replayer
        cursor = replayer.storage.cursor(WAITING)
        stepped_aside: set[str] = set()
        try:
            while self._left and not self._pacer.stopped:
                call = await self._ask(partial(cursor.next, tuple(self._blocked)))
                if call is None:
                    # No later call could take the probe, so the first has it again.
                    return self._forget_probes(stepped_aside - self._blocked)
                target = replayer.functions.get(call.function)
                if reason := self._reason_to_set_aside(call):
                    call = replace(call, reason=reason)
                    await self._ask(partial(cursor.move, SET_ASIDE, entry_for(call)))
                    self._report(call, self._fields(call), SET_ASIDE)
                elif target is None:
                    replayer.report_stranger(call.function)
                    self._blocked.add(call.function)
                elif _is_shut(target):
                    self._blocked.add(call.function)
                elif self._steps_aside(call):
                    stepped_aside.add(call.function)
                elif self._options.clock() >= call.not_before and await self._pacer.take_turn():
                    await self._replay(cursor, call, target)
                    recovered = _is_closed(target) and call.function not in self._blocked
                    if recovered and self._forget_probes({call.function}) and stepped_aside:
                        return True
                if replayer.functions and self._blocked >= replayer.functions.keys():
                    break
        finally:
            await replayer.clerk.release(cursor, self._pacer.on_loop)
        return False

    def _reason_to_set_aside(self, call: DeferredCall) -> str | None:
        if call.unreadable is not None:
            return call.reason
        if self._options.clock() - call.stored_at > self._options.max_age:
            return f"too old: waited more than {self._options.max_age:g} s"
        return None

    def _steps_aside(self, call: DeferredCall) -> bool:
        probes = self._replayer.failed_probes.get(call.function)
        if probes is None or _is_closed(self._replayer.functions[call.function]):
            return False
        return probes[call.id] >= PROBES_IN_A_ROW

    def _forget_probes(self, functions: set[str]) -> bool:
        forgotten = [self._replayer.failed_probes.pop(each, None) for each in functions]
        return any(forgotten)

    async def _replay(self, cursor: Cursor, call: DeferredCall, target: Target) -> None:
        fields = self._fields(call)
        with self._replayer.emitter(call.function).span(names.REPLAY_EVENT, fields, _links(call)):
            outcome, error_type = await self._run(call, target)
            if error_type is not None:
                fields[ERROR_TYPE] = error_type
            if outcome == DONE:
                await self._ask(cursor.remove)
            elif outcome == FAILED:
                call = self._after_failure(call, error_type)
                if call.failures >= self._options.max_failures:
                    outcome = SET_ASIDE
                state = SET_ASIDE if outcome == SET_ASIDE else WAITING
                await self._ask(partial(cursor.move, state, entry_for(call)))
            else:
                self._blocked.add(call.function)
                if outcome == POSTPONED:
                    self._count_probe(call)
            self._report(call, fields, outcome)

    async def _run(self, call: DeferredCall, target: Target) -> tuple[str, str | None]:
        # Copied, since a function may change its arguments and then fail.
        args, kwargs = deepcopy((call.args, call.kwargs))
        attempt = Attempt(target, tuple(args), kwargs)
        attempt.id = call.id
        error_type, in_outage = None, False
        try:
            with attempt:
                if target.is_async:
                    result = await target.fn(*args, **kwargs)
                elif self._pacer.on_loop:
                    result = await asyncio.to_thread(partial(target.fn, *args, **kwargs))
                else:
                    result = target.fn(*args, **kwargs)
            attempt.refuse_lazy(result)
        except (Exception, asyncio.CancelledError) as error:
            if isinstance(error, asyncio.CancelledError) and self._is_cancelled():
                raise
            error_type, in_outage = error_type_of(error), is_rejection(error)
        if attempt.never_began:
            return REJECTED, None
        if error_type is None and attempt.trouble != FAILED_RESULT:
            return DONE, None
        outcome = POSTPONED if in_outage or not _is_closed(target) else FAILED
        return outcome, error_type or "failed_result"

    def _is_cancelled(self) -> bool:
        """A function that only awaited something cancelled must not end a worker."""
        task = asyncio.current_task() if self._pacer.on_loop else None
        return task is not None and task.cancelling() > 0

    def _after_failure(self, call: DeferredCall, error_type: str | None) -> DeferredCall:
        wait = self._options.retry_wait * 2 ** min(call.failures, MAX_DOUBLINGS)
        failures = call.failures + 1
        reason = f"failed {failures} time{'s' * (failures > 1)}, last: {error_type}"
        return replace(
            call, failures=failures, not_before=self._options.clock() + wait, reason=reason
        )

    def _count_probe(self, call: DeferredCall) -> None:
        probes = self._replayer.failed_probes.setdefault(call.function, Counter())
        probes[call.id] += 1
        if len(probes) > MAX_STEPPED_ASIDE:
            self._forget_probes({call.function})

    def _fields(self, call: DeferredCall) -> dict[str, Any]:
        return {
            names.QUEUE_NAME: self._replayer.name,
            names.CALL_ID: checks.printable(call.id),
            FUNCTION: checks.printable(call.function),
        }

    def _report(self, call: DeferredCall, fields: dict[str, Any], outcome: str) -> None:
        self.outcomes[outcome] += 1
        self._left -= 1
        fields[names.REPLAY_OUTCOME] = outcome
        if outcome == SET_ASIDE:
            fields[REASON] = call.reason
        level = _LEVELS.get(outcome, logging.DEBUG)
        self._replayer.emitter(call.function).log(level, names.REPLAY_EVENT, fields)


def _is_closed(target: Target) -> bool:
    return all(breaker.state is State.CLOSED for breaker in target.breakers)


def _is_shut(target: Target) -> bool:
    """Asked first, so that a worker's looking adds nothing to the count of rejections."""
    return any(
        breaker.state is State.OPEN and not breaker._engine.settings.shadow
        for breaker in target.breakers
    )


def _links(call: DeferredCall) -> list[Link]:
    context = TraceContextTextMapPropagator().extract({"traceparent": call.traceparent}, Context())
    origin = get_current_span(context).get_span_context()
    return [Link(origin)] if origin.is_valid else []
