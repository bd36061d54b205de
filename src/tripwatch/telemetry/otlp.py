"""OTLP export that is right after `fork` and waits only briefly at exit."""

import atexit
import importlib
import logging
import multiprocessing.util
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from opentelemetry.exporter.otlp import proto
from opentelemetry.sdk.logs import LoggerProvider
from opentelemetry.sdk.logs.export import BatchLogRecordProcessor
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from tripwatch._fork import on_fork
from tripwatch.telemetry import names
from tripwatch.telemetry.otlp_variables import GRPC

_log = logging.getLogger(names.SCOPE)


class Export:
    """The three signals' exporters, which share `flush_timeout` at exit."""

    def __init__(self, protocols: dict[str, str], resource: Resource, flush_timeout: float) -> None:
        self._protocols, self._resource = protocols, resource
        self._exit = _Exit(flush_timeout)

    def send_spans(self, provider: TracerProvider) -> None:
        exporter = self._exporter("traces", "trace_exporter", "OTLPSpanExporter")
        provider.add_span_processor(BatchSpanProcessor(exporter))
        self._exit.add(provider.shutdown)

    def meter_provider(self, readers: Sequence[MetricReader]) -> MeterProvider:
        reader = _ForkAwareReader(
            self._exporter("metrics", "metric_exporter", "OTLPMetricExporter")
        )
        # Last, so that a hung collector keeps no other reader from shutting down.
        provider = MeterProvider([*readers, reader], self._resource, shutdown_on_exit=False)
        on_fork(lambda: reader.forget_parent(provider))
        self._exit.add(provider.shutdown)
        return provider

    def logger_provider(self) -> LoggerProvider:
        exporter = self._exporter("logs", "log_exporter", "OTLPLogExporter")
        provider = LoggerProvider(self._resource, shutdown_on_exit=False)
        provider.add_log_record_processor(BatchLogRecordProcessor(exporter))
        self._exit.add(provider.shutdown)
        return provider

    def _exporter(self, signal: str, module: str, name: str) -> Any:
        transport = "grpc" if self._protocols[signal] == GRPC else "http"
        found = importlib.import_module(f"{proto.__name__}.{transport}.{module}")
        return _PerProcess(getattr(found, name))


class _PerProcess:
    """Stands for an exporter, one to a process: workers must not write to one connection."""

    def __init__(self, exporter_type: type) -> None:
        self._exporter_type = exporter_type
        self._by_pid = {os.getpid(): exporter_type()}

    def __getattr__(self, name: str) -> Any:
        pid = os.getpid()
        if pid not in self._by_pid:
            self._by_pid[pid] = self._exporter_type()
        return getattr(self._by_pid[pid], name)


class _ForkAwareReader(PeriodicExportingMetricReader):
    """A reader that starts from zero in a child, so that the processes' totals add up."""

    _rejoining = False

    def forget_parent(self, provider: MeterProvider) -> None:
        # A thread that held one of these is gone. The SDK neither renews them nor offers a way to.
        provider._measurement_consumer._lock = threading.Lock()
        self._export_lock = threading.Lock()
        # A provider drops a reader's sums when it leaves, and starts new ones when it joins.
        self._rejoining = True
        provider.remove_metric_reader(self)
        provider.add_metric_reader(self)
        self._rejoining = False

    def shutdown(self, timeout_millis: float = 30_000, **kwargs: Any) -> None:
        if not self._rejoining:
            super().shutdown(timeout_millis, **kwargs)


class _Exit:
    """Runs each shutdown on its own thread, and gives them all one deadline.

    The SDK's exit hooks run in turn, and each waits 30 s for a hung collector. The threads start
    early because the first releases of Python 3.12 start none at exit.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._shutdowns: list[Callable[[], object]] = []
        self._start_threads()
        on_fork(self._start_threads)
        atexit.register(self._run)
        # multiprocessing ends its workers with os._exit, which skips atexit.
        multiprocessing.util.register_after_fork(self, _Exit._cover_worker)
        if multiprocessing.parent_process() is not None:
            self._cover_worker()

    def add(self, shutdown: Callable[[], object]) -> None:
        self._shutdowns.append(shutdown)
        self._start_thread(shutdown)

    def _start_threads(self) -> None:
        self._exiting = threading.Event()
        self._threads: list[threading.Thread] = []
        for shutdown in self._shutdowns:
            self._start_thread(shutdown)

    def _start_thread(self, shutdown: Callable[[], object]) -> None:
        def await_exit() -> None:
            self._exiting.wait()
            shutdown()

        thread = threading.Thread(target=await_exit, name="tripwatch-flush", daemon=True)
        thread.start()
        self._threads.append(thread)

    def _cover_worker(self) -> None:
        multiprocessing.util.Finalize(None, self._run, exitpriority=-100)

    def _run(self) -> None:
        self._exiting.set()
        deadline = time.monotonic() + self._timeout
        threads, self._threads = self._threads, []
        for thread in threads:
            thread.join(deadline - time.monotonic())
        if any(thread.is_alive() for thread in threads):
            _log.warning("some telemetry was not exported within flush_timeout=%g", self._timeout)
