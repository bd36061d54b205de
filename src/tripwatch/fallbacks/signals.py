"""Reporting through the `Telemetry` of the breaker concerned."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from opentelemetry.context import attach, detach
from opentelemetry.trace import Link, Span, StatusCode, set_span_in_context

from tripwatch._gc import is_finalising
from tripwatch.breaker.engine import Engine
from tripwatch.fallbacks import names
from tripwatch.fallbacks.uses import Uses
from tripwatch.telemetry.config import Fields, Telemetry
from tripwatch.telemetry.faults import FaultLog
from tripwatch.telemetry.names import ERROR_TYPE, NAME
from tripwatch.telemetry.providers import Providers, write
from tripwatch.telemetry.reporter import is_unsampled, trace_ids


@cache
def _global_providers() -> tuple[Providers, FaultLog]:
    providers = Providers(Telemetry())
    return providers, FaultLog("fallback", providers)


class Voice:
    """Speaks for a breaker, or with none, to the global providers. No method raises."""

    __slots__ = ("_fields", "_labels", "_providers", "faults")

    def __init__(self, engine: Engine | None) -> None:
        self._providers: Providers | None = None
        self._fields: Fields = {}
        self._labels: Fields = {}
        if engine is None:
            self._providers, self.faults = _global_providers()
            return
        self.faults = engine.faults
        if (reporter := engine.reporter) is not None:
            self._providers = reporter.providers
            self._fields, self._labels = reporter.own_fields, reporter.series.fields

    def count(self, handler: str, outcome: str, times: int = 1) -> None:
        if self._providers is None:
            return
        try:
            labels = {**self._labels, names.HANDLER: handler, names.OUTCOME: outcome}
            Uses.add(self._providers.meters, labels, times)
        except Exception as fault:
            self.faults("the fallback counter", fault)

    def log(self, level: int, event: str, fields: Fields) -> None:
        if self._providers is None:
            return
        try:
            if (logger := self._providers.logger_for(level)) is not None:
                write(logger, level, event, {**self._fields, **fields, **trace_ids(None)})
        except Exception as fault:
            self.faults("logging", fault)

    @contextmanager
    def span(
        self, event: str, fields: dict[str, Any], links: Sequence[Link] = ()
    ) -> Iterator[None]:
        """A current span. It takes `fields` as they are at its end; `error.type` marks an error."""
        span = self._start(event, links)
        if span is None:
            yield
            return
        token = attach(set_span_in_context(span))
        try:
            yield
        finally:
            if not is_finalising():
                detach(token)
                self._end(span, fields)

    def _end(self, span: Span, fields: dict[str, Any]) -> None:
        try:
            span.set_attributes(fields)
            if ERROR_TYPE in fields:
                span.set_status(StatusCode.ERROR)
            span.end()
        except Exception as fault:
            self.faults("tracing", fault)

    def _start(self, event: str, links: Sequence[Link]) -> Span | None:
        try:
            if self._providers is None or (tracer := self._providers.find_tracer()) is None:
                return None
            if is_unsampled():
                return None
            name = f"{event} {self._fields[NAME]}" if self._fields else event
            return tracer.start_span(name, attributes=self._fields, links=links)
        except Exception as fault:
            self.faults("tracing", fault)
            return None

    def fell_back(self, fields: dict[str, Any]) -> None:
        if is_finalising():
            return  # Nobody was waiting for the answer.
        outcome = fields[names.OUTCOME]
        self.count(fields[names.HANDLER], outcome)
        # As quiet as the rejection behind it, since there is one for each call of an outage.
        level = logging.INFO if outcome == names.FAILED else logging.DEBUG
        self.log(level, names.FALLBACK_EVENT, fields)
