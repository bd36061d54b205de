"""Exporters that are right after `fork`, and that log no secret."""

import logging
import os
import re
import threading
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.metadata import entry_points
from typing import Any

from tripwatch._descriptors import generation
from tripwatch._extras import needs_extra
from tripwatch._fork import on_fork, unless_subprocess
from tripwatch.telemetry import names

FORK_DELAY = 0.25
"""How long a fork waits for a gRPC export before it cancels it."""

_log = logging.getLogger(names.SCOPE)


def load_exporters(signal: str, exporter_names: list[str]) -> list[Any]:
    """The exporters that are installed under these names, as the SDK's entry points."""
    if any(name.startswith("otlp_proto") for name in exporter_names):
        with needs_extra("otlp"):
            import_module("opentelemetry.exporter.otlp")
    installed = entry_points(group=f"opentelemetry_{signal}_exporter")
    exporters = []
    for name in exporter_names:
        wrap = _GrpcExporter if name == "otlp_proto_grpc" else _ExporterPerProcess
        try:
            exporter_type = installed[name].load()
            for base in getattr(exporter_type, "__mro__", ()):
                if base.__module__.startswith("opentelemetry.exporter.otlp."):
                    logging.getLogger(base.__module__).addFilter(_hide_urls)
            exporters.append(wrap(exporter_type))
        except Exception as error:
            # Its message is left out, since it may quote a secret from the environment.
            _log.warning("the %s exporter %r cannot start (%s)", signal, name, type(error).__name__)
    return exporters


def _hide_urls(record: logging.LogRecord) -> bool:
    """An exporter's errors quote the endpoint, and some vendors put a token in its path."""
    record.msg = re.sub(r"""(://|(?<=[\s'"])/)\S+""", r"\1...", record.getMessage())
    record.args = ()
    return True


def _owner() -> tuple[int, int]:
    """It changes at a fork, and when a daemon closes its descriptors."""
    return os.getpid(), generation()


class _ExporterPerProcess:
    """Stands for an exporter, one to a process: workers must not write to one connection.

    A child makes its own at first use, since gRPC cannot open a channel inside a fork hook. So does
    a daemon, whose own files now have the numbers of the old connections. The old exporters are
    kept, because collecting one would close those numbers.
    """

    def __init__(self, exporter_type: Callable[..., Any]) -> None:
        self._exporter_type = exporter_type
        self._by_owner = {_owner(): exporter_type()}

    def _current(self) -> Any:
        if (owner := _owner()) not in self._by_owner:
            self._by_owner[owner] = self._exporter_type()
        return self._by_owner[owner]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._current(), name)


class _GrpcExporter(_ExporterPerProcess):
    """Has no export under way at a fork, since gRPC can then hang in the child."""

    def __init__(self, exporter_type: Callable[..., Any]) -> None:
        # Otherwise older releases of gRPC give a child's new channel the parent's connection.
        options = (("grpc.use_local_subchannel_pool", 1),)
        super().__init__(partial(exporter_type, channel_options=options))
        self._make_locks()
        before, after = unless_subprocess(self._pause), unless_subprocess(self._resume)
        on_fork(self._make_locks, before=before, after_in_parent=after)

    def _make_locks(self) -> None:
        self._forking, self._exporting = threading.RLock(), threading.Lock()

    def export(self, *args: object, **kwargs: object) -> Any:
        """An export that a fork has cancelled is made again."""
        while True:
            with self._forking:
                exporter = self._current()
                self._exporting.acquire()
            try:
                result = exporter.export(*args, **kwargs)
                if result.name == "SUCCESS" or exporter in self._by_owner.values():
                    return result
            except ValueError:  # gRPC raises this for a channel that was closed a moment ago.
                if exporter in self._by_owner.values():
                    raise
            finally:
                self._exporting.release()

    def _pause(self) -> None:
        self._forking.acquire()
        if not self._wait_for_export():
            # The new channel opens first. Closing the last one would begin gRPC's shutdown in
            # the background, and a fork in the middle of that hangs.
            slow, self._by_owner[_owner()] = self._current(), self._exporter_type()
            slow.shutdown()
            self._wait_for_export()

    def _wait_for_export(self) -> bool:
        if has_ended := self._exporting.acquire(timeout=FORK_DELAY):
            self._exporting.release()
        return has_ended

    def _resume(self) -> None:
        self._forking.release()
