"""Exporters that are right after `fork`, and that hold up the exit only briefly."""

import logging
import os
import threading
import time
from collections.abc import Callable
from importlib import import_module
from importlib.metadata import entry_points
from typing import Any

from tripwatch._exit import on_exit
from tripwatch._extras import needs_extra
from tripwatch._fork import on_fork
from tripwatch._threads import start_thread
from tripwatch.telemetry import names

_log = logging.getLogger(names.SCOPE)


def load_exporters(signal: str, exporter_names: list[str]) -> list[Any]:
    """The exporters that are installed under these names, as the SDK's entry points."""
    if any(name.startswith("otlp_proto") for name in exporter_names):
        with needs_extra("otlp"):
            import_module("opentelemetry.exporter.otlp")
    installed = entry_points(group=f"opentelemetry_{signal}_exporter")
    exporters = []
    for name in exporter_names:
        try:
            exporters.append(_ExporterPerProcess(installed[name].load()))
        except Exception as error:
            # Its message is left out, since it may quote a secret from the environment.
            _log.warning("the %s exporter %r cannot start (%s)", signal, name, type(error).__name__)
    return exporters


class _ExporterPerProcess:
    """Stands for an exporter, one to a process: workers must not write to one connection.

    A child makes its own at first use, since gRPC cannot open a channel inside a fork hook.
    """

    def __init__(self, exporter_type: type) -> None:
        self._exporter_type = exporter_type
        self._by_pid = {os.getpid(): exporter_type()}

    def __getattr__(self, name: str) -> Any:
        pid = os.getpid()
        if pid not in self._by_pid:
            self._by_pid[pid] = self._exporter_type()
        return getattr(self._by_pid[pid], name)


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

    def add(self, shutdown: Callable[[], object]) -> None:
        self._shutdowns.append(shutdown)
        self._start_thread(shutdown)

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
