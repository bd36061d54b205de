"""One call of a decorated function, and what the breakers beneath it made of that call."""

from collections.abc import Coroutine
from typing import Any

from tripwatch._gc import collecting, is_finalising
from tripwatch.breaker.call import Call
from tripwatch.breaker.circuit import breakers
from tripwatch.breaker.classify import is_rejection, judge_error
from tripwatch.breaker.engine import Engine, verdicts
from tripwatch.breaker.errors import RejectedError
from tripwatch.core.states import IGNORED, REJECTED, SLOW, SUCCESS, Outcome
from tripwatch.fallbacks.target import Target, is_lazy, is_pending, too_lazy

# How much went wrong beneath a function that returned all the same.
CLEAN, HANDLED_ERROR, FAILED_RESULT = range(3)


class Attempt:
    """A context manager, inside which it hears every breaker's verdict."""

    __slots__ = (
        "_listening",
        "_outer",
        "_token",
        "_trouble",
        "_trouble_in_body",
        "admitted",
        "args",
        "cache_keys",
        "id",
        "kwargs",
        "last_call",
        "rejections",
        "target",
        "turned_away",
    )

    def __init__(self, target: Target, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.target, self.args, self.kwargs = target, args, kwargs
        self.cache_keys: dict[object, object] = {}
        self.id: str | None = None
        """A stored call's id while it is replayed, or "" for a live call that could be deferred."""
        self.last_call: Call | None = None
        self.rejections: dict[str, Engine] = {}
        self.admitted = self.turned_away = False
        self._trouble = self._trouble_in_body = CLEAN

    def __enter__(self) -> None:
        outer = _current()
        while outer and not outer._listening:  # Or tasks that beget tasks would pile up.
            outer = outer._outer
        self._outer: Attempt | None = outer
        self._listening: bool = True
        self._token = verdicts.set(self._hear)

    def __exit__(self, *exception: object) -> None:
        self._listening = False  # A task that the function started may outlive it.
        try:
            if not (collecting and is_finalising()):
                verdicts.reset(self._token)
        except ValueError:
            return  # Finalised from another task or thread, whose context was never changed.
        finally:
            del self._token

    def _hear(
        self, call: Call, outcome: Outcome, error: BaseException | None, direct: bool = True
    ) -> None:
        if self._listening:
            self._trouble = max(self._trouble, _trouble(outcome, error))
            self.last_call = call
            if outcome is REJECTED:
                self.rejections[call.engine.name] = call.engine
                self.turned_away |= direct and self.target.has_layer(call.subject)
            elif direct and call.subject is self.target.body:
                self.admitted = True
                # Under a retry decorator, only the last run of the body made the result.
                # If that raised, the result is some other decorator's.
                self._trouble_in_body = self._trouble if error is None else FAILED_RESULT
                self._trouble = CLEAN
        if (outer := self._outer) is not None:
            # Two fallbacks stacked on a function hear one call; a recursive call is another.
            outer._hear(call, outcome, error, direct and outer.target.has_layer(self.target.fn))

    @property
    def trouble(self) -> int:
        return max(self._trouble, self._trouble_in_body)

    @property
    def never_began(self) -> bool:
        return self.turned_away and not self.admitted

    def refuse_lazy(self, result: object) -> None:
        kind: type = type(result)
        # Rows that a function hands over lazily, after its own breaker has judged it, are fine.
        if is_lazy(kind) and (is_pending(kind) or not self.admitted):
            if isinstance(result, Coroutine):
                result.close()
            raise too_lazy(f"{self.target.name} returned a {kind.__name__}")

    def is_ignored(self, error: Exception) -> bool:
        call = self.last_call
        if call is None or is_rejection(error):
            return False
        engine = call.engine
        verdict = judge_error(error, engine.settings.ignore, bool, engine.emitter.fault, SUCCESS)
        return verdict is not None and verdict.outcome is IGNORED

    def engine_behind(self, error: BaseException | None = None) -> Engine | None:
        """The breaker that the error, or else the call, concerns."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, RejectedError):
            name = getattr(error, "name", "")
            # A rejection on a thread that was not given the caller's context goes unheard.
            engine = self.rejections.get(name) or next(
                (each._engine for each in reversed(breakers()) if each.name == name), None
            )
            if engine is not None:
                return engine
        if self.last_call is not None:
            return self.last_call.engine
        return self.target.engine


def _current() -> Attempt | None:
    return getattr(verdicts.get(), "__self__", None)


def deferred_id() -> str | None:
    """While a call is being replayed, the id on its receipt. Otherwise None."""
    attempt = _current()
    while attempt and attempt.id is None:
        attempt = attempt._outer
    return attempt.id if attempt and attempt.id else None


def _trouble(outcome: Outcome, error: BaseException | None) -> int:
    if error is None:
        if outcome is SUCCESS or outcome is SLOW:
            return CLEAN
        return HANDLED_ERROR if outcome is IGNORED else FAILED_RESULT
    # The dependency answered, or the function dropped a call that it no longer needed.
    harmless = outcome in (SUCCESS, SLOW) or (
        outcome is IGNORED and not isinstance(error, Exception)
    )
    return CLEAN if harmless else HANDLED_ERROR
