"""Makes asyncio calls under an interceptor behave as they do on a bare channel.

grpcio gives them no `time_remaining()`, loses a cancellation that comes as they start, and answers
`read()` with EOF after an error. The caller holds grpcio's own object and never ours, so the fixes
have to be put on grpcio's classes. This is the only adapter file that uses grpcio's private names.
"""

import asyncio
import inspect
from collections.abc import AsyncIterator, Callable, Generator
from contextlib import suppress
from functools import cache, wraps
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary

from grpc.aio import _interceptor

_WRITERS = "write", "done_writing"
_GETTERS = "code", "details", "initial_metadata", "trailing_metadata"

# grpcio runs each call's interceptors in a task of their own, which so identifies the call.
_deadlines: WeakKeyDictionary[asyncio.Task[Any], float] = WeakKeyDictionary()


@cache
def install() -> None:
    for shape in ("UnaryUnary", "UnaryStream", "StreamUnary", "StreamStream"):
        kind = getattr(_interceptor, f"Intercepted{shape}Call")
        kind.time_remaining = _time_remaining
        if shape.endswith("Unary"):
            kind.__await__ = _await_response
        else:
            kind._wait_for_interceptor_task_response_iterator = _messages
            kind.read, kind.tripwatch_error = _repeating_error(kind.read), None
        for name in _GETTERS + (_WRITERS if shape.startswith("Stream") else ()):
            setattr(kind, name, _cancellable(getattr(kind, name), ends_call=name in _WRITERS))


# The deadline


def note_timeout(timeout: float) -> None:
    """Call this from an interceptor, just before the call is sent."""
    if task := asyncio.current_task():
        _deadlines[task] = monotonic() + timeout


def _time_remaining(call: Any) -> Any:
    task = call._interceptors_task
    if task in _deadlines:
        return max(0.0, _deadlines[task] - monotonic())
    if not task.done():  # The deadline begins only when the interceptors send the call.
        timeout = inspect.getcoroutinelocals(task.get_coro())["timeout"]
        return None if timeout is None else max(0.0, timeout)
    return None if task.cancelled() or task.exception() else task.result().time_remaining()


# A caller that is cancelled after the interceptors have returned, but before it wakes, would leave
# the call running on the server.


def _cancel(call: Any) -> None:
    with suppress(AttributeError):  # An interceptor's generator may not have made the call yet.
        call.cancel()


def _await_response(call: Any) -> Generator[Any, None, Any]:
    try:
        rpc = yield from call._interceptors_task.__await__()
    except asyncio.CancelledError:
        _cancel(call)
        raise
    return (yield from rpc.__await__())


async def _messages(call: Any) -> AsyncIterator[Any]:
    try:
        rpc = await call._interceptors_task
    except asyncio.CancelledError:
        _cancel(call)
        raise
    async for message in rpc:
        yield message


def _cancellable(method: Callable[..., Any], ends_call: bool) -> Callable[..., Any]:
    """grpcio's method swallows its caller's cancellation while it waits for the interceptors."""

    @wraps(method)
    async def wrapper(call: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            if not call._interceptors_task.done():
                await asyncio.wait([call._interceptors_task])
            return await method(call, *args, **kwargs)
        except asyncio.CancelledError:
            if ends_call:
                _cancel(call)
            raise

    return wrapper


# Reading


def _repeating_error(read: Callable[..., Any]) -> Callable[..., Any]:
    """A stream that was cut off must not look complete to the next `read()`."""

    @wraps(read)
    async def wrapper(call: Any) -> Any:
        if call.tripwatch_error is not None:
            raise call.tripwatch_error.with_traceback(None)
        try:
            return await read(call)
        except (Exception, asyncio.CancelledError) as error:
            if not call._response_aiter.ag_running:  # Two reads at once do not end the stream.
                call.tripwatch_error = error
            raise

    return wrapper
