"""Flushing before an unhandled SIGTERM ends the process, which runs no exit hook."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache

from tripwatch._threads import start_thread

_flushes: list[tuple[Callable[[], object], float]] = []


def on_sigterm(flush: Callable[[], object], timeout: float) -> None:
    """Give a function `timeout` seconds, on its own thread, before SIGTERM ends the process."""
    _flushes.append((flush, timeout))
    if os.name == "posix":
        _start_watcher()


@cache
def _start_watcher() -> None:
    with suppress(ImportError, AttributeError):  # Python can be built without ctypes.
        from tripwatch._sigterm.watcher import Watcher

        Watcher(_flush_all)


def _flush_all() -> None:
    def run(flush: Callable[[], object], finished: threading.Event) -> None:
        with suppress(Exception):
            flush()
        finished.set()

    began, events = time.monotonic(), [threading.Event() for _ in _flushes]
    for (flush, _), finished in zip(_flushes, events, strict=False):
        start_thread(run, flush, finished)
    for (_, timeout), finished in zip(_flushes, events, strict=False):
        finished.wait(max(0.0, began + timeout - time.monotonic()))
