"""Putting an adapter around a client's method, so that no fault of ours reaches the caller."""

from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from typing import Any, TypeAlias

from tripwatch.auto import state
from tripwatch.auto.callers import is_exempt
from tripwatch.breaker.errors import RejectedError

Function: TypeAlias = Callable[..., Any]

_NOTHING = object()


@cache
def adapter(name: str) -> Any:
    """An adapter's module. Import it only at a call: it may itself be importing the client."""
    return import_module(f"tripwatch.{name}")


def guarded(guard: Function, method: Function, exempt: Function = is_exempt) -> Function:
    """`method`, by way of `guard(circuits, call, *args, **kwargs)` unless the call is exempt."""

    @wraps(method)
    def wrapper(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = OriginalCall(method, owner)
        try:
            if (circuits := state.circuits) is not None and not exempt():
                return guard(circuits, call, *args, **kwargs)
        except BaseException as error:
            if not call.recover(error):
                raise
        return method(owner, *args, **kwargs) if call.result is _NOTHING else call.result

    return wrapper


def async_guarded(guard: Function, method: Function, exempt: Function) -> Function:
    """As `guarded`, for a coroutine function."""

    @wraps(method)
    async def wrapper(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = OriginalCall(method, owner)
        try:
            if (circuits := state.circuits) is not None and not exempt():
                return await guard(circuits, call, *args, **kwargs)
        except BaseException as error:
            if not call.recover(error):
                raise
        return await method(owner, *args, **kwargs) if call.result is _NOTHING else call.result

    return wrapper


class OriginalCall:
    """One call of a client's own method, for an adapter to make.

    It keeps the outcome, so that after a fault of ours a request is neither lost nor sent twice.
    """

    result: Any = _NOTHING
    _error: BaseException | None = None

    def __init__(self, method: Function, owner: Any) -> None:
        self._method, self.owner = method, owner

    def send(self, *args: Any, **kwargs: Any) -> Any:
        try:
            self.result = self._method(self.owner, *args, **kwargs)
        except BaseException as error:
            self._error = error
            raise
        return self.result

    async def async_send(self, *args: Any, **kwargs: Any) -> Any:
        try:
            self.result = await self._method(self.owner, *args, **kwargs)
        except BaseException as error:
            self._error = error
            raise
        return self.result

    def recover(self, error: BaseException) -> bool:
        """Whether `error`, which left the adapter, is a fault of ours. If so, it is logged."""
        # The traceback holds this object, so keeping the error would make a cycle.
        own, self._error = self._error, None
        if error is own or isinstance(error, RejectedError) or not isinstance(error, Exception):
            return False
        if not isinstance(own, Exception | None):
            return False  # An adapter applies a timeout by cancelling, and raises its own error.
        state.report_fault(error)
        if own is not None:
            raise own
        return True


class FaultBarrier:
    """A `with` block for our own code, which logs any error but a rejection."""

    def __enter__(self) -> None:
        return None

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception) or isinstance(error, RejectedError):
            return False
        state.report_fault(error)
        return True
