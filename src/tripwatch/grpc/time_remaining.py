"""Gives asyncio calls back `time_remaining()`, which grpcio leaves out under any interceptor.

The caller holds grpcio's own object and never ours, so the method has to be put on grpcio's
classes. This is the only file that uses grpcio's private names.
"""

import asyncio
import inspect
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary

from grpc.aio import _interceptor

# grpcio runs each call's interceptors in a task of their own, which so identifies the call.
_deadlines: WeakKeyDictionary[asyncio.Task[Any], float] = WeakKeyDictionary()


def install() -> None:
    """Replace the methods that only raise `NotImplementedError`."""
    for shape in ("UnaryUnary", "UnaryStream", "StreamUnary", "StreamStream"):
        getattr(_interceptor, f"Intercepted{shape}Call").time_remaining = _time_remaining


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
