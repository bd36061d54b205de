"""The thread that does a queue's I/O, so that callers can time out and event loops never block.

The standard library's pool will not do: it refuses work once the main thread has ended, while
other threads and exit handlers may still defer calls.
"""

import asyncio
import queue
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from time import monotonic
from typing import Any, TypeAlias, TypeVar

from tripwatch._fork import reset_after_fork
from tripwatch.fallbacks.coroutines import run_sync
from tripwatch.fallbacks.queues.storage import Cursor, QueueError, Storage

T = TypeVar("T")
Job: TypeAlias = tuple[Future[Any], Callable[[], object]]
Jobs: TypeAlias = "queue.SimpleQueue[Job | None]"
"""None tells the thread to end."""
TIMER_RESOLUTION = 1.0


class Executor:
    """Runs jobs in order. Its thread starts on first use, and again after `stop` or a fork."""

    def __init__(self, name: str, storage: Storage, timeout: float) -> None:
        self.name, self.storage, self._timeout = name, storage, timeout
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        self._jobs: Jobs | None = None
        self._thread: threading.Thread | None = None
        self.timers: dict[Callable[[], object], float] = {}
        """Jobs to run at a `monotonic` time. One that is removed first does not run."""

    def submit(self, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            # The queue is made here, because gevent may replace its class after the import.
            if (jobs := self._jobs) is None:
                # Stored first, because under gevent starting a thread lets other callers run.
                jobs = self._jobs = queue.SimpleQueue()
                self._start(jobs)
            jobs.put((future, work))
        return future

    def _start(self, jobs: Jobs) -> None:
        name, previous = f"tripwatch-queue-{self.name}", self._thread
        thread = threading.Thread(target=self._serve, args=(jobs, previous), name=name, daemon=True)
        try:
            thread.start()
        except RuntimeError:
            self._jobs = None
            raise
        self._thread = thread

    def run(self, work: Callable[[], T], timeout: float | None = None) -> T:
        return run_sync(self.arun(work, timeout, on_loop=False))

    async def arun(
        self, work: Callable[[], T], timeout: float | None = None, *, on_loop: bool
    ) -> T:
        """Unless `on_loop` is set, this blocks and never suspends."""
        future, timeout = self.submit(work), timeout or self._timeout
        try:
            if not on_loop:
                return future.result(timeout)
            async with asyncio.timeout(timeout):
                return await asyncio.wrap_future(future)
        except TimeoutError:
            effect = "nothing was done" if future.cancel() else "the request may yet take effect"
            message = f"queue {self.name!r} did not answer in {timeout:g} s; {effect}"
            raise QueueError(message) from None
        finally:
            del future  # An error's traceback holds this frame, which must not hold the error.

    async def close_cursor(self, cursor: Cursor, *, on_loop: bool) -> None:
        """The cursor is closed even if the wait for that times out or is cancelled."""
        self.submit(cursor.close)
        # A coroutine that is being closed, as by the garbage collector, may not wait.
        if not (on_loop and isinstance(sys.exception(), GeneratorExit)):
            with suppress(QueueError):
                await self.arun(lambda: None, on_loop=on_loop)

    def stop(self) -> None:
        with self._lock:
            if self._jobs is not None:
                self._jobs.put(None)
                self._jobs = None

    def _serve(self, jobs: Jobs, previous: threading.Thread | None) -> None:
        if previous is not None:
            previous.join()  # It was stopped, but may still be using the storage.
        while job := self._next_job(jobs):
            self._do(*job)
            del job  # It may hold the last reference to the queue, whose end stops this thread.
        with suppress(*self.storage.errors):
            self.storage.close()

    def _next_job(self, jobs: Jobs) -> Job | None:
        while True:
            for work in [each for each, due in self.timers.copy().items() if due <= monotonic()]:
                if self.timers.pop(work, None):
                    return Future(), work
            with suppress(queue.Empty):
                return jobs.get(timeout=TIMER_RESOLUTION)

    def _do(self, future: Future[Any], work: Callable[[], object]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except self.storage.errors as cause:
                error = QueueError(f"queue {self.name!r} is unavailable: {cause!r}")
                error.__cause__ = cause
                future.set_exception(error)
            except Exception as error:
                future.set_exception(error)
