"""What `fallback` asks of a handler, and a plain function made into one."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Coroutine
from typing import Any, Generic, TypeVar

from tripwatch.breaker.guarded import Function, GuardedFunction, Invocation
from tripwatch.fallbacks.streams import start

T_co = TypeVar("T_co", covariant=True)


class Handler(ABC, Generic[T_co]):
    @property
    def label(self) -> str:
        return type(self).__name__

    def attach(self, function: GuardedFunction) -> None:
        """Called at decoration, to refuse a function that the handler cannot serve."""
        if function.is_generator:
            raise TypeError(
                f"{self.label} cannot answer for the generator {function.name}; give a generator "
                "function as the handler, or put the fallback on a function that collects the items"
            )

    def before(self, call: Invocation) -> None:
        """Called before the function, which may change its arguments."""

    def returned(self, call: Invocation, result: object) -> None:
        """Called with each of the function's own results."""

    def raised(self, call: Invocation, error: Exception) -> None:
        """Called with each of the function's errors, whether or not `on` selects it."""

    @abstractmethod
    async def answer(self, call: Invocation, error: Exception, fields: dict[str, Any]) -> T_co:
        """Answer, or raise `error`. What is put in `fields` goes on the span and the log record.

        For a sync function there is no event loop, so it must not suspend.
        """


class FunctionHandler(Handler[Any]):
    def __init__(self, handle: Function) -> None:
        if not callable(handle) or isinstance(handle, type):
            raise TypeError(
                f"{handle!r} is not a fallback handler; give a function of (error, *args, "
                "**kwargs), Default(value), LastGood(key=...) or Defer(queue). Errors go in `on=`"
            )
        self._handle = handle

    @property
    def label(self) -> str:
        handle = getattr(self._handle, "func", self._handle)
        return getattr(handle, "__name__", type(handle).__name__)

    def attach(self, function: GuardedFunction) -> None:
        own = GuardedFunction(self._handle)
        if own.is_async and not function.is_async:
            raise self._never_awaited(function)
        if function.is_generator and own.is_generator and own.is_async != function.is_async:
            raise TypeError(
                f"{function.name} is an async generator and the handler {self.label} is a sync "
                "one; give an async generator"
            )

    async def answer(self, call: Invocation, error: Exception, fields: dict[str, Any]) -> Any:
        function = call.function
        answer = self._handle(error, *call.args, **call.kwargs)
        if function.is_async and inspect.isawaitable(answer):
            answer = await answer
        elif isinstance(answer, Coroutine):
            answer.close()
            raise self._never_awaited(function)
        # A generator can pass the error on, or fail, only once it is asked for an item.
        return await start(answer, function.is_async) if function.is_generator else answer

    def _never_awaited(self, function: GuardedFunction) -> TypeError:
        return TypeError(
            f"the handler {self.label} is async and {function.name} is not, so nothing would "
            "await it; give a plain function"
        )
