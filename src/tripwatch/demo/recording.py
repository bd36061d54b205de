"""Reading back what the SDK and structlog were given. The demo shows nothing else."""

import threading
import time
from collections import Counter, deque
from typing import Any, NamedTuple

import structlog
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor
from structlog.typing import EventDict

from tripwatch.fallbacks import names as fallback_names
from tripwatch.telemetry import names

CACHED = "cached"
THROTTLED = "throttled"
"""A closed circuit that is throttling is drawn as if that were a state."""
TRACED_CIRCUIT = "prices"

Calls = Counter[tuple[str, str]]
"""By circuit and outcome. Rejections that a fallback answered are also under `CACHED`."""


class Change(NamedTuple):
    at: float
    level: str
    circuit: str
    old: str
    new: str
    reason: str
    rejected: int


class Recording:
    """One run through the script. Times are seconds from its start."""

    def __init__(self, duration: float, states: dict[str, str]) -> None:
        self.began = time.monotonic()
        self.duration, self.states = duration, dict(states)
        self.elapsed = 0.0
        self.changes: list[Change] = []
        self.calls: Calls = Counter()
        self.samples: list[tuple[float, set[tuple[str, str]]]] = []
        """The time of each, and every circuit's states and outcomes since the one before."""
        self.trip_trace: list[ReadableSpan] = []
        self.rejection_trace: list[ReadableSpan] = []


class Recorder(SpanProcessor):
    """A span processor, with a metric reader and a log processor beside it."""

    def __init__(self, circuits: list[str]) -> None:
        self.reader = InMemoryMetricReader()
        self.recording = Recording(0, dict.fromkeys(circuits, "closed"))
        self._totals: Calls = Counter()
        self._recent: deque[ReadableSpan] = deque(maxlen=1000)
        self._lock = threading.RLock()

    def start(self, duration: float) -> Recording:
        with self._lock:
            self.recording = Recording(duration, self.recording.states)
            return self.recording

    def on_log(self, logger: object, level: str, record: EventDict) -> EventDict:
        if record["event"] in (names.STATE_CHANGE_EVENT, names.THROTTLE_EVENT):
            old, new = record.get(names.PREVIOUS_STATE), record[names.STATE]
            if old is None:
                old, new = (new, THROTTLED) if record[names.THROTTLING] else (THROTTLED, new)
            reason = record[names.REASON].removeprefix("throttling: ")
            details = record[names.NAME], old, new, reason, record[names.REJECTED_CALLS]
            with self._lock:
                at = time.monotonic() - self.recording.began
                self.recording.changes.append(Change(at, level, *details))
                self.recording.states[record[names.NAME]] = new
        if level == "error":
            return record
        raise structlog.DropEvent

    def on_end(self, span: ReadableSpan) -> None:
        with self._lock:
            recording = self.recording
            self._recent.append(span)
            if span.parent is not None or recording.rejection_trace:
                return
            trace_id = span.context.trace_id
            trace = [each for each in self._recent if each.context.trace_id == trace_id]
            if not recording.trip_trace:
                if any(map(is_trip, trace)):
                    recording.trip_trace = trace
            elif any(
                link.context.trace_id == recording.trip_trace[0].context.trace_id
                for each in trace
                for link in each.links
            ):
                recording.rejection_trace = trace

    def collect(self) -> None:
        totals: Calls = Counter()
        for metric, labels, value in self._points():
            if metric == names.CALLS:
                totals[labels[names.NAME], labels[names.OUTCOME]] += value
            elif labels[fallback_names.OUTCOME] == fallback_names.ANSWERED:
                totals[labels[names.NAME], CACHED] += value
        recording, new = self.recording, totals - self._totals
        self._totals = totals
        changes = [(c.circuit, c.new) for c in recording.changes if c.at > recording.elapsed]
        recording.elapsed = time.monotonic() - recording.began
        recording.calls += new
        recording.samples.append((recording.elapsed, {*new, *changes, *recording.states.items()}))

    def _points(self) -> list[tuple[str, Any, int]]:
        data: Any = self.reader.get_metrics_data()
        return [
            (metric.name, point.attributes, point.value)
            for resource in (data.resource_metrics if data else ())
            for scope in resource.scope_metrics
            for metric in scope.metrics
            if metric.name in (names.CALLS, fallback_names.FALLBACKS)
            for point in metric.data.data_points
        ]


def is_trip(span: ReadableSpan) -> bool:
    attributes = span.attributes or {}
    circuit, old = attributes.get(names.NAME), attributes.get(names.PREVIOUS_STATE)
    return (circuit, old) == (TRACED_CIRCUIT, "closed")
