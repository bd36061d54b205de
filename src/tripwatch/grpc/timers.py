"""`loop.call_later` for sync calls: one thread serves them all, and ends when none is left."""

import math
import threading
import time
from collections.abc import Callable
from functools import partial

from tripwatch.adapter import PerProcess


class Timers:
    """gevent may patch `threading` after this is made, as under `gunicorn --preload`.

    So nothing waits while it holds the lock, and the event is made together with its thread.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._due: dict[Callable[[], None], float] = {}
        self._wakes_at = math.inf  # It is infinite while there is no thread.

    def start(self, delay: float, action: Callable[[], None]) -> Callable[[], object]:
        """Returns a function that stops the timer. It takes no lock, so a finaliser may call it."""
        due = time.monotonic() + delay
        with self._lock:
            self._due[action] = due
            wakes_at, self._wakes_at = self._wakes_at, min(due, self._wakes_at)
            if wakes_at == math.inf:
                self._changed = threading.Event()
        if wakes_at == math.inf:
            try:
                threading.Thread(target=self._serve, name="tripwatch-timers", daemon=True).start()
            except RuntimeError:  # No thread could be started, so the next timer must try again.
                self._wakes_at = math.inf
                raise
        elif due < wakes_at:
            self._changed.set()
        return partial(self._due.pop, action, None)

    def _serve(self) -> None:
        while True:
            self._changed.clear()
            for action, due in self._due.copy().items():
                if due <= time.monotonic() and self._due.pop(action, None) is not None:
                    action()
            with self._lock:
                self._wakes_at = wakes_at = min(self._due.copy().values(), default=math.inf)
            if wakes_at == math.inf:
                return
            self._changed.wait(min(wakes_at - time.monotonic(), threading.TIMEOUT_MAX))


_timers = PerProcess(Timers)


def start_timer(delay: float, action: Callable[[], None]) -> Callable[[], object]:
    return _timers.value.start(delay, action)
