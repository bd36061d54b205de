"""Enforcing `timeout`: a coroutine is cancelled, and a sync function is left to its worker."""

import asyncio
from collections.abc import Callable
from contextvars import copy_context
from types import TracebackType
from typing import Any

from tripwatch.breaker.call import Call
from tripwatch.breaker.engine import Engine
from tripwatch.breaker.errors import CallTimeoutError
from tripwatch.breaker.workers import Job
from tripwatch.core.states import IGNORED, TIMEOUT


def refuse_timeout(engine: Engine, form: str, instead: str) -> None:
    if engine.settings.timeout is not None:
        raise TypeError(
            f"circuit {engine.name!r} has timeout={engine.settings.timeout:g}, which {form} cannot "
            f"honour; use {instead}, or a breaker with slow_after in place of timeout"
        )


def _time_out(call: Call, timeout: float) -> CallTimeoutError:
    error = CallTimeoutError(call.engine.name, timeout)
    call.settle(TIMEOUT, "timeout", error)
    return error


class Deadline:
    """`asyncio.timeout`, told apart from a `TimeoutError` that the guarded code raises."""

    def __init__(self, call: Call, timeout: float) -> None:
        self._call, self._seconds = call, timeout

    async def __aenter__(self) -> None:
        try:
            self._timeout = await asyncio.timeout(self._seconds).__aenter__()
        except RuntimeError as error:
            self._call.settle(IGNORED)
            raise TypeError("timeout needs asyncio; use slow_after with other loops") from error

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            await self._timeout.__aexit__(kind, error, traceback)
        except TimeoutError:
            raise _time_out(self._call, self._seconds) from error
        if self._timeout.expired():  # The guarded code caught its cancellation.
            _time_out(self._call, self._seconds)


def run_on_worker(call: Call, timeout: float, work: Callable[[], Any]) -> Any:
    workers = call.engine.workers
    if workers is None or call not in workers.busy:
        return work()  # A shadow breaker's workers are all busy, and it may not reject.
    context = copy_context()
    job = Job(call, lambda: context.run(work))
    try:
        workers.start(job)
    except RuntimeError:  # No thread could be started, which is not the dependency's fault.
        workers.release(call)
        call.settle(IGNORED)
        raise
    if not job.done.acquire(timeout=timeout):
        raise _time_out(call, timeout)
    try:
        if job.error is not None:
            raise job.error
        return job.result
    finally:
        job.error = None  # Or the error, its traceback and this frame would form a cycle.
