"""The thread that does a queue's I/O, so that no caller waits too long and no event loop at all."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

from tripwatch._fork import reset_after_fork
from tripwatch._gc import is_finalising
from tripwatch.fallbacks.handler import finish
from tripwatch.fallbacks.queues.storage import Cursor, QueueError, Storage

T = TypeVar("T")
Jobs = SimpleQueue[tuple[Future[Any], Callable[[], object]] | None]


class Clerk:
    """Starts its thread on first use, and again after `stop` or a fork."""

    def __init__(self, name: str, storage: Storage, timeout: float) -> None:
        self._name, self._storage, self.timeout = name, storage, timeout
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        self._serving = threading.Lock()
        self._jobs: Jobs | None = None

    def submit(self, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            if self._jobs is None:
                jobs = Jobs()
                name = f"tripwatch-queue-{self._name}"
                threading.Thread(target=self._serve, args=(jobs,), name=name, daemon=True).start()
                self._jobs = jobs
            self._jobs.put((future, work))
        return future

    async def ask(self, work: Callable[[], T], on_loop: bool, timeout: float | None = None) -> T:
        """Unless `on_loop`, this blocks, and so never suspends."""
        future, timeout = self.submit(work), timeout or self.timeout
        try:
            if not on_loop:
                return future.result(timeout)
            async with asyncio.timeout(timeout):
                return await asyncio.wrap_future(future)
        except TimeoutError:
            effect = "nothing was done" if future.cancel() else "the request may yet take effect"
            raise QueueError(
                f"queue {self._name!r} did not answer in {timeout:g} s; {effect}"
            ) from None
        finally:
            del future  # Or an error, its traceback and this frame would form a cycle.

    def wait_for(self, work: Callable[[], T], timeout: float | None = None) -> T:
        return finish(self.ask(work, False, timeout))

    async def release(self, cursor: Cursor, on_loop: bool) -> None:
        """Close the cursor, even if the wait for that is cut short."""
        self.submit(cursor.close)
        if not is_finalising():
            with suppress(QueueError):
                await self.ask(lambda: None, on_loop)

    def stop(self) -> None:
        with self._lock:
            if self._jobs is not None:
                self._jobs.put(None)
                self._jobs = None

    def _serve(self, jobs: Jobs) -> None:
        with self._serving:  # A stopped thread may still be finishing.
            while self._serve_one(jobs):
                pass
            with suppress(*self._storage.errors):
                self._storage.close()

    def _serve_one(self, jobs: Jobs) -> bool:
        if (job := jobs.get()) is None:
            return False
        future, work = job
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except self._storage.errors as cause:
                error = QueueError(f"queue {self._name!r} is unavailable: {cause!r}")
                error.__cause__ = cause
                future.set_exception(error)
            except Exception as error:
                future.set_exception(error)
        return True
