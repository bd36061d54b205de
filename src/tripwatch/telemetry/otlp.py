"""OTLP export that is right after `fork` and waits only briefly at exit."""

import atexit
import importlib
import multiprocessing.util
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

from opentelemetry.sdk.logs import LoggerProvider
from opentelemetry.sdk.logs.export import BatchLogRecordProcessor
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

_PACKAGES = {"grpc": "grpc", "http/protobuf": "http"}


def export_spans(protocol: str, provider: TracerProvider, flush_timeout: float) -> None:
    exporter = _exporter(protocol, "trace_exporter", "OTLPSpanExporter")

    class BriefProcessor(BatchSpanProcessor):
        def shutdown(self) -> None:
            # Of the three providers, only the tracer's takes no timeout.
            self._batch_processor.shutdown(timeout_millis=flush_timeout * 1000)

    provider.add_span_processor(BriefProcessor(exporter))
    _call_at_exit(provider.shutdown)


def meter_provider(
    protocol: str, resource: Resource, readers: Sequence[MetricReader], flush_timeout: float
) -> MeterProvider:
    reader = _ForkAwareReader(_exporter(protocol, "metric_exporter", "OTLPMetricExporter"))
    # Last, because the SDK raises for any reader whose turn comes after the time is up.
    provider = MeterProvider([*readers, reader], resource)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: reader.forget_parent(provider))
    _call_at_exit(lambda: provider.shutdown(timeout_millis=flush_timeout * 1000))
    return provider


def logger_provider(protocol: str, resource: Resource, flush_timeout: float) -> LoggerProvider:
    provider = LoggerProvider(resource)
    exporter = _exporter(protocol, "log_exporter", "OTLPLogExporter")
    provider.add_log_record_processor(BatchLogRecordProcessor(exporter))
    _call_at_exit(lambda: provider.shutdown(timeout_millis=flush_timeout * 1000))
    return provider


def _exporter(protocol: str, module: str, name: str) -> Any:
    package = f"opentelemetry.exporter.otlp.proto.{_PACKAGES[protocol]}"
    return _PerProcess(getattr(importlib.import_module(f"{package}.{module}"), name))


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
        # The SDK does not renew these two, and a thread that held one is gone after the fork.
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


def _call_at_exit(shut_down: Callable[[], None]) -> None:
    """Run once in each process, before the SDK's own hook, which would wait for 30 s."""
    done_in = set()

    def once() -> None:
        if os.getpid() not in done_in:
            done_in.add(os.getpid())
            shut_down()

    def cover_worker(callback: Callable[[], None]) -> None:
        multiprocessing.util.Finalize(None, callback, exitpriority=-100)

    atexit.register(once)
    # multiprocessing ends its workers with os._exit, which skips atexit.
    multiprocessing.util.register_after_fork(once, cover_worker)
    if multiprocessing.parent_process() is not None:
        cover_worker(once)
