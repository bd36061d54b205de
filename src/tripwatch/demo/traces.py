"""The trace of a trip, and of a rejection that links to it."""

from collections.abc import Iterator
from typing import Any

from opentelemetry.sdk.trace import ReadableSpan
from rich.text import Text

from tripwatch.demo.recording import Recording, is_trip
from tripwatch.demo.timeline import OUTCOMES, STATES
from tripwatch.fallbacks import names as fallback_names
from tripwatch.telemetry import names

NAME_WIDTH = 44
_TRIP_ID = "bold blue"


def traces(recording: Recording) -> Iterator[Text]:
    for title, spans in (
        ("The call that tripped the circuit", recording.trip_trace),
        ("A rejected call, linked to that trip", recording.rejection_trace),
    ):
        if spans:
            root = spans[-1]
            yield Text()
            yield Text.assemble((title, "bold"), (f"  trace {root.context.trace_id:032x}", "dim"))
            yield from _tree(root, spans, "", "")


def _tree(span: ReadableSpan, spans: list[ReadableSpan], lead: str, indent: str) -> Iterator[Text]:
    took = ((span.end_time or 0) - (span.start_time or 0)) / 1e6
    summary, *details = _describe(span)
    name = span.name.ljust(NAME_WIDTH - len(lead))
    yield Text.assemble((lead, "dim"), name, (f"{took:6.1f} ms  ", "dim"), summary)
    for detail in details:
        yield Text.assemble((f"{indent}  ", "dim"), detail)
    children = [
        each for each in spans if each.parent and each.parent.span_id == span.context.span_id
    ]
    for child in children:
        branch, trunk = ("└─ ", "   ") if child is children[-1] else ("├─ ", "│  ")
        yield from _tree(child, spans, indent + branch, indent + trunk)


def _describe(span: ReadableSpan) -> Iterator[Text]:
    """A summary, then any further lines."""
    fields: Any = span.attributes
    if is_trip(span):
        yield Text(f"{fields[names.PREVIOUS_STATE]} → {fields[names.STATE]}", STATES["open"][1])
        yield Text.assemble(
            (f"span {span.context.span_id:016x}", _TRIP_ID), f"  {fields[names.REASON]}"
        )
    elif fallback_names.ANSWER_AGE in fields:
        age = fields[fallback_names.ANSWER_AGE]
        yield Text(f"{fields[fallback_names.HANDLER]}, {age:.1f} s old", "cyan")
    else:
        outcome = fields.get(names.OUTCOME, "")
        yield Text(outcome, OUTCOMES.get(outcome, ("", ""))[1])
    for link in span.links:
        yield Text.assemble("links to ", (f"span {link.context.span_id:016x}", _TRIP_ID))
