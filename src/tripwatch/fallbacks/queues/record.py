"""A deferred call, and the JSON that it is stored as."""

import hashlib
import json
import math
from dataclasses import dataclass, field, fields
from typing import Any

from opentelemetry.context import Context
from opentelemetry.trace import Link, get_current_span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

VERSION = 1
MAX_BYTES = 1 << 20
MAX_DEPTH = 64


@dataclass(frozen=True, slots=True)
class DeferredCall:
    """A stored call.

    Attributes:
        id: The id on its receipt.
        function: The name that it is stored under.
        args, kwargs: Its arguments.
        stored_at: The Unix time when it was deferred, or last given to `retry`.
        traceparent: The W3C trace context of its deferral, or "".
        failures: How many failures count against it. Those of an outage do not.
        not_before: The Unix time when it may run again, or 0 if it has never failed.
        reason: Why it last failed, or was set aside.
        unreadable: The stored bytes, if this release cannot read them. They are kept unchanged.
    """

    id: str
    function: str
    args: list[Any] = field(repr=False)
    kwargs: dict[str, Any] = field(repr=False)
    stored_at: float
    traceparent: str = ""
    failures: int = 0
    not_before: float = 0.0
    reason: str = ""
    unreadable: bytes | None = field(default=None, repr=False)


_STORED = [each.name for each in fields(DeferredCall) if each.name != "unreadable"]
_KINDS = (str, str, list, dict, int | float, str, int, int | float, str)


def new_call(
    call_id: str, function: str, args: tuple[Any, ...], kwargs: dict[str, Any], now: float
) -> DeferredCall:
    room = MAX_BYTES
    for place, value in (*enumerate(args), *kwargs.items()):
        room = _check(value, f"argument {place!r} of {function}", room, MAX_DEPTH)
    carrier: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(carrier)
    call = DeferredCall(call_id, function, list(args), kwargs, now, carrier.get("traceparent", ""))
    where = f"this call of {function}"
    try:
        size = len(encode(call))
    except ValueError:
        raise _changed(where, "a lone surrogate or an int of thousands of digits") from None
    if size > MAX_BYTES:
        raise _too_large(where)
    return call


def trace_links(call: DeferredCall) -> list[Link]:
    """A link to the span that deferred the call, if there was one."""
    context = TraceContextTextMapPropagator().extract({"traceparent": call.traceparent}, Context())
    origin = get_current_span(context).get_span_context()
    return [Link(origin)] if origin.is_valid else []


def _check(value: object, where: str, room: int, depth: int) -> int:
    """Refuse what JSON would change. Gives the room left, so that a huge value is refused early."""
    parts: Any = ()
    if type(value) is str:
        room -= len(value)
    elif type(value) is list:
        parts = value
    elif type(value) is dict:
        if not all(type(key) is str for key in value):
            raise _changed(where, "a dict key that is not a str")
        parts = value.values()
        room -= sum(map(len, value))
    elif type(value) is float and not math.isfinite(value):
        raise _changed(where, f"the float {value}")
    elif value is not None and type(value) not in (bool, int, float):
        raise _changed(where, f"a {type(value).__name__}")
    if room < len(parts):
        raise _too_large(where)
    if depth < 0:
        raise ValueError(f"{where} holds itself or is nested over {MAX_DEPTH} deep; flatten it")
    room -= len(parts)
    for part in parts:
        room = _check(part, where, room, depth - 1)
    return room


def _changed(where: str, what: str) -> TypeError:
    return TypeError(
        f"{where} holds {what}, which would not come back from JSON as it went in; give only "
        "None, bool, int, finite float, str, list and dict with str keys"
    )


def _too_large(what: str) -> ValueError:
    return ValueError(
        f"{what} is too large to defer (the limit is {MAX_BYTES:,} bytes of JSON); store the data "
        "elsewhere and pass its key"
    )


def encode(call: DeferredCall) -> bytes:
    if call.unreadable is not None:
        return call.unreadable
    document = {"version": VERSION} | {name: getattr(call, name) for name in _STORED}
    # Not escaped, since two escaped surrogates would come back as one character.
    return json.dumps(document, ensure_ascii=False, separators=(",", ":")).encode()


def decode(payload: bytes) -> DeferredCall:
    """Never raises: what cannot be read must still be set aside, listed and discarded."""
    reason = "unreadable: not a deferred call"
    try:
        document = json.loads(payload)
        if document["version"] != VERSION:
            reason = f"unreadable: format {document['version']:d}, and this release reads {VERSION}"
        else:
            values = [document[name] for name in _STORED]
            if all(map(isinstance, values, _KINDS)):
                call = DeferredCall(*values)
                if math.isfinite(call.stored_at + call.not_before) and call.failures >= 0:
                    encode(call)
                    return call
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        pass
    digest = hashlib.sha256(payload).hexdigest()[:32]
    return DeferredCall(digest, "", [], {}, 0.0, reason=reason, unreadable=payload)
