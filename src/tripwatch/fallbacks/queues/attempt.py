"""Running one stored call, and telling how it ended."""

import asyncio
import signal
import threading
from collections.abc import Callable
from copy import deepcopy
from functools import partial

from tripwatch.breaker.guarded import GuardedFunction, Invocation, ThreadedRun, as_replay
from tripwatch.fallbacks.queues.record import DeferredCall
from tripwatch.fallbacks.results import is_client_error, is_pending, refuse_lazy, status_of
from tripwatch.telemetry.fields import error_type_of


class ReplayAttempt(Invocation):
    abandoned: list[ThreadedRun]

    def __init__(self, function: GuardedFunction, call: DeferredCall) -> None:
        # The arguments are copied, since a function may change them and then fail.
        super().__init__(function, *deepcopy((tuple(call.args), call.kwargs)))
        self.deferred_id = call.id
        self.is_done = False
        self.is_own_fault = False
        """Whether the call itself, and not an outage, is known to have caused the failure."""
        self.error: BaseException | None = None
        self.error_type = "failed_result"
        self.abandoned = []

    async def run(self, on_loop: bool) -> None:
        """Raises only if the replay itself is being stopped, which is not the call's failure."""
        try:
            with self, as_replay():
                result = await self._call(on_loop)
            refuse_lazy(self, result)
            self.is_done = self.succeeded and status_of(result) < 400
            self.is_own_fault = self.succeeded and is_client_error(result)
        except BaseException as error:
            if _is_interruption(error, on_loop):
                raise
            self.error, self.error_type = error, error_type_of(error)
            self.is_own_fault = (
                not isinstance(error, Exception)
                or self.is_ignored_or_healthy(error)
                or self.is_healthy_no(error)
            )

    async def _call(self, on_loop: bool) -> object:
        work = partial(self.function.fn, *self.args, **self.kwargs)
        if self.function.is_async:
            return await work()
        if not on_loop:
            return work()
        threaded = ThreadedRun(self.function.fn)
        try:
            return await asyncio.to_thread(threaded.run, work)
        except asyncio.CancelledError:
            if not threaded.cancel():
                self.abandoned.append(threaded)
            raise

    def when_ended(self, callback: Callable[[], object]) -> None:
        """Call back once no abandoned thread runs the call any more, with `is_done` up to date."""
        for run in self.abandoned:
            if not run.done():
                run.add_done_callback(lambda _: self.when_ended(callback))
                return
        for run in filter(self.succeeded_late, self.abandoned):
            kind: type = type(result := run.result())
            self.is_done |= status_of(result) < 400 and not is_pending(kind)
        callback()

    def raise_if_signalled(self) -> None:
        """An exit that may have come from the program's signal handler must go on."""
        if self.error is None or isinstance(self.error, Exception | asyncio.CancelledError):
            return
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and callable(signal.getsignal(signal.SIGTERM)):
            raise self.error


def _is_interruption(error: BaseException, on_loop: bool) -> bool:
    if isinstance(error, asyncio.CancelledError):
        # The call may only have awaited some other task that was cancelled.
        return on_loop and (task := asyncio.current_task()) is not None and task.cancelling() > 0
    return isinstance(error, KeyboardInterrupt | GeneratorExit)
