"""The `fallback` decorator."""

from __future__ import annotations

import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator
from contextlib import suppress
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

from tripwatch.breaker.classify import ErrorFilter, as_test, selects
from tripwatch.breaker.errors import RejectedError
from tripwatch.breaker.guarded import Function, GuardedFunction, Invocation
from tripwatch.fallbacks import names
from tripwatch.fallbacks.coroutines import run_sync
from tripwatch.fallbacks.handler import FunctionHandler, Handler, T_co
from tripwatch.fallbacks.results import refuse_lazy
from tripwatch.fallbacks.signals import count, fell_back
from tripwatch.fallbacks.streams import start
from tripwatch.fallbacks.web import warn_if_above_route
from tripwatch.telemetry.fields import error_type_of
from tripwatch.telemetry.names import ERROR_TYPE, FUNCTION

P = ParamSpec("P")
R = TypeVar("R")

if TYPE_CHECKING:
    import typing_extensions  # For defaults, which `typing` has only from Python 3.13.

    T = TypeVar("T")
    U = typing_extensions.TypeVar("U", default=Never)
    V = typing_extensions.TypeVar("V", default=Never)

    # Overloads tell these apart, since type checkers cannot solve `Awaitable[T] | T`.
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
        self._on = as_test("on", on)

    @overload
    def __call__(
        self, fn: Callable[P, Coroutine[Any, Any, R]], /
    ) -> Callable[P, Coroutine[Any, Any, R | T_co]]: ...
    @overload
    def __call__(self, fn: Callable[P, R], /) -> Callable[P, R | T_co]: ...
    def __call__(self, fn: Any, /) -> Any:
        if isinstance(fn, classmethod | staticmethod):
            return type(fn)(self(fn.__func__))
        function = self._attach(fn)
        warn_if_above_route(sys._getframe(1))
        wrap = self._wrap_generator if function.is_generator else self._wrap_function
        return wraps(fn)(wrap(function))

    def _attach(self, fn: Any) -> GuardedFunction:
        if not callable(fn):
            raise TypeError(
                f"fallback decorates functions, not a {type(fn).__name__}; "
                "write @fallback(handler), with the parentheses"
            )
        function = GuardedFunction(fn)
        for handler in self._handlers:
            handler.attach(function)
            if function.breakers:  # The counter starts at zero, or a rate would miss the first use.
                for outcome in (names.ANSWERED, names.PASSED, names.FAILED):
                    count(function.emitter(), handler.label, outcome, 0)
        return function

    def _wrap_function(self, function: GuardedFunction) -> Function:
        async def with_async_fallback(*args: Any, **kwargs: Any) -> Any:
            call = self._begin(Invocation(function, args, kwargs, with_async_fallback))
            try:
                with call:
                    result = await function.fn(*args, **kwargs)
            except Exception as error:
                if not self._handles(call, error):
                    raise
                return await self._answer(call, error)
            return self._returned(call, result)

        def with_fallback(*args: Any, **kwargs: Any) -> Any:
            call = self._begin(Invocation(function, args, kwargs, with_fallback))
            try:
                with call:
                    result = function.fn(*args, **kwargs)
            except Exception as error:
                if not self._handles(call, error):
                    raise
                return run_sync(self._answer(call, error))
            return self._returned(call, result)

        return with_async_fallback if function.is_async else with_fallback

    def _wrap_generator(self, function: GuardedFunction) -> Function:
        async def begin(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            try:
                return await start(function.fn(*args, **kwargs), function.is_async)
            except Exception as error:
                if not self._handles(call := Invocation(function, args, kwargs), error):
                    raise
                return await self._answer(call, error)

        def with_fallback(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            return (yield from run_sync(begin(args, kwargs)))

        async def with_async_fallback(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
            generator, ready = await begin(args, kwargs)
            while ready:
                try:
                    step = generator.asend((yield ready.pop()))
                except GeneratorExit:
                    await generator.aclose()
                    raise
                except BaseException as thrown:
                    step = generator.athrow(thrown)
                with suppress(StopAsyncIteration):
                    ready.append(await step)

        return with_async_fallback if function.is_async else with_fallback

    def _begin(self, call: Invocation) -> Invocation:
        for handler in self._handlers:
            handler.before(call)
        return call

    def _returned(self, call: Invocation, result: Any) -> Any:
        refuse_lazy(call, result)
        for handler in self._handlers:
            handler.returned(call, result)
        return result

    def _handles(self, call: Invocation, error: Exception) -> bool:
        try:
            for handler in self._handlers:
                handler.raised(call, error)
            if call.function.ignores(error):
                return False
            is_group = isinstance(error, ExceptionGroup)
            return selects(self._on, error) or (is_group and bool(self._on(error)))
        except Exception as fault:
            call.function.emitter(error).fault("a fallback's `on`", fault)
            return False

    async def _answer(self, call: Invocation, error: Exception) -> Any:
        emitter = call.function.emitter(error)
        traceback = error.__traceback__
        for handler in self._handlers:
            fields: dict[str, Any] = {
                FUNCTION: call.function.name,
                names.CAUSE: type(error).__name__,
                names.HANDLER: handler.label,
                names.OUTCOME: names.ANSWERED,
            }
            with emitter.span(names.FALLBACK_EVENT, fields):
                try:
                    return await handler.answer(call, error, fields)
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
            del error  # Its traceback holds this frame, so a name here would make a cycle.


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

    Put it above the breaker and above any retry decorator. On a generator, it answers only if
    the error comes before the first item, and each handler must be a generator too.

    Args:
        handlers: Tried in order: `Default`, `LastGood`, `Defer`, or a function of
            `(error, *args, **kwargs)`. One that re-raises the error passes it to the next.
        on: An exception class, a tuple of them or a predicate. By default, any breaker's
            rejection, also when an SDK has wrapped it in another error.
    """
    return Fallback(handlers, on)
