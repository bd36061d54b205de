"""A structlog processor that hands each record to OpenTelemetry."""

import time
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from structlog.typing import EventDict, WrappedLogger

from tripwatch._extras import needs_extra
from tripwatch.telemetry import names

with needs_extra("otlp"):
    from opentelemetry.logs import SeverityNumber, get_logger

_SEVERITIES = {
    "debug": SeverityNumber.DEBUG,
    "info": SeverityNumber.INFO,
    "warn": SeverityNumber.WARN,
    "warning": SeverityNumber.WARN,
    "error": SeverityNumber.ERROR,
    "exception": SeverityNumber.ERROR,
    "critical": SeverityNumber.FATAL,
    "fatal": SeverityNumber.FATAL,
}
# These have a field of their own in an OpenTelemetry record, or mean nothing there.
_NOT_ATTRIBUTES = frozenset({"event", "level", "timestamp", "trace_id", "span_id", "exc_info"})

_logger = get_logger(names.SCOPE)


def to_opentelemetry(logger: WrappedLogger, method: str, record: EventDict) -> EventDict:
    """Emit the record through the global logger provider, and pass it on unchanged."""
    severity = _SEVERITIES.get(method, SeverityNumber.INFO)
    _logger.emit(
        timestamp=time.time_ns(),
        context=_named_span(record),
        severity_number=severity,
        severity_text=severity.name,
        body=_plain(record.get("event", "")),
        attributes={
            "exception.stacktrace" if key == "exception" else key: _plain(value)
            for key, value in record.items()
            if key not in _NOT_ATTRIBUTES and value is not None
        },
    )
    return record


def _named_span(record: EventDict) -> Context | None:
    """The span that the record names, which need not be the current one."""
    try:
        trace_id, span_id = int(record["trace_id"], 16), int(record["span_id"], 16)
    except (KeyError, TypeError, ValueError):
        return None
    # An id that is too long would fail the encoding of its whole batch.
    if not (0 < trace_id < 2**128 and 0 < span_id < 2**64):
        return None
    if span_id == trace.get_current_span().get_span_context().span_id:
        return None
    span = trace.SpanContext(trace_id, span_id, False, trace.TraceFlags(trace.TraceFlags.SAMPLED))
    return trace.set_span_in_context(trace.NonRecordingSpan(span))


def _plain(value: Any) -> str | bool | int | float:
    """A value that OTLP can encode and that keeps none of the application's objects alive."""
    if isinstance(value, bool | float) or (isinstance(value, int) and abs(value) < 2**63):
        return value
    try:
        return str(value).encode(errors="backslashreplace").decode()
    except Exception:  # A log call must not fail because its record is also exported.
        return f"<{type(value).__name__}>"
