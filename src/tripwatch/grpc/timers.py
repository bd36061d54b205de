"""`loop.call_later` for sync calls: one thread serves them all, and ends when none is left."""

import math
import threading
import time
from collections.abc import Callable
from functools import partial

from tripwatch.adapter import PerProcess


class Timers:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._due: dict[Callable[[], None], float] = {}
        self._wakes_at = math.inf  # It is infinite while there is no thread.

    def start(self, delay: float, action: Callable[[], None]) -> Callable[[], object]:
        """Returns what stops the timer. That takes no lock, so a finaliser may call it."""
        due = time.monotonic() + delay
        with self._changed:
            if self._wakes_at == math.inf:
                threading.Thread(target=self._serve, name="tripwatch-timers", daemon=True).start()
            self._due[action] = due
            if due < self._wakes_at:
                self._wakes_at = due
                self._changed.notify()
        return partial(self._due.pop, action, None)

    def _serve(self) -> None:
        while self._fire_or_wait():
            pass

    def _fire_or_wait(self) -> bool:
        with self._changed:
            now = time.monotonic()
            overdue = [action for action, due in self._due.copy().items() if due <= now]
            if not overdue:
                self._wakes_at = min(self._due.copy().values(), default=math.inf)
                if self._wakes_at == math.inf:
                    return False
                self._changed.wait(min(self._wakes_at - now, threading.TIMEOUT_MAX))
        for action in overdue:
            if self._due.pop(action, None) is not None:
                action()
        return True


_timers = PerProcess(Timers)


def start_timer(delay: float, action: Callable[[], None]) -> Callable[[], object]:
    return _timers.value.start(delay, action)
