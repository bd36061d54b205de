"""Turning one breaker's calls and state changes into spans, durations and log records."""

from collections.abc import Callable
from logging import DEBUG, INFO, WARNING
from typing import Any, NamedTuple, TypeAlias

from opentelemetry.context import Context, get_current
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

from tripwatch._fork import ForkSafeLock
from tripwatch.core import checks
from tripwatch.core.phases import CallRecord, Closed, Outage, Phase, Transition
from tripwatch.core.states import FAILURE, IGNORED, REJECTED, SLOW, SUCCESS, TIMEOUT, Outcome, State
from tripwatch.telemetry import names
from tripwatch.telemetry.config import Fields
from tripwatch.telemetry.faults import FaultLog
from tripwatch.telemetry.fields import function_name
from tripwatch.telemetry.limiter import SeriesLimiter
from tripwatch.telemetry.metrics import meters_for
from tripwatch.telemetry.providers import Providers, write
from tripwatch.telemetry.readings import mode_field
from tripwatch.telemetry.series import Source

Subject: TypeAlias = Callable[..., object] | Fields | None
"""What is being called: a function, or attributes that describe a request."""

_LEVELS = {
    **dict.fromkeys((SUCCESS, IGNORED, REJECTED), DEBUG),
    **dict.fromkeys((SLOW, FAILURE, TIMEOUT), INFO),
}
_ERRORS = frozenset({FAILURE, TIMEOUT, REJECTED})
_noticing = ForkSafeLock()


class TracedCall(CallRecord):
    """One call, as telemetry knows it."""

    __slots__ = ("context", "notes", "span", "state", "subject")

    subject: Subject
    state: State
    """The circuit's state at admission."""
    notes: Fields | None
    """What was unusual about the admission."""
    span: Span | None
    context: Context | None
    """The context in which `span` is current."""


class StateChangeSpan(NamedTuple):
    """The span of a state change, and its attributes."""

    span: Span
    fields: Fields


class Reporter:
    """No method raises: a fault in telemetry is logged and goes no further."""

    __slots__ = ("_span_name", "faults", "own_fields", "providers", "series")

    def __init__(
        self, name: str, providers: Providers, faults: FaultLog, limiter: SeriesLimiter | None
    ) -> None:
        self.providers, self.faults = providers, faults
        meters, attributes = (
            meters_for(providers.config.meter_provider),
            providers.config.attributes,
        )
        self.series = (
            limiter.series_for(meters, name, attributes)
            if limiter
            else meters.series_for(name, attributes)
        )
        self.own_fields = self.series.fields
        if self.own_fields[names.NAME] != name:
            self.own_fields = {**self.own_fields, names.NAME: name}
        self._span_name = f"{names.CALL_EVENT} {name}"

    def enrol(self, source: Source) -> None:
        """Have collections read this breaker."""
        self.series.add(source)
        if self.providers.meters.stands_in and self.providers.config.meter_provider is None:
            self.providers.meters.keep(self.series, source)

    def call_started(self, call: TracedCall, outage: Outage | None = None) -> None:
        """Start the call's span. With `outage`, the call is a rejection and links to the trip."""
        try:
            tracer = self.providers.tracer or self.providers.find_tracer()
            if tracer is None:
                return
            context = get_current()
            if is_unsampled(context):
                return
            links = None
            if outage and outage.opening:
                links = _link_to(self.notice(outage.opening).span.get_span_context())
            span = tracer.start_span(
                self._span_name, context, attributes=self._fields(call), links=links
            )
            call.span, call.context = span, set_span_in_context(span, context)
        except Exception as fault:
            self.faults("tracing", fault)

    def call_rejected(self, call: TracedCall, phase: Phase, error: Any) -> None:
        try:
            if self.providers.find_tracer() is None and self.providers.logger_for(DEBUG) is None:
                return
        except Exception as fault:
            self.faults("logging", fault)
        call.notes = {**(call.notes or {}), names.REASON: error.reason}
        if not isinstance(phase, Closed):
            self.call_started(call, phase.outage)
        else:
            self.call_started(call, phase.last_outage if phase.ramp else None)
        self.call_ended(call, REJECTED, 0.0, type(error).__name__)

    def call_ended(
        self,
        call: TracedCall,
        outcome: Outcome,
        duration: float,
        error_type: str | None = None,
        error: BaseException | None = None,
        attributes: Fields | None = None,
    ) -> None:
        providers = self.providers
        if outcome is not REJECTED and providers.config.durations:
            try:
                labels = self.series.duration_labels(outcome, error_type)
                providers.meters.duration.record(duration, labels, call.context)
            except Exception as fault:
                self.faults("the duration histogram", fault)
        span = call.span
        if span is not None:
            try:
                if error_type is None and attributes is None and outcome is SUCCESS:
                    span.set_attribute(names.OUTCOME, "success")
                else:
                    span.set_attributes(self._ending(outcome, error_type, error, attributes))
                    if outcome in _ERRORS:
                        span.set_status(StatusCode.ERROR)
                span.end()
            except Exception as fault:
                self.faults("tracing", fault)
        try:
            level = _LEVELS[outcome]
            logger = providers.logger_for(level)
            if logger is not None:
                fields = self._fields(call) | self._ending(outcome, error_type, error, attributes)
                if outcome is not REJECTED:
                    fields[names.DURATION] = duration
                write(logger, level, names.CALL_EVENT, fields | trace_ids(span))
        except Exception as fault:
            self.faults("logging", fault)

    def _fields(self, call: TracedCall) -> dict[str, Any]:
        fields = {**self.own_fields, names.STATE: str(call.state)}
        if callable(call.subject):
            fields[names.FUNCTION] = function_name(call.subject)
        elif call.subject is not None:
            fields.update(call.subject)
        if call.notes is not None:
            fields.update(call.notes)
        return fields

    def _ending(
        self,
        outcome: Outcome,
        error_type: str | None,
        error: BaseException | None,
        attributes: Fields | None,
    ) -> dict[str, Any]:
        fields = {**(attributes or {}), names.OUTCOME: outcome.value}
        if error_type is not None:
            fields[names.ERROR_TYPE] = error_type
            if error is not None and self.providers.config.error_messages:
                try:
                    fields[names.ERROR_MESSAGE] = checks.printable(str(error))
                except Exception as fault:
                    self.faults("an exception's __str__", fault)
        return fields

    def notice(self, change: Transition) -> StateChangeSpan:
        """The change's span, started by whoever needs it first.

        A rejection on another thread can need the link before the trip's turn to be reported.
        """
        if not isinstance(change.notice, StateChangeSpan):
            with _noticing.value:
                if not isinstance(change.notice, StateChangeSpan):
                    fields = self._change_fields(change)
                    # Set first, in case a span processor calls the breaker.
                    change.notice = StateChangeSpan(INVALID_SPAN, fields)
                    change.notice = StateChangeSpan(self._start_change_span(change, fields), fields)
        return change.notice

    def _change_fields(self, change: Transition) -> Fields:
        event = change.event
        fields = {
            **self.own_fields,
            names.PREVIOUS_STATE: event.old.value,
            names.STATE: event.new.value,
            names.REASON: event.reason,
            names.SOURCE: event.source,
            names.REJECTED_CALLS: event.rejected_calls,
            **mode_field(event.mode),
            **{names.PREFIX + key: value for key, value in event.numbers.items()},
        }
        if event.wait is not None:
            fields[names.WAIT] = round(event.wait, 6)
        return fields

    def _start_change_span(self, change: Transition, fields: Fields) -> Span:
        try:
            tracer = self.providers.find_tracer()
            if tracer is None:
                return INVALID_SPAN
            cause = change.cause
            parent = cause.context if isinstance(cause, TracedCall) else None
            return tracer.start_span(
                f"{names.STATE_CHANGE_EVENT} {change.event.name}",
                context=parent or change.trace_context,
                attributes=fields,
                links=_link_to(change.origin),
            )
        except Exception as fault:
            self.faults("tracing", fault)
            return INVALID_SPAN

    def changed(self, change: Transition) -> None:
        span, fields = self.notice(change)
        try:
            span.end()
        except Exception as fault:
            self.faults("tracing", fault)
        level = WARNING if change.event.is_trip else INFO
        self.log(level, names.STATE_CHANGE_EVENT, fields, span)

    def log(self, level: int, event: str, fields: Fields, span: Span | None = None) -> None:
        try:
            if (logger := self.providers.logger_for(level)) is not None:
                write(logger, level, event, {**self.own_fields, **fields, **trace_ids(span)})
        except Exception as fault:
            self.faults("logging", fault)


def is_unsampled(context: Context | None = None) -> bool:
    """Whether the current span was sampled away, so that no child is worth starting."""
    parent = get_current_span(context).get_span_context()
    return not parent.trace_flags & TraceFlags.SAMPLED and parent.is_valid


def trace_ids(span: Span | None) -> dict[str, str]:
    ids = (get_current_span() if span in (None, INVALID_SPAN) else span).get_span_context()
    if not ids.is_valid:
        return {}
    return {"trace_id": f"{ids.trace_id:032x}", "span_id": f"{ids.span_id:016x}"}


def _link_to(target: object) -> list[Link] | None:
    return [Link(target)] if isinstance(target, SpanContext) and target.is_valid else None
