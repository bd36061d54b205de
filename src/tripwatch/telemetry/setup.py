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
from tripwatch.telemetry import KeepStateChanges, names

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

    A provider or structlog configuration that is already set is left alone. At exit each
    signal has `flush_timeout` seconds to reach the collector. `log_processors` run after a
    record is exported and before it is written to stderr, which `structlog.DropEvent` prevents.
    """
    _check(service_name, prometheus_port, flush_timeout)
    level = _level_number(log_level)
    protocols = _otlp_protocols()
    if protocols:
        with needs_extra("otlp"):
            from tripwatch.telemetry import log_bridge, otlp
    elif prometheus_port is None and not (span_processors or metric_readers):
        _log.warning(
            "setup_telemetry has nowhere to send traces and metrics: "
            "set OTEL_EXPORTER_OTLP_ENDPOINT or pass prometheus_port"
        )
    resource = Resource.create({SERVICE_NAME: os.environ.get("OTEL_SERVICE_NAME") or service_name})

    # Metrics go first: if the port is taken, nothing is left half set up.
    if _is_placeholder(metrics.get_meter_provider()):
        readers = list(metric_readers)
        if prometheus_port is not None:
            readers.append(_serve_prometheus(prometheus_host, prometheus_port))
        if "metrics" in protocols:
            meters = otlp.meter_provider(protocols["metrics"], resource, readers, flush_timeout)
        else:
            meters = MeterProvider(readers, resource)
        metrics.set_meter_provider(meters)
    elif prometheus_port is not None or metric_readers:
        _log.warning("a meter provider is already set: prometheus_port and metric_readers unused")

    if _is_placeholder(trace.get_tracer_provider()):
        tracers = TracerProvider(resource=resource)
        tracers.sampler = KeepStateChanges(tracers.sampler)
        for processor in span_processors:
            tracers.add_span_processor(processor)
        if "traces" in protocols:
            otlp.export_spans(protocols["traces"], tracers, flush_timeout)
        trace.set_tracer_provider(tracers)
    elif span_processors:
        _log.warning("a tracer provider is already set: span_processors unused")

    if "logs" in protocols:
        from opentelemetry import logs

        if _is_placeholder(logs.get_logger_provider()):
            logs.set_logger_provider(
                otlp.logger_provider(protocols["logs"], resource, flush_timeout)
            )
        log_processors = [log_bridge.to_opentelemetry, *log_processors]
    if not structlog.is_configured():
        _configure_structlog(level, log_processors)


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


def _otlp_protocols() -> dict[str, str]:
    """Map each signal that the environment sends over OTLP to its protocol."""
    protocols = {}
    for signal in ("traces", "metrics", "logs"):
        endpoint = _otlp_variable(signal, "ENDPOINT")
        variable = f"OTEL_{signal.upper()}_EXPORTER"
        exporter = os.environ.get(variable, "").strip().lower() or ("otlp" if endpoint else "none")
        if exporter == "none":
            continue
        if exporter != "otlp":
            raise ValueError(f"{variable}={exporter!r}: setup_telemetry knows 'otlp' and 'none'")
        usual = "grpc" if endpoint.rstrip("/").endswith(":4317") else "http/protobuf"
        protocol = _otlp_variable(signal, "PROTOCOL") or usual
        if protocol not in ("grpc", "http/protobuf"):
            raise ValueError(
                f"the OTLP protocol for {signal} is {protocol!r}: "
                "set OTEL_EXPORTER_OTLP_PROTOCOL to 'http/protobuf' or 'grpc'"
            )
        protocols[signal] = protocol
    return protocols


def _otlp_variable(signal: str, suffix: str) -> str:
    specific = os.environ.get(f"OTEL_EXPORTER_OTLP_{signal.upper()}_{suffix}")
    return (specific or os.environ.get(f"OTEL_EXPORTER_OTLP_{suffix}", "")).strip()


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
    if hasattr(os, "register_at_fork"):
        # A child has no thread to answer with, and would hold the port after its parent exits.
        os.register_at_fork(after_in_child=server.socket.close)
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
