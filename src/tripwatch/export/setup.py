"""One call that sets up OpenTelemetry and structlog for an application that has neither."""

import logging
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import structlog
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from structlog.typing import Processor

from tripwatch._extras import needs_extra
from tripwatch._fork import guarding_sdk_hooks
from tripwatch.control.agent import Agent, check_service_name, start_agent
from tripwatch.export import variables
from tripwatch.export.exporters import load_exporters
from tripwatch.export.flush import ExitFlush
from tripwatch.export.providers import SERIES_LIMIT, create_resource, meter_provider
from tripwatch.telemetry import KeepStateChanges, names, sdk, set_series_limit

if TYPE_CHECKING:
    from tripwatch.export.prometheus import Port

_log = logging.getLogger(names.SCOPE)
_ports: set[int] = set()
"""Open already. A module that is imported twice, as under uvicorn, asks again."""


@guarding_sdk_hooks()
def setup_telemetry(
    service_name: str,
    *,
    prometheus_port: int | None = None,
    prometheus_host: str = "127.0.0.1",
    log_level: int | str = "info",
    flush_timeout: float = 2.0,
    span_processors: Sequence[SpanProcessor] = (),
    metric_readers: Sequence[MetricReader] = (),
    log_processors: Sequence[Processor] = (),
) -> None:
    """Export traces, metrics and logs as the `OTEL_*` variables say, and call `enable_control`.

    A provider or structlog configuration that is already set is left alone, so a second call
    changes nothing.

    Args:
        service_name: The service's name, unless `OTEL_SERVICE_NAME` is set.
        prometheus_port: Serve the metrics of all the service's workers on this port.
        prometheus_host: The address to listen on. A container needs "0.0.0.0".
        log_level: The lowest level that is logged.
        flush_timeout: The seconds that the signals have to reach the collector, at exit or at
            a SIGTERM that the application does not handle.
        span_processors: Your own, beside the exporters.
        metric_readers: Your own, beside the exporters.
        log_processors: structlog processors that see a record after it is exported and before
            it is written to stderr, which `structlog.DropEvent` prevents.
    """
    check_service_name(service_name)
    _check(prometheus_port, flush_timeout)
    level = _level_number(log_level)
    chosen = {signal: variables.exporter_names(signal) for signal in ("traces", "metrics", "logs")}
    service_name = os.environ.get("OTEL_SERVICE_NAME", "").strip() or service_name
    resource = create_resource(service_name)
    lacks_meters = sdk.is_unset(metrics.get_meter_provider())
    lacks_tracers = sdk.is_unset(trace.get_tracer_provider())
    has_destination = any(chosen.values()) or prometheus_port or span_processors or metric_readers
    if lacks_meters and lacks_tracers and not has_destination:
        _log.warning(
            "setup_telemetry has nowhere to send traces and metrics: "
            "set OTEL_EXPORTER_OTLP_ENDPOINT or pass prometheus_port"
        )
    agent = start_agent(service_name)
    exit_flush = ExitFlush(flush_timeout)

    # Metrics go first: if the port is taken, no provider is left half set up.
    if lacks_meters:
        pushed = [name for name in chosen["metrics"] if name != "prometheus"]
        exporters = load_exporters("metrics", pushed)
        port = _open_port(agent, prometheus_host, prometheus_port, pushed != chosen["metrics"])
        readers = [*metric_readers, port.reader] if port else [*metric_readers]
        # These go last, so that a hung collector keeps no other reader from shutting down.
        readers += map(PeriodicExportingMetricReader, exporters)
        meters = meter_provider(readers, resource)
        set_series_limit(SERIES_LIMIT)
        exit_flush.add(meters)
        metrics.set_meter_provider(meters)
        if port:
            port.start()
            _ports.add(port.number)
    elif metric_readers or (prometheus_port and prometheus_port not in _ports):
        _log.warning("a meter provider is already set: prometheus_port and metric_readers unused")

    if lacks_tracers:
        batches = map(BatchSpanProcessor, load_exporters("traces", chosen["traces"]))
        tracers = TracerProvider(resource=resource, shutdown_on_exit=False)
        tracers.sampler = KeepStateChanges(tracers.sampler)
        for processor in (*span_processors, *batches):
            tracers.add_span_processor(processor)
        exit_flush.add(tracers)
        trace.set_tracer_provider(tracers)
    elif span_processors:
        _log.warning("a tracer provider is already set: span_processors unused")

    bridges = [_export_logs(chosen["logs"], resource, exit_flush)] if chosen["logs"] else []
    if not structlog.is_configured():
        _configure_structlog(level, [*bridges, *log_processors])
    elif log_processors:
        _log.warning("structlog is already configured: log_processors unused")


def _open_port(
    agent: Agent, host: str, number: int | None, is_in_environment: bool
) -> "Port | None":
    """A port that the code asks for must open. One that the environment asks for only warns."""
    if number is None and not is_in_environment:
        return None
    try:
        from tripwatch.export.prometheus import Port

        return Port(agent, *((host, number) if number else variables.prometheus_address()))
    except (ModuleNotFoundError, OSError) as error:
        if number is not None:
            raise
        _log.warning("OTEL_METRICS_EXPORTER='prometheus' is ignored: %s", error)
        return None


def _export_logs(exporter_names: list[str], resource: Resource, exit_flush: ExitFlush) -> Processor:
    """Returns the structlog processor that feeds the exporters."""
    with needs_extra("otlp"):
        from opentelemetry import logs
        from opentelemetry.sdk.logs import LoggerProvider
        from opentelemetry.sdk.logs.export import BatchLogRecordProcessor

        from tripwatch.telemetry.log_bridge import to_opentelemetry as bridge

    if sdk.is_unset(logs.get_logger_provider()):
        loggers = LoggerProvider(resource, shutdown_on_exit=False)
        for exporter in load_exporters("logs", exporter_names):
            loggers.add_log_record_processor(BatchLogRecordProcessor(exporter))
        exit_flush.add(loggers)
        logs.set_logger_provider(loggers)
        if structlog.is_configured() and bridge not in structlog.get_config()["processors"]:
            _log.warning(
                "structlog is already configured: to export its records, add "
                "tripwatch.telemetry.log_bridge.to_opentelemetry to its processors"
            )
    return bridge


def _check(port: int | None, flush_timeout: float) -> None:
    if port is not None and (type(port) is not int or not 0 < port < 65536):
        raise ValueError(f"prometheus_port={port!r}: give an integer from 1 to 65535")
    if not isinstance(flush_timeout, int | float) or not 0 < flush_timeout <= 3600:
        raise ValueError(f"flush_timeout={flush_timeout!r}: give seconds, above 0 and up to 3600")


def _level_number(level: int | str) -> int:
    known = logging.getLevelNamesMapping()
    number = known.get(level.upper()) if isinstance(level, str) else level
    if number is None or number not in known.values():
        raise ValueError(f"log_level={level!r}: use 'debug', 'info', 'warning' or 'error'")
    return number


def _configure_structlog(level: int, processors: Sequence[Processor]) -> None:
    renderer: Processor = structlog.processors.JSONRenderer()
    if sys.stderr.isatty():
        renderer = structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback)
    structlog.configure(
        processors=[
            structlog.contextvars.merge_contextvars,
            structlog.processors.add_log_level,
            structlog.processors.format_exc_info,
            structlog.processors.TimeStamper(fmt="iso"),
            *processors,
            renderer,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )
