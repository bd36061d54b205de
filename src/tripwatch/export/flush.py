"""Getting the last signals to the collector when the process ends."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Any

from tripwatch._exit import on_exit
from tripwatch._fork import on_fork
from tripwatch._sigterm import on_sigterm
from tripwatch._threads import start_thread
from tripwatch.telemetry import names

_log = logging.getLogger(names.SCOPE)


class ExitFlush:
    """At exit, runs each provider's shutdown on its own thread, and gives them all one deadline.

    The SDK's exit hooks run in turn, and each waits 30 s for a hung collector. The threads start
    early because the first releases of Python 3.12 start none at exit.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._shutdowns: list[Callable[[], object]] = []
        self._start_threads()
        on_fork(self._start_threads)
        on_exit(self._flush)

    def add(self, provider: Any) -> None:
        self._shutdowns.append(provider.shutdown)
        self._start_thread(provider.shutdown)
        on_sigterm(lambda: self._force_flush(provider), self._timeout)

    def _force_flush(self, provider: Any) -> None:
        if not self._exiting.is_set():
            provider.force_flush()
        # A pool sends SIGTERM to workers that it has just told to exit.
        if self._exiting.is_set():
            for each in self._finished:
                each.wait()

    def _start_threads(self) -> None:
        self._exiting = threading.Event()
        self._finished: list[threading.Event] = []
        for shutdown in self._shutdowns:
            self._start_thread(shutdown)

    def _start_thread(self, shutdown: Callable[[], object]) -> None:
        exiting, finished = self._exiting, threading.Event()

        def await_exit() -> None:
            exiting.wait()
            try:
                shutdown()
            finally:
                finished.set()

        self._finished.append(finished)
        start_thread(await_exit)

    def _flush(self) -> None:
        self._exiting.set()
        deadline = time.monotonic() + self._timeout
        if not all(each.wait(max(0.0, deadline - time.monotonic())) for each in self._finished):
            _log.warning("some telemetry was not exported within flush_timeout=%g", self._timeout)
