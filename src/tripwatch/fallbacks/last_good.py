"""Answering with what the same call last returned."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Any, Never
from weakref import WeakSet

from cachetools import TTLCache

from tripwatch._fork import reset_after_fork
from tripwatch.core import checks
from tripwatch.core.checks import Duration
from tripwatch.fallbacks import names
from tripwatch.fallbacks.attempt import CLEAN, Attempt
from tripwatch.fallbacks.copies import FailedResponse, Frozen
from tripwatch.fallbacks.handler import Handler
from tripwatch.fallbacks.keys import key_for
from tripwatch.fallbacks.signals import emitter_for
from tripwatch.fallbacks.target import Target
from tripwatch.telemetry.fields import error_type_of
from tripwatch.telemetry.names import ERROR_TYPE, FUNCTION, REASON


class LastGood(Handler[Never]):
    """Answers with a copy of the last successful result for the same arguments.

    `key` takes no arguments, and gives an identity that they lack, such as the current user.
    """

    def __init__(
        self,
        max_age: Duration = 300,
        max_size: int = 1024,
        *,
        key: Callable[[], object] | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        checks.function("clock", clock)
        if key is not None:
            checks.function("key", key)
        self._key, self._clock = key, clock
        self._answers: TTLCache[object, tuple[Frozen, float]] = TTLCache(
            checks.count("max_size", max_size),
            checks.seconds("max_age", max_age, endless=True),
            clock,
        )
        self._warned: WeakSet[Target] = WeakSet()
        self._lock = threading.RLock()
        reset_after_fork(self)

    def after_fork(self) -> None:
        if not self._lock.acquire(blocking=False):  # Another thread was halfway through a change.
            self._answers = TTLCache(self._answers.maxsize, self._answers.ttl, self._clock)
        self._lock = threading.RLock()

    def before(self, attempt: Attempt) -> None:
        try:
            attempt.cache_keys[self] = (
                attempt.target,
                key_for(attempt.args),
                key_for(sorted(attempt.kwargs.items())) if attempt.kwargs else None,
                None if self._key is None else key_for(self._key()),
            )
        except Exception as fault:
            self._warn(attempt, "no key can be made from the arguments and `key`", fault)

    def returned(self, attempt: Attempt, result: object) -> None:
        key = attempt.cache_keys.get(self)
        if key is None or attempt.trouble != CLEAN:
            return
        try:
            kept = Frozen(result), self._clock()
            with self._lock:
                self._answers[key] = kept
        except FailedResponse:
            return
        except Exception as fault:
            self._warn(attempt, "the result cannot be copied", fault)

    async def answer(self, attempt: Attempt, error: Exception, notes: dict[str, Any]) -> Any:
        try:
            with self._lock:
                kept = self._answers.get(attempt.cache_keys.get(self))
            if kept is not None:
                answer = kept[0].copy()
                notes[names.ANSWER_AGE] = round(self._clock() - kept[1], 3)
                return answer
        except Exception as fault:
            self._warn(attempt, "the result cannot be copied", fault)
        raise error

    def _warn(self, attempt: Attempt, reason: str, fault: Exception) -> None:
        """Once for each function, or nobody would learn before an outage that nothing is kept."""
        if attempt.target not in self._warned:
            self._warned.add(attempt.target)
            fields = {
                FUNCTION: attempt.target.name,
                REASON: reason,
                ERROR_TYPE: error_type_of(fault),
            }
            emitter_for(attempt.engine_behind()).log(logging.WARNING, names.UNCACHED_EVENT, fields)
