"""The `fallback` decorator."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Coroutine
from functools import wraps
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    Never,
    ParamSpec,
    TypeAlias,
    TypeVar,
    overload,
)

from tripwatch.breaker.classify import ErrorFilter, as_test
from tripwatch.breaker.errors import RejectedError
from tripwatch.breaker.functions import is_kind
from tripwatch.fallbacks import names
from tripwatch.fallbacks.attempt import Attempt
from tripwatch.fallbacks.handler import FunctionHandler, Handler, T_co, finish
from tripwatch.fallbacks.signals import count, emitter_for, fell_back
from tripwatch.fallbacks.target import Target, too_lazy
from tripwatch.telemetry.fields import error_type_of
from tripwatch.telemetry.names import ERROR_TYPE, FUNCTION

P = ParamSpec("P")
R = TypeVar("R")

if TYPE_CHECKING:
    import typing_extensions  # For defaults, which `typing` has only from Python 3.13.

    T = TypeVar("T")
    U = typing_extensions.TypeVar("U", default=Never)
    V = typing_extensions.TypeVar("V", default=Never)

    # Told apart by overloads, since type checkers cannot solve `Awaitable[T] | T`.
    Sync: TypeAlias = Handler[T] | Callable[Concatenate[Exception, ...], T]
    Async: TypeAlias = Handler[T] | Callable[Concatenate[Exception, ...], Awaitable[T]]


class Fallback(Generic[T_co]):
    """A decorator that gives a function's errors to its handlers, one after another."""

    def __init__(self, handlers: tuple[Any, ...], on: ErrorFilter) -> None:
        if not handlers:
            raise TypeError("fallback() has no handler; give one, as in fallback(Default(None))")
        self._handlers = [
            each if isinstance(each, Handler) else FunctionHandler(each) for each in handlers
        ]
        self._selects = as_test("on", on)

    @overload
    def __call__(
        self, fn: Callable[P, Coroutine[Any, Any, R]], /
    ) -> Callable[P, Coroutine[Any, Any, R | T_co]]: ...
    @overload
    def __call__(self, fn: Callable[P, R], /) -> Callable[P, R | T_co]: ...
    def __call__(self, fn: Any, /) -> Any:
        if isinstance(fn, classmethod | staticmethod):
            return type(fn)(self(fn.__func__))
        target = self._attach(fn)

        async def with_async_fallback(*args: Any, **kwargs: Any) -> Any:
            attempt = self._begin(target, args, kwargs)
            try:
                with attempt:
                    result = await fn(*args, **kwargs)
            except Exception as error:
                if not self._handles(attempt, error):
                    raise
                return await self._answer(attempt, error)
            return self._returned(attempt, result)

        def with_fallback(*args: Any, **kwargs: Any) -> Any:
            attempt = self._begin(target, args, kwargs)
            try:
                with attempt:
                    result = fn(*args, **kwargs)
            except Exception as error:
                if not self._handles(attempt, error):
                    raise
                return finish(self._answer(attempt, error))
            return self._returned(attempt, result)

        return wraps(fn)(with_async_fallback if target.is_async else with_fallback)

    def _attach(self, fn: Any) -> Target:
        if not callable(fn):
            raise TypeError(
                f"fallback decorates functions, not a {type(fn).__name__}; "
                "write @fallback(handler), with the parentheses"
            )
        target = Target(fn)
        if is_kind(fn, inspect.isgeneratorfunction) or is_kind(fn, inspect.isasyncgenfunction):
            raise too_lazy(f"{target.name} is a generator")
        for handler in self._handlers:
            handler.attach(target)
            if target.engine is not None:  # Exported at zero, or a rate would miss the first use.
                for outcome in (names.ANSWERED, names.PASSED, names.FAILED):
                    count(target.engine.emitter, handler.label, outcome, 0)
        return target

    def _begin(self, target: Target, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Attempt:
        attempt = Attempt(target, args, kwargs)
        for handler in self._handlers:
            handler.before(attempt)
        return attempt

    def _returned(self, attempt: Attempt, result: Any) -> Any:
        attempt.refuse_lazy(result)
        for handler in self._handlers:
            handler.returned(attempt, result)
        return result

    def _handles(self, attempt: Attempt, error: BaseException) -> bool:
        try:
            if isinstance(error, Exception) and attempt.is_ignored(error):
                return False
            # A task group wraps the rejections of its tasks.
            if isinstance(error, ExceptionGroup) and all(
                self._handles(attempt, each) for each in error.exceptions
            ):
                return True
            return bool(self._selects(error))
        except Exception as fault:
            emitter_for(attempt.engine_behind(error)).fault("a fallback's `on`", fault)
            return False

    async def _answer(self, attempt: Attempt, error: Exception) -> Any:
        emitter = emitter_for(attempt.engine_behind(error))
        traceback = error.__traceback__
        for handler in self._handlers:
            fields: dict[str, Any] = {
                FUNCTION: attempt.target.name,
                names.CAUSE: type(error).__name__,
                names.HANDLER: handler.label,
                names.OUTCOME: names.ANSWERED,
            }
            with emitter.span(names.FALLBACK_EVENT, fields):
                try:
                    return await handler.answer(attempt, error, fields)
                except BaseException as raised:
                    if raised is not error:
                        fields |= {names.OUTCOME: names.FAILED, ERROR_TYPE: error_type_of(raised)}
                        raise
                    fields[names.OUTCOME] = names.PASSED
                    error.__traceback__ = traceback  # The handlers' frames would hide its origin.
                finally:
                    fell_back(emitter, fields)
        try:
            raise error
        finally:
            del error  # Or the error, its traceback and this frame would form a cycle.


@overload
def fallback(
    a: Async[T], b: Async[U] = ..., /, *more: Async[V], on: ErrorFilter = ...
) -> Fallback[T | U | V]: ...
@overload
def fallback(
    a: Sync[T], b: Async[U] = ..., /, *more: Async[V], on: ErrorFilter = ...
) -> Fallback[T | U | V]: ...
@overload
def fallback(
    a: Async[T], b: Sync[U] = ..., /, *more: Async[V], on: ErrorFilter = ...
) -> Fallback[T | U | V]: ...
@overload
def fallback(
    a: Async[T], b: Async[U] = ..., /, *more: Sync[V], on: ErrorFilter = ...
) -> Fallback[T | U | V]: ...
@overload
def fallback(
    a: Sync[T], b: Sync[U] = ..., /, *more: Sync[V], on: ErrorFilter = ...
) -> Fallback[T | U | V]: ...
def fallback(*handlers: Any, on: ErrorFilter = RejectedError) -> Fallback[Any]:
    """Answer in a function's place when it raises an error that `on` selects.

    A handler that cannot answer re-raises the error it was given, which passes to the next.
    """
    return Fallback(handlers, on)
