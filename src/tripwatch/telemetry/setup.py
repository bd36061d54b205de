"""One call that sets up OpenTelemetry and structlog for an application that has neither."""

import logging
import os
import sys
from collections.abc import Sequence

import structlog
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import MetricReader
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from structlog.typing import Processor

from tripwatch._extras import needs_extra
from tripwatch._fork import on_fork
from tripwatch.telemetry import KeepStateChanges, names, otlp_variables

_log = logging.getLogger(names.SCOPE)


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
    """Export over OTLP as the `OTEL_*` variables say, and serve Prometheus if given a port.

    A provider or structlog configuration that is already set is left alone. At exit the
    signals have `flush_timeout` seconds to reach the collector. `log_processors` run after a
    record is exported and before it is written to stderr, which `structlog.DropEvent` prevents.
    """
    _check(service_name, prometheus_port, flush_timeout)
    level = _level_number(log_level)
    protocols = otlp_variables.protocols()
    resource = Resource.create({SERVICE_NAME: os.environ.get("OTEL_SERVICE_NAME") or service_name})
    lacks_meters = _is_placeholder(metrics.get_meter_provider())
    lacks_tracers = _is_placeholder(trace.get_tracer_provider())
    has_outlet = protocols or prometheus_port or span_processors or metric_readers
    if lacks_meters and lacks_tracers and not has_outlet:
        _log.warning(
            "setup_telemetry has nowhere to send traces and metrics: "
            "set OTEL_EXPORTER_OTLP_ENDPOINT or pass prometheus_port"
        )
    if protocols:
        with needs_extra("otlp"):
            from tripwatch.telemetry import log_bridge, otlp
        export = otlp.Export(protocols, resource, flush_timeout)

    # Metrics go first: if the port is taken, nothing is left half set up.
    if lacks_meters:
        readers = list(metric_readers)
        if prometheus_port is not None:
            readers.append(_serve_prometheus(prometheus_host, prometheus_port))
        if "metrics" in protocols:
            metrics.set_meter_provider(export.meter_provider(readers))
        else:
            metrics.set_meter_provider(MeterProvider(readers, resource))
    elif prometheus_port is not None or metric_readers:
        _log.warning("a meter provider is already set: prometheus_port and metric_readers unused")

    if lacks_tracers:
        tracers = TracerProvider(resource=resource, shutdown_on_exit="traces" not in protocols)
        tracers.sampler = KeepStateChanges(tracers.sampler)
        for processor in span_processors:
            tracers.add_span_processor(processor)
        if "traces" in protocols:
            export.send_spans(tracers)
        trace.set_tracer_provider(tracers)
    elif span_processors:
        _log.warning("a tracer provider is already set: span_processors unused")

    bridges = []
    if "logs" in protocols:
        from opentelemetry import logs

        bridges.append(log_bridge.to_opentelemetry)
        if _is_placeholder(logs.get_logger_provider()):
            logs.set_logger_provider(export.logger_provider())
            if structlog.is_configured() and bridges[0] not in structlog.get_config()["processors"]:
                _log.warning(
                    "structlog is already configured: to export its records, add "
                    "tripwatch.telemetry.log_bridge.to_opentelemetry to its processors"
                )
    if not structlog.is_configured():
        _configure_structlog(level, [*bridges, *log_processors])
    elif log_processors:
        _log.warning("structlog is already configured: log_processors unused")


def _check(service_name: str, port: int | None, flush_timeout: float) -> None:
    if not isinstance(service_name, str) or not service_name.strip():
        raise ValueError(f"service_name={service_name!r}: give a name, such as 'checkout'")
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


def _is_placeholder(provider: object) -> bool:
    # The API hands out a proxy until a provider is set; only the tracer's is a public class.
    kind = type(provider)
    return kind.__module__.startswith("opentelemetry.") and "Proxy" in kind.__name__


def _serve_prometheus(host: str, port: int) -> MetricReader:
    with needs_extra("prometheus"):
        from opentelemetry.exporter.prometheus import PrometheusMetricReader
        from prometheus_client import start_http_server

    try:
        server, _ = start_http_server(port, host)
    except OSError as error:
        raise OSError(
            error.errno,
            f"cannot serve metrics on {host}:{port} ({error.strerror}): "
            "choose another prometheus_port or prometheus_host",
        ) from error
    # A child has no thread to answer with, and would hold the port after its parent exits.
    on_fork(server.socket.close)
    return PrometheusMetricReader()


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
