"""What `fallback` asks of a handler, and a plain function made into one."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Coroutine
from typing import Any, Generic, TypeVar

from tripwatch.breaker.functions import Function, is_kind
from tripwatch.fallbacks.attempt import Attempt
from tripwatch.fallbacks.target import Target

T_co = TypeVar("T_co", covariant=True)


class Handler(ABC, Generic[T_co]):
    @property
    def label(self) -> str:
        return type(self).__name__

    def attach(self, target: Target) -> None:
        """Called at decoration, to refuse a function that it cannot serve."""

    def before(self, attempt: Attempt) -> None:
        """Called before the function, which may change its arguments."""

    def returned(self, attempt: Attempt, result: object) -> None:
        """Called with each of the function's own results."""

    @abstractmethod
    async def answer(self, attempt: Attempt, error: Exception, notes: dict[str, Any]) -> T_co:
        """Answer, or raise `error`. What is put in `notes` goes on the span and the log record.

        For a sync function there is no event loop, so it must not suspend.
        """


class FunctionHandler(Handler[Any]):
    def __init__(self, function: Function) -> None:
        if not callable(function) or isinstance(function, type):
            raise TypeError(
                f"{function!r} is not a fallback handler; give a function of (error, *args, "
                "**kwargs), Default(value), LastGood() or Defer(queue). Errors go in `on=`"
            )
        self._function = function

    @property
    def label(self) -> str:
        function = getattr(self._function, "func", self._function)
        return getattr(function, "__name__", type(function).__name__)

    def attach(self, target: Target) -> None:
        if not target.is_async and is_kind(self._function, inspect.iscoroutinefunction):
            raise self._never_awaited(target)

    async def answer(self, attempt: Attempt, error: Exception, notes: dict[str, Any]) -> Any:
        answer = self._function(error, *attempt.args, **attempt.kwargs)
        if not inspect.isawaitable(answer):
            return answer
        if attempt.target.is_async:
            return await answer
        if isinstance(answer, Coroutine):
            answer.close()
        raise self._never_awaited(attempt.target)

    def _never_awaited(self, target: Target) -> TypeError:
        return TypeError(
            f"the handler {self.label} is async and {target.name} is not, so nothing would await "
            "it; give a plain function"
        )


def finish(work: Coroutine[Any, Any, T_co]) -> T_co:
    """Run a coroutine that never suspends. It lets sync and async callers share their logic."""
    try:
        work.send(None)
    except StopIteration as stop:
        result: T_co = stop.value
        return result
    raise RuntimeError("a fallback for a sync function tried to wait for an event loop")
