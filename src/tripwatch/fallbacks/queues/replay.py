"""Running stored calls through their breakers.

A call leaves the queue only after it has run, so a crash repeats it and never loses it.
"""

import logging
import math
from collections import Counter, deque
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from time import monotonic
from typing import Any

from tripwatch.breaker.classify import find_rejection, recognise
from tripwatch.breaker.guarded import global_emitter
from tripwatch.core import checks
from tripwatch.fallbacks import names
from tripwatch.fallbacks.names import SET_ASIDE, WAITING
from tripwatch.fallbacks.queues.attempt import ReplayAttempt
from tripwatch.fallbacks.queues.executor import Executor
from tripwatch.fallbacks.queues.history import (
    LONGEST_STREAK,
    SHORT_STREAK,
    TRIES_BEFORE_SKIPPING,
    FailureHistory,
)
from tripwatch.fallbacks.queues.options import QueueSettings
from tripwatch.fallbacks.queues.rate_limiter import RateLimiter
from tripwatch.fallbacks.queues.record import DeferredCall, trace_links
from tripwatch.fallbacks.queues.storage import Cursor
from tripwatch.telemetry.emitter import Emitter
from tripwatch.telemetry.names import ERROR_TYPE, FUNCTION, REASON

# What became of a call. With SET_ASIDE, these are the values of REPLAY_OUTCOME.
DONE, FAILED, POSTPONED, REJECTED = "done", "failed", "postponed", "rejected"
_LEVELS = {SET_ASIDE: logging.WARNING, FAILED: logging.INFO, POSTPONED: logging.INFO}

# After this many seconds a running call may be hung, so other calls no longer wait for it.
SLOW_AFTER = 30.0
# Each such call takes a thread or a task. With this many, its function's other calls do wait.
MAX_SLOW_CALLS = 32


@dataclass(frozen=True, slots=True)
class Replayed:
    """How many calls a replay got `done`, how many `failed` and still wait, and `set_aside`."""

    done: int = 0
    failed: int = 0
    set_aside: int = 0


class Replayer:
    """What one queue's replays share."""

    def __init__(self, executor: Executor, options: QueueSettings) -> None:
        self.executor, self.options = executor, options
        self.histories: dict[str, FailureHistory] = {}
        self.finished: deque[str] = deque(maxlen=1000)
        """The ids of the latest calls to succeed. One whose removal failed must not run again."""
        self._unknown_functions: set[str] = set()

    def emitter(self, function: str = "") -> Emitter:
        history = self.histories.get(function) or next(iter(self.histories.copy().values()), None)
        return history.function.emitter() if history else global_emitter()

    def check_runnable(self, on_loop: bool) -> None:
        for name, history in self.histories.copy().items():
            if history.function.is_async and not on_loop:
                raise TypeError(
                    f"{name} is async and needs an event loop; use `await queue.areplay()` or "
                    "`async with queue.worker()`"
                )

    def report_unknown(self, function: str) -> None:
        if function not in self._unknown_functions and len(self._unknown_functions) < 100:
            self._unknown_functions.add(function)
            reason = "no such function is registered here; its calls stay in the queue"
            self.log(logging.WARNING, {FUNCTION: checks.printable(function), REASON: reason})

    def log(self, level: int, fields: dict[str, Any], function: str = "") -> None:
        fields = {names.QUEUE_NAME: self.executor.name} | fields
        self.emitter(function).log(level, names.REPLAY_EVENT, fields)

    async def replay(
        self, limit: int | None, limiter: RateLimiter, on_slow: Callable[[], object] = lambda: None
    ) -> Replayed:
        """`on_slow` is called on the executor's thread when a call has run for `SLOW_AFTER`."""
        self.check_runnable(limiter.on_loop)
        return await _Replay(self, limiter, on_slow).run(math.inf if limit is None else limit)


class _Replay:
    """One replay, which ends when no call can run now."""

    def __init__(
        self, replayer: Replayer, limiter: RateLimiter, on_slow: Callable[[], object]
    ) -> None:
        self._on_slow = on_slow
        self._replayer, self._limiter, self._options = replayer, limiter, replayer.options
        self._histories = replayer.histories.copy()
        self._cursor = replayer.executor.storage.cursor()
        self._io = partial(replayer.executor.arun, on_loop=limiter.on_loop)
        self._blocked: set[str] = set()
        """Functions whose calls must all wait for the next replay."""
        self._failed_functions: set[str] = set()
        self._recovered_functions: set[str] = set()
        """Functions that have had a call succeed after it had failed."""
        self._failed_ids: set[str] = set()
        # All keys exist at once, since a call that ends late is counted on another thread.
        self._outcomes = Counter(dict.fromkeys((DONE, FAILED, POSTPONED, REJECTED, SET_ASIDE), 0))

    async def run(self, limit: float) -> Replayed:
        try:
            while self._outcomes.total() < limit and not self._limiter.stopped:
                if self._histories and self._blocked >= self._histories.keys():
                    break
                failing = self._failing_functions()
                if (call := await self._io(partial(self._select, failing))) is None:
                    break
                await self._consider(call, call.function in failing)
        finally:
            await self._replayer.executor.close_cursor(self._cursor, on_loop=self._limiter.on_loop)
        return Replayed(self._outcomes[DONE], len(self._failed_ids), self._outcomes[SET_ASIDE])

    def _failing_functions(self) -> set[str]:
        """Those whose calls are tried in turn, in search of one that works."""
        now = self._options.clock()
        for history in self._histories.values():
            history.check(now)
        return {
            name
            for name, history in self._histories.items()
            if history.streak >= (1 if name in self._failed_functions else TRIES_BEFORE_SKIPPING)
        }

    def _select(self, failing: set[str]) -> DeferredCall | None:
        """Calls that failed before come first, as they are older, unless the failures go on."""
        if self._cursor.is_detached:
            self._cursor.close()
            self._cursor = self._replayer.executor.storage.cursor()
        cursor, blocked, now = self._cursor, self._blocked, self._options.clock()
        call = cursor.next_due(blocked | failing, now, oldest=True) or cursor.next_new(blocked)
        if call is None and failing - blocked:
            return cursor.next_due(blocked, now, oldest=False)
        return call

    async def _consider(self, call: DeferredCall, is_failing: bool) -> None:
        history, now = self._histories.get(call.function), self._options.clock()
        if call.unreadable is not None:
            await self._set_aside(call, call.reason)
        elif call.id in self._replayer.finished:
            await self._io(self._cursor.remove)
        elif now - call.stored_at > self._options.max_age:
            await self._set_aside(call, f"too old: waited more than {self._options.max_age:g} s")
        elif history is None:
            self._replayer.report_unknown(call.function)
            self._blocked.add(call.function)
        elif (
            history.function.is_open()
            or now < history.paused_until
            or len(history.slow_calls) >= MAX_SLOW_CALLS
            or call.id in history.slow_calls  # A lost connection put it back while it runs.
            or (is_failing and history.is_too_soon(call, now))
        ):
            self._blocked.add(call.function)
        elif await self._limiter.acquire():
            crashes = await self._io(self._cursor.begin)
            call = replace(call, failures=call.failures + crashes)
            if crashes and call.failures >= self._options.max_failures:
                await self._set_aside(call, _reason(call.failures, "its process ended"))
            else:
                await self._replay(call, history)

    async def _set_aside(self, call: DeferredCall, reason: str) -> None:
        call = replace(call, reason=reason)
        if await self._io(partial(self._cursor.move, SET_ASIDE, call)):
            self._report(call, SET_ASIDE, self._fields(call))

    async def _replay(self, call: DeferredCall, history: FailureHistory) -> None:
        attempt, fields = ReplayAttempt(history.function, call), self._fields(call)
        executor = self._replayer.executor
        detach = partial(self._detach_slow_call, self._cursor, call, history)
        with history.function.emitter().span(names.REPLAY_EVENT, fields, trace_links(call)):
            try:
                executor.timers[detach] = monotonic() + SLOW_AFTER
                await attempt.run(self._limiter.on_loop)
            except BaseException:
                if attempt.abandoned:
                    self._settle_later(attempt, WAITING, call)
                raise
            finally:
                if not executor.timers.pop(detach, None):
                    executor.submit(partial(history.slow_calls.discard, call.id))
            if attempt.is_done:
                self._replayer.finished.append(call.id)
                if call.not_before:
                    self._recovered_functions.add(call.function)
                self._report(call, DONE, fields)
                await self._io(self._cursor.remove)
            elif attempt.was_rejected:
                self._blocked.add(call.function)
                self._report(call, REJECTED, fields)
            else:
                fields[ERROR_TYPE] = attempt.error_type
                self._report(*await self._store_failure(call, history, attempt), fields)
            attempt.raise_if_signalled()

    def _detach_slow_call(
        self, cursor: Cursor, call: DeferredCall, history: FailureHistory
    ) -> None:
        """The call runs on, and stays out of reach of the replays that now go on without it."""
        cursor.detach(erase_attempt=False)
        history.slow_calls.add(call.id)
        reason = f"still running after {SLOW_AFTER:g} s; other calls no longer wait for it"
        self._replayer.log(logging.WARNING, self._fields(call) | {REASON: reason}, call.function)
        self._on_slow()

    async def _store_failure(
        self, call: DeferredCall, history: FailureHistory, attempt: ReplayAttempt
    ) -> tuple[DeferredCall, str]:
        """The call as it is now stored, and its outcome."""
        now = self._options.clock()
        failures, backoff = self._judge_failure(call, history, attempt, now)
        outcome = FAILED if failures > call.failures else POSTPONED
        is_last = outcome == FAILED and failures >= self._options.max_failures
        state, reason = SET_ASIDE if is_last else WAITING, _reason(failures, attempt.error_type)
        call = replace(call, failures=failures, not_before=now + backoff, reason=reason)
        if attempt.abandoned:
            self._settle_later(attempt, state, call)
        elif await self._io(partial(self._cursor.move, state, call)) and is_last:
            outcome = SET_ASIDE
        return call, outcome

    def _judge_failure(
        self, call: DeferredCall, history: FailureHistory, attempt: ReplayAttempt, now: float
    ) -> tuple[int, float]:
        """How many failures now count against the call, and how long it must wait."""
        failures, error = call.failures, attempt.error
        if attempt.is_own_fault:
            return failures + 1, history.backoff(failures + 1)
        retry_after = known.retry_after if error is not None and (known := recognise(error)) else 0
        is_closed = history.function.is_closed()
        is_bad_call = is_closed and not retry_after and history.is_bad_call(call)
        met_open_circuit = error is not None and find_rejection(error) is not None
        history.failed(now, retry_after)
        self._failed_functions.add(call.function)
        if met_open_circuit and is_bad_call:
            # Something that only this call needs is down, so it makes way without being blamed.
            return failures, history.backoff(failures + 1)
        limit = SHORT_STREAK if call.function in self._recovered_functions else LONGEST_STREAK
        if met_open_circuit or not is_closed or history.streak >= limit:
            self._blocked.add(call.function)
        if is_bad_call:  # Its first failure counts too, now that it is known to be no outage.
            failures = max(failures + 1, 2)
        return failures, history.backoff(failures)

    def _settle_later(self, attempt: ReplayAttempt, state: str, call: DeferredCall) -> None:
        """Keep a call from every replayer while a thread still runs it, since it may yet work."""
        executor = self._replayer.executor
        cursor, self._cursor = self._cursor, executor.storage.cursor()

        def settle() -> None:
            with closing(cursor):
                if attempt.is_done:
                    self._replayer.finished.append(call.id)
                    self._report(call, DONE, self._fields(call))
                    cursor.remove()
                elif cursor.move(state, call) and state == SET_ASIDE:
                    self._report(call, SET_ASIDE, self._fields(call))

        executor.submit(partial(cursor.detach, erase_attempt=True))
        attempt.when_ended(lambda: executor.submit(settle))

    def _fields(self, call: DeferredCall) -> dict[str, Any]:
        return {
            names.QUEUE_NAME: self._replayer.executor.name,
            names.CALL_ID: checks.printable(call.id),
            FUNCTION: checks.printable(call.function),
        }

    def _report(self, call: DeferredCall, outcome: str, fields: dict[str, Any]) -> None:
        self._outcomes[outcome] += 1
        if outcome in (FAILED, POSTPONED):
            self._failed_ids.add(call.id)
        elif outcome != REJECTED:
            self._failed_ids.discard(call.id)
        fields[names.REPLAY_OUTCOME] = outcome
        if outcome == SET_ASIDE:
            fields[REASON] = call.reason
        self._replayer.log(_LEVELS.get(outcome, logging.DEBUG), fields, call.function)


def _reason(failures: int, last: str) -> str:
    how = f"{failures} time{'s' * (failures > 1)}" if failures else "in an outage"
    return f"failed {how}, last: {last}"
