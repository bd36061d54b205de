"""The threads on which a breaker with a `timeout` runs sync functions.

The standard library's pool will not do: it queues work, and joins a hung thread at exit.
"""

import queue
import threading
from collections.abc import Callable
from typing import Any

IDLE_SECONDS = 30.0


class Job:
    __slots__ = ("done", "error", "owner", "result", "work")

    def __init__(self, owner: object, work: Callable[[], Any]) -> None:
        self.owner, self.work = owner, work
        self.result: Any = None
        self.error: BaseException | None = None
        self.done = threading.Lock()
        self.done.acquire()


class Workers:
    """Starts a thread when none is idle. The engine bounds them, by what it admits to `busy`."""

    def __init__(self, name: str) -> None:
        self._name = f"tripwatch-{name}"
        self._lock = threading.RLock()
        # The class is looked up now, since gevent may have replaced it after we were imported.
        self._jobs: queue.SimpleQueue[Job] = queue.SimpleQueue()
        self._idle = 0
        self.busy: set[object] = set()
        self.abandoned: set[object] = set()
        """Calls whose caller has gone. They keep their `max_concurrent` slot."""

    def start(self, job: Job) -> None:
        with self._lock:
            reuse = self._idle > 0
            self._idle -= reuse
        if not reuse:
            threading.Thread(target=self._serve, name=self._name, daemon=True).start()
        self._jobs.put(job)

    def abandon(self, owner: object) -> bool:
        """Whether its job is still running."""
        with self._lock:
            if running := owner in self.busy:
                self.abandoned.add(owner)
            return running

    def release(self, owner: object) -> None:
        with self._lock:
            self.busy.discard(owner)
            self.abandoned.discard(owner)

    def _serve(self) -> None:
        while True:
            try:
                self._run(self._jobs.get(timeout=IDLE_SECONDS))
            except queue.Empty:
                with self._lock:
                    if self._idle:  # Otherwise a job is on its way to this thread.
                        self._idle -= 1
                        return

    def _run(self, job: Job) -> None:
        try:
            job.result = job.work()
        except BaseException as error:
            job.error = error
        with self._lock:
            self._idle += 1
            self.release(job.owner)
        job.done.release()
        del job  # The error's traceback holds this frame.
