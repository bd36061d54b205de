"""Answering with what the same call last returned."""

import inspect
import itertools
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any, Never
from weakref import WeakKeyDictionary, WeakSet

from cachetools import LRUCache

from tripwatch._fork import reset_after_fork
from tripwatch.breaker.guarded import GuardedFunction, Invocation
from tripwatch.core import checks
from tripwatch.core.checks import Duration
from tripwatch.fallbacks import names
from tripwatch.fallbacks.copies import StoredCopy
from tripwatch.fallbacks.handler import Handler
from tripwatch.fallbacks.keys import key_for, key_for_arguments, size_of
from tripwatch.fallbacks.results import is_client_error, is_failed_response, is_lazy, status_of
from tripwatch.fallbacks.web import (
    head_of_flask_tuple,
    is_web_response,
    key_for_flask_view,
    sets_cookie,
)
from tripwatch.telemetry.fields import error_type_of
from tripwatch.telemetry.names import ERROR_TYPE, FUNCTION, REASON

_CHOOSE = (
    "LastGood needs key= or shared=True. If the answer depends on who asks, give key=a function "
    "that returns the current user or token.\n"
    "If all callers may get the same answer for the same arguments, give shared=True."
)
# A function that stores this many results before any call is repeated gets a warning.
UNREPEATED_CALLS = 1000
_NEVER_REPEATED = (
    "no call has been repeated, so no result can be used; if an argument is new in each call, "
    "such as a session, put the fallback on a function that does not take it"
)
_ticks = itertools.count()
"""Puts the starts of calls and the drops of answers in order."""


@dataclass(slots=True)
class _Entry:
    answer: StoredCopy
    stored_at: float
    key_size: int
    weight: int


class _UnusableResponse(Exception):
    """A part of the result is an HTTP response that failed, or that is for one visitor only."""


class LastGood(Handler[Never]):
    """A fallback handler that answers with a copy of the last good result for the same arguments.

    A healthy "no", such as a 403 or a 404, drops that result. One of `key` and `shared` is needed.

    Args:
        max_age: For how many seconds a result may be used.
        max_size: The most results to keep. The least recently used one goes first.
        key: Returns who is asking, such as the current user or token. It takes no arguments, or
            the same ones as the function, as in `lambda self, *args, **kwargs: self.token`.
        shared: True if all callers may get the same answer for the same arguments.
        max_bytes: The most memory for results and their keys, with results measured as pickles.
        clock: The source of ages.
    """

    def __init__(
        self,
        max_age: Duration = 300,
        max_size: int = 1024,
        *,
        key: Callable[..., object] | None = None,
        shared: bool = False,
        max_bytes: int = 64 * 2**20,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._max_age = checks.seconds("max_age", max_age, endless=True)
        self._max_size = checks.positive_int("max_size", max_size)
        self._max_bytes = checks.positive_int("max_bytes", max_bytes)
        if checks.flag("shared", shared) == (key is not None):
            raise TypeError("give LastGood key= or shared=True, not both" if shared else _CHOOSE)
        self._key_takes_arguments = key is not None and _needs_arguments(
            checks.sync_function("key", key)
        )
        checks.sync_function("clock", clock)
        self._key, self._clock = key, clock
        self._lock = threading.RLock()
        self._warned: WeakSet[GuardedFunction] = WeakSet()
        self._unrepeated: WeakKeyDictionary[GuardedFunction, int] = WeakKeyDictionary()
        """How many results each function has stored, until one of its calls is repeated."""
        self._empty()
        reset_after_fork(self)

    def _empty(self) -> None:
        # One capacity keeps both limits: an entry weighs at least its share of `max_bytes`.
        capacity = self._max_bytes * self._max_size
        self._entries: LRUCache[object, _Entry] = LRUCache(capacity, attrgetter("weight"))
        self._dropped: LRUCache[int, int] = LRUCache(self._max_size)
        """The tick at which an answer was last dropped, by the hash of its key."""

    def after_fork(self) -> None:
        """Called in a forked child, which keeps the results if it safely can."""
        if not self._lock.acquire(blocking=False):  # Another thread was halfway through a change.
            self._empty()
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the same options, and no results."""
        make = partial(LastGood, key=self._key, shared=self._key is None, clock=self._clock)
        return partial(make, max_bytes=self._max_bytes), (self._max_age, self._max_size)

    def attach(self, function: GuardedFunction) -> None:
        super().attach(function)
        self._unrepeated[function] = 0

    def before(self, call: Invocation) -> None:
        try:
            caller = None if self._key is None else self._identify(call, self._key)
            request = key_for_flask_view(call.function.fn)
            key = caller, call.function, request, *key_for_arguments(call.args, call.kwargs)
            call.handler_state[self] = key, next(_ticks)
        except Exception as fault:
            self._warn(call, "no key can be made from the arguments and `key`", fault)

    def _identify(self, call: Invocation, key: Callable[..., object]) -> object:
        return key_for(key(*call.args, **call.kwargs) if self._key_takes_arguments else key())

    def returned(self, call: Invocation, result: object) -> None:
        if self not in call.handler_state:
            return
        key, began = call.handler_state[self]
        caller, _, flask_request = key[:3]
        is_flask_tuple = flask_request is not None and isinstance(result, tuple)
        response = head_of_flask_tuple(result) if is_flask_tuple else result
        if status_of(response) >= 400:
            if is_client_error(response):
                self._drop(call)
        elif call.succeeded and not (is_flask_tuple and sets_cookie(response)):
            try:
                # If a shared client's token changed meanwhile, the result may be either user's.
                if self._key is None or self._identify(call, self._key) == caller:
                    is_repeat = self._store(key, began, StoredCopy(result, _check_part))
                    if call.function in self._unrepeated:
                        self._count_unrepeated(call, is_repeat)
            except _UnusableResponse:
                pass
            except Exception as fault:
                self._drop(call)  # The answer that is kept is no longer the last good one.
                self._warn(call, "the result cannot be copied, or is over max_bytes", fault)

    def raised(self, call: Invocation, error: Exception) -> None:
        if call.is_healthy_no(error):
            self._drop(call)

    def _drop(self, call: Invocation) -> None:
        if self in call.handler_state:
            key, _ = call.handler_state.pop(self)
            with self._lock:
                self._entries.pop(key, None)
                self._dropped[hash(key)] = next(_ticks)

    def _store(self, key: object, began: int, answer: StoredCopy) -> bool:
        """Gives whether the same call was made before."""
        with self._lock:
            # A call that began before a healthy "no" must not bring the answer back.
            if self._dropped.currsize and self._dropped.get(hash(key), began) > began:
                return True
            entry = self._entries.get(key)
            key_size = size_of(key) if entry is None else entry.key_size
            weight = max((key_size + answer.size) * self._max_size, self._max_bytes)
            if entry is not None and entry.weight == weight:
                entry.answer, entry.stored_at = answer, self._clock()  # Cheaper than a new entry.
            else:
                self._entries[key] = _Entry(answer, self._clock(), key_size, weight)
            return entry is not None

    def _count_unrepeated(self, call: Invocation, is_repeat: bool) -> None:
        count = self._unrepeated.get(call.function, 0) + 1
        if is_repeat:
            self._unrepeated.pop(call.function, None)
        elif count < UNREPEATED_CALLS:
            self._unrepeated[call.function] = count
        else:
            self._warn(call, _NEVER_REPEATED)

    async def answer(self, call: Invocation, error: Exception, fields: dict[str, Any]) -> Any:
        key, _ = call.handler_state.get(self, (None, 0))
        try:
            with self._lock:
                entry = self._entries.get(key)
            if entry is not None and (age := self._clock() - entry.stored_at) < self._max_age:
                answer = entry.answer.copy()
                fields[names.ANSWER_AGE] = round(age, 3)
                return answer
        except Exception as fault:
            self._warn(call, "the result cannot be copied", fault)
        raise error

    def _warn(self, call: Invocation, reason: str, fault: Exception | None = None) -> None:
        """Once for each function, so that someone learns before an outage that nothing is kept."""
        if (function := call.function) not in self._warned:
            self._warned.add(function)
            fields = {FUNCTION: function.name, REASON: reason}
            if fault is not None:
                fields[ERROR_TYPE] = error_type_of(fault)
            function.emitter().log(logging.WARNING, names.UNCACHED_EVENT, fields)


def _needs_arguments(function: Callable[..., object]) -> bool:
    try:
        inspect.signature(function).bind()
    except (TypeError, ValueError) as error:  # A built-in with no signature gives a ValueError.
        return isinstance(error, TypeError)
    return False


def _check_part(part: object) -> bool:
    """Refuse a part of a result that is no good answer, or that copying would use up."""
    kind: type = type(part)
    if is_lazy(kind):
        raise TypeError(f"a {kind.__name__} can be read only once")
    if hasattr(kind, "raise_for_status"):
        if is_failed_response(part):
            raise _UnusableResponse
        # Only this private attribute shows it, in httpx and requests, without reading the body.
        if status_of(part) and not isinstance(getattr(part, "_content", None), bytes):
            raise TypeError("the response has not been read")
    elif is_web_response(part) and sets_cookie(part):
        raise _UnusableResponse
    return False
