"""The span and the log record of a state change, or of the start or end of throttling."""

import time
from dataclasses import dataclass
from logging import DEBUG, INFO, WARNING

from opentelemetry.context import Context, get_current
from opentelemetry.trace import Link, Span, SpanContext

from tripwatch._fork import ForkSafeLock
from tripwatch.core.phases import Cause, RemoteOrigin, Transition
from tripwatch.core.states import CLOSED, Mode
from tripwatch.telemetry import names
from tripwatch.telemetry.config import Fields
from tripwatch.telemetry.emitter import Emitter

_starting = ForkSafeLock()


@dataclass(frozen=True, slots=True)
class TracedOrigin(RemoteOrigin):
    span_context: SpanContext | None = None
    """The span of the change in the process that decided it."""


class StateChangeSpan:
    """Made under the breaker's lock, so it calls no SDK until it is asked for its span."""

    __slots__ = ("_cause", "_emitter", "_name", "_parent", "_span", "event", "outage", "unix_time")

    def __init__(self, emitter: Emitter, transition: Transition) -> None:
        self._emitter = emitter
        self.event, self.outage = transition.event, transition.outage
        self._name = names.THROTTLE_EVENT if transition.is_throttling else names.STATE_CHANGE_EVENT
        self.unix_time = time.time()
        self._cause: Cause = transition.cause
        # Another thread may report the change, and that thread has a span of its own.
        self._parent: Context | None = get_current()
        self._span: Span | None = None

    def span(self) -> Span | None:
        """Started by whoever needs it first, since a rejection may link to it before its report."""
        with _starting.value:
            # They are cleared first, in case a span processor calls the breaker.
            cause, parent, self._cause, self._parent = self._cause, self._parent, None, None
            if parent is not None:
                links = link_to(cause.span_context) if isinstance(cause, TracedOrigin) else None
                self._span = self._emitter.start_span(
                    self._name,
                    self._fields(),
                    getattr(cause, "context", None) or parent,
                    links,
                )
        return self._span

    def span_context(self) -> SpanContext | None:
        span = self._span or self.span()
        return span.get_span_context() if span and span.get_span_context().is_valid else None

    @property
    def is_throttling(self) -> bool:
        return self._name == names.THROTTLE_EVENT

    def report(self, is_routine: bool) -> None:
        if (span := self.span()) is not None:
            self._emitter.end_span(span, {})
        self._emitter.log(DEBUG if is_routine else self._level(), self._name, self._fields(), span)

    def _level(self) -> int:
        event = self.event
        if event.is_trip or (self.is_throttling and self.outage):
            return WARNING
        # Whoever saw a trip must also see its end, and who forced the circuit.
        if event.new is CLOSED or event.mode is Mode.FORCED:
            return self._emitter.notice_level()
        return INFO

    def _fields(self) -> Fields:
        event = self.event
        fields = {
            **(
                {names.THROTTLING: self.outage is not None}
                if self.is_throttling
                else {names.PREVIOUS_STATE: event.old.value}
            ),
            names.STATE: event.new.value,
            names.REASON: event.reason,
            names.SOURCE: event.source,
            names.REJECTED_CALLS: event.rejected_calls,
            **mode_field(event.mode),
            **{names.PREFIX + key: value for key, value in event.numbers.items()},
        }
        if self.is_throttling and self.outage:
            fields[names.CAUSE] = self.outage.cause
        if event.wait is not None:
            fields[names.WAIT] = round(event.wait, 6)
        return fields


def mode_field(mode: Mode) -> Fields:
    return {} if mode is Mode.NORMAL else {names.MODE: mode.value}


def link_to(target: SpanContext | None) -> list[Link] | None:
    return [Link(target)] if target is not None and target.is_valid else None
