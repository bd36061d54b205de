"""Putting an adapter around a client's method, so that no fault of ours reaches the caller."""

from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from typing import Any, Self, TypeAlias

from tripwatch.auto import state
from tripwatch.auto.callers import is_exempt
from tripwatch.breaker.errors import RejectedError

Function: TypeAlias = Callable[..., Any]

_NOTHING = object()


@cache
def adapter(name: str) -> Any:
    """An adapter's module. Import it only at a call: it may itself be importing the client."""
    return import_module(f"tripwatch.{name}")


def guarded(guard: Function, method: Function) -> Function:
    """`method`, by way of `guard(circuits, method, *args, **kwargs)` unless the call is exempt."""

    @wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with FaultBarrier(method) as barrier:
            if (circuits := state.circuits) is not None and not is_exempt():
                return guard(circuits, barrier.call, *args, **kwargs)
        return method(*args, **kwargs) if barrier.result is _NOTHING else barrier.result

    return wrapper


def async_guarded(guard: Function, method: Function) -> Function:
    """As `guarded`, for a coroutine function."""

    @wraps(method)
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        with FaultBarrier(method) as barrier:
            if (circuits := state.circuits) is not None and not is_exempt():
                return await guard(circuits, barrier.async_call, *args, **kwargs)
        return await method(*args, **kwargs) if barrier.result is _NOTHING else barrier.result

    return wrapper


class FaultBarrier:
    """A `with` block that logs our own errors, and lets out rejections and those of `method`.

    It keeps the method's result, so that a request is neither lost nor sent twice after a fault.
    """

    result: Any = _NOTHING
    _error: BaseException | None = None

    def __init__(self, method: Any = None) -> None:
        self._method = method

    def call(self, *args: Any, **kwargs: Any) -> Any:
        try:
            self.result = self._method(*args, **kwargs)
        except BaseException as error:
            self._error = error
            raise
        return self.result

    async def async_call(self, *args: Any, **kwargs: Any) -> Any:
        try:
            self.result = await self._method(*args, **kwargs)
        except BaseException as error:
            self._error = error
            raise
        return self.result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if error is None:
            return False
        # The error's traceback holds this object, so keeping it would make a cycle.
        methods_error, self._error = self._error, None
        if error is methods_error or isinstance(error, RejectedError):
            return False
        # An adapter applies a timeout by cancelling the method, and then raises its own error.
        if not isinstance(error, Exception) or not isinstance(methods_error, Exception | None):
            return False
        state.report_fault(error)
        if methods_error is not None:
            raise methods_error
        return True
