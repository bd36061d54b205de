"""The one way out for signals. Breakers, fallbacks, queues and the fleet all use an `Emitter`."""

import logging
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import Token
from typing import Any

from opentelemetry.context import Context, attach, detach, get_current
from opentelemetry.trace import (
    INVALID_SPAN,
    Link,
    Span,
    SpanContext,
    StatusCode,
    TraceFlags,
    get_current_span,
    set_span_in_context,
)

from tripwatch._gc import skipped_in_gc
from tripwatch.core import checks
from tripwatch.telemetry import names, providers
from tripwatch.telemetry.config import Fields, Telemetry
from tripwatch.telemetry.fields import error_type_of
from tripwatch.telemetry.instruments import Instrument, Source
from tripwatch.telemetry.limiter import Priority, SeriesLabels
from tripwatch.telemetry.metrics import meters_for
from tripwatch.telemetry.providers import Logs, Traces, stdlib_logger, write

FAULT_INTERVAL = 60.0
_SAMPLED = TraceFlags.SAMPLED
# Reading the span by its key costs a fifth of what `get_current_span` does.
_SPAN_KEY = next(iter(set_span_in_context(INVALID_SPAN, Context())), "")
NO_SPAN = Context({_SPAN_KEY: None})


class Emitter:
    """Sends spans, records and observations where `config` says, each with `fields` on it.

    With no `config` only faults are logged. No method raises, since a fault is only logged.
    """

    __slots__ = ("__weakref__", "_quiet_until", "config", "labels", "logs", "meters", "traces")

    def __init__(
        self,
        config: Telemetry | None,
        fields: Fields,
        group: str | None = None,
        priority: Priority = Priority.ORDINARY,
    ) -> None:
        self.config = config
        self.traces, self.logs = providers.NO_TRACES, providers.GLOBAL_LOGS
        self._quiet_until: dict[str, float] = {}
        if config is not None:
            fields = dict(sorted({**(config.attributes or {}), **fields}.items()))
            self.meters = meters_for(config.meter_provider)
            if config.spans:
                own = config.tracer_provider
                self.traces = providers.GLOBAL_TRACES if own is None else Traces(own)
            if config.logger is not None:
                self.logs = Logs(config.logger)
        self.labels = SeriesLabels(fields, group, priority)

    def observe(
        self, owner: object, instruments: tuple[Instrument, ...], totals: object = None
    ) -> None:
        """Have each collection read `owner` while it lives, and its `totals` to the end."""
        if self.config is not None:
            self.meters.add(Source(owner, totals, self.labels, instruments))

    def start_span(
        self, event: str, fields: Fields, parent: Context | None, links: Sequence[Link] | None
    ) -> Span | None:
        try:
            if (tracer := self.traces.find()) is None:
                return None
            own = self.labels.fields
            name = f"{event} {own[names.NAME]}" if names.NAME in own else event
            return tracer.start_span(name, parent, attributes={**fields, **own}, links=links)
        except Exception as fault:
            self.fault("tracing", fault)
            return None

    def end_span(self, span: Span, fields: Fields, is_error: bool = False) -> None:
        try:
            for key, value in fields.items():  # The SDK checks a whole mapping more slowly.
                span.set_attribute(key, value)
            if is_error:
                span.set_status(StatusCode.ERROR)
            span.end()
        except Exception as fault:
            self.fault("tracing", fault)

    @contextmanager
    def span(
        self, event: str, fields: dict[str, Any], links: Sequence[Link] | None = None
    ) -> Iterator[None]:
        """A current span. It takes `fields` as they are at its end; `error.type` marks an error."""
        span = None if is_unsampled(get_current()) else self.start_span(event, {}, None, links)
        if span is None:
            yield
            return
        token = attach(set_span_in_context(span))
        try:
            yield
        finally:
            self._leave(span, token, fields)

    @skipped_in_gc
    def _leave(self, span: Span, token: Token[Context], fields: Fields) -> None:
        detach(token)
        self.end_span(span, fields, is_error=names.ERROR_TYPE in fields)

    def log(self, level: int, event: str, fields: Fields, span: Span | None = None) -> None:
        """Write a record with the ids of `span`, or else of the current span."""
        try:
            if self.config is not None and (logger := self.logs.logger_for(level)) is not None:
                write(logger, level, event, {**self.labels.fields, **fields, **trace_ids(span)})
        except Exception as fault:
            self.fault("logging", fault)

    def notice_level(self) -> int:
        """INFO, or WARNING while no logging is configured, since Python then drops INFO."""
        with suppress(Exception):  # Writing the record reports a logger that is at fault.
            logger = self.logs.logger_for(logging.WARNING)
            if logger is stdlib_logger and not logger.hasHandlers():
                return logging.WARNING
        return logging.INFO

    def fault(self, culprit: str, fault: BaseException) -> None:
        """Log that a listener, classifier or exporter raised, once a minute for each culprit."""
        now = time.monotonic()
        if now < self._quiet_until.get(culprit, now):
            return
        self._quiet_until[culprit] = now + FAULT_INTERVAL
        fields: dict[str, object] = {
            **self.labels.fields,
            names.REASON: f"{culprit} raised",
            names.ERROR_TYPE: error_type_of(fault),
        }
        # The place where it was raised stands in for a message, which could hold private data.
        for frame, line in traceback.walk_tb(fault.__traceback__):
            fields |= {"code.file.path": frame.f_code.co_filename, "code.line.number": line}
        with suppress(Exception):
            if self.config is not None:
                if self.config.error_messages:
                    fields[names.ERROR_MESSAGE] = checks.printable(str(fault))
                if (logger := self.logs.logger_for(logging.ERROR)) is not None:
                    write(logger, logging.ERROR, names.FAULT_EVENT, fields)
                return
        # Telemetry is off, or the application's logging is itself at fault.
        with suppress(Exception):
            write(stdlib_logger, logging.ERROR, names.FAULT_EVENT, fields)


def is_unsampled(context: Context) -> bool:
    """Whether the current span was sampled away, so that no child is worth starting."""
    if (span := context.get(_SPAN_KEY)) is None:
        return False
    parent: SpanContext = span.get_span_context()  # type: ignore[attr-defined]
    return not parent.trace_flags & _SAMPLED and parent.is_valid


def trace_ids(span: Span | None) -> dict[str, str]:
    ids = (get_current_span() if span is None else span).get_span_context()
    if not ids.is_valid:
        return {}
    return {"trace_id": f"{ids.trace_id:032x}", "span_id": f"{ids.span_id:016x}"}
