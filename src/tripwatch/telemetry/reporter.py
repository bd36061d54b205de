"""The span, the duration and the log record of a call."""

from collections.abc import Callable
from logging import DEBUG, INFO
from typing import Any, TypeAlias

from opentelemetry.context import Context, get_current
from opentelemetry.trace import Span, SpanKind, set_span_in_context
from structlog import get_config

from tripwatch.core import checks
from tripwatch.core.phases import CallRecord
from tripwatch.core.states import (
    FAILURE,
    HALF_OPEN,
    IGNORED,
    REJECTED,
    SUCCESS,
    TIMEOUT,
    Outcome,
    State,
)
from tripwatch.telemetry import names
from tripwatch.telemetry.changes import StateChangeSpan, link_to
from tripwatch.telemetry.config import Fields, Telemetry
from tripwatch.telemetry.emitter import NO_SPAN, Emitter, is_unsampled
from tripwatch.telemetry.fields import function_name

Subject: TypeAlias = Callable[..., object] | Fields | None
"""What is being called: a function, or attributes that describe a request."""

_SPAN_PREFIX = f"{names.CALL_EVENT} "
_ROUTINE = frozenset({SUCCESS, IGNORED, REJECTED})
_TEXT: dict[str, str] = {member: member.value for member in (*State, *Outcome)}
_INTERNAL = SpanKind.INTERNAL
_ERRORS = frozenset({FAILURE, TIMEOUT, REJECTED})


class TracedCall(CallRecord):
    """One call, as telemetry knows it."""

    __slots__ = ("attributes", "context", "span", "state", "subject")

    subject: Subject
    state: State
    """The circuit's state at admission."""
    attributes: Fields | None
    """What was learned about the call after it was asked for."""
    span: Span | None
    context: Context | None
    """The context in which `span` is current."""

    def add_attributes(self, attributes: Fields) -> None:
        self.attributes = {**self.attributes, **attributes} if self.attributes else attributes


class CallReporter:
    """Each method first finds out, as cheaply as it can, whether anyone is listening."""

    __slots__ = ("_config", "_emitter", "_labels", "_logs", "_meters", "traces")

    def __init__(self, emitter: Emitter, config: Telemetry) -> None:
        self._emitter, self._config, self.traces = emitter, config, emitter.traces
        self._labels = emitter.labels
        self._logs, self._meters = emitter.logs, emitter.meters if config.durations else None

    def started(self, call: TracedCall, trip: StateChangeSpan | None = None) -> None:
        """Start the call's span. A rejection's span links to the `trip` behind it."""
        try:
            if (tracer := self.traces.tracer or self.traces.find()) is None:
                return
            if is_unsampled(context := get_current()):
                call.context = NO_SPAN  # No exemplar may link to a trace that was not kept.
                return
            links = link_to(trip.span_context()) if trip else None
            fields = _opening(call)
            fields |= self._labels.fields
            name = _SPAN_PREFIX + fields[names.NAME]
            call.span = span = tracer.start_span(name, context, _INTERNAL, fields, links)
            call.context = set_span_in_context(span, context)
        except Exception as fault:
            self._emitter.fault("tracing", fault)

    def rejected(self, call: TracedCall, error: Any, trip: StateChangeSpan | None) -> None:
        try:
            if self.traces.find() is None and self._logs.logger_for(DEBUG) is None:
                return
        except Exception:
            pass  # The calls below meet the fault again, and log whose it is.
        call.add_attributes({names.REASON: error.reason})
        self.started(call, trip)
        self.ended(call, REJECTED, None, type(error).__name__)

    def ended(
        self,
        call: TracedCall,
        outcome: Outcome,
        duration: float | None,
        error_type: str | None = None,
        error: BaseException | None = None,
    ) -> None:
        """A rejection has no `duration`."""
        if duration is not None and self._meters is not None:
            try:
                for record, labels in self._labels.cache.get(outcome) or self._meters.recorders(
                    self._labels, outcome, error_type
                ):
                    record(duration, labels, call.context)
            except Exception as fault:
                self._emitter.fault("the duration histogram", fault)
        if call.span is not None:
            ending = self._ending(call, outcome, error_type, error)
            self._emitter.end_span(call.span, ending, outcome in _ERRORS)
        # This is the first test of `logger_for`, whose call would add a fortieth to a good call.
        if outcome is SUCCESS and self._logs.drops_debug_under is get_config()["wrapper_class"]:
            return
        # A failed probe is routine, because its state change is logged too.
        level = DEBUG if outcome in _ROUTINE or call.state is HALF_OPEN else INFO
        try:
            if self._logs.logger_for(level) is not None:
                fields = _opening(call) | self._ending(call, outcome, error_type, error)
                if duration is not None:
                    fields[names.DURATION] = duration
                self._emitter.log(level, names.CALL_EVENT, fields, call.span)
        except Exception as fault:
            self._emitter.fault("logging", fault)

    def _ending(
        self,
        call: TracedCall,
        outcome: Outcome,
        error_type: str | None,
        error: BaseException | None,
    ) -> dict[str, Any]:
        fields = {**call.attributes} if call.attributes else {}
        fields[names.OUTCOME] = _TEXT[outcome]
        if error_type is not None:
            fields[names.ERROR_TYPE] = error_type
            if error is not None and self._config.error_messages:
                try:
                    fields[names.ERROR_MESSAGE] = checks.printable(str(error))
                except Exception as fault:
                    self._emitter.fault("an exception's __str__", fault)
        return fields


def _opening(call: TracedCall) -> dict[str, Any]:
    subject = call.subject
    if callable(subject):
        return {names.FUNCTION: function_name(subject), names.STATE: _TEXT[call.state]}
    return {**(subject or {}), names.STATE: _TEXT[call.state]}
