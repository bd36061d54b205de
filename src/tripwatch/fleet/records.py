"""The stored format. It is checked, and turned into this process's own time, as it is read."""

import re
from dataclasses import dataclass
from typing import Annotated, NamedTuple, TypeVar

import msgspec
from opentelemetry.trace import SpanContext, TraceFlags

from tripwatch.control.overrides import Action, Override
from tripwatch.core.checks import MAX_SECONDS, printable

FORMAT = 1
LARGEST = 65_536

_TRACE = re.compile(r"([0-9a-f]{32})-([0-9a-f]{16})-([0-9a-f]{2})")

T = TypeVar("T")
Whole = Annotated[int, msgspec.Meta(ge=0, lt=10**14)]

Report = dict[str, object]
"""What is sent to the script about one circuit."""


class _StoredOutage(msgspec.Struct):
    id: str
    reason: str
    trace: str
    host: str
    at: Whole
    wait: Whole
    turn: Whole
    rounds: Whole
    line: list[str]
    busy: Whole
    over: bool
    expires: Whole


class _StoredOverride(msgspec.Struct):
    id: str
    action: Action
    reason: str
    by: str
    at: Whole
    expires: Whole


class _StoredRecord(msgspec.Struct):
    outage: _StoredOutage | None = None
    order: _StoredOverride | None = None


class _StoredUpdate(msgspec.Struct):
    previous: Whole
    revision: Whole
    now: Whole
    name: str
    record: _StoredRecord


@dataclass(frozen=True, slots=True)
class SharedOutage:
    """A circuit that a quorum opened. Times are `time.monotonic`'s."""

    id: str
    reason: str
    origin: SpanContext | None
    host: str
    """The one host that it binds, if no other had the breaker when it began. Otherwise empty."""
    turn: int
    rounds: int
    probe_at: float
    busy_until: float
    """While a probe is in flight, nobody else's turn begins before this."""
    line: tuple[str, ...]
    """The processes that wait to probe, in the order of their turns."""
    version: tuple[str, int, int]
    """Changes whenever the times do."""
    over: bool
    expires: float


class Record(NamedTuple):
    """What the fleet knows of one circuit."""

    outage: SharedOutage | None = None
    override: Override | None = None

    def at(self, now: float) -> "Record":
        """Without what has expired."""
        outage, override = self
        return Record(
            outage if outage and outage.expires > now else None,
            override if override and override.expires > now else None,
        )


class Update(NamedTuple):
    """A message that takes a reader from one revision to the next."""

    previous: int
    revision: int
    name: str
    record: Record


class ClockOffset(NamedTuple):
    """One instant by Redis's clock and by this process's. No host's wall clock is needed."""

    redis_milliseconds: int
    monotonic: float

    def convert(self, milliseconds: int) -> float:
        return self.monotonic + min((milliseconds - self.redis_milliseconds) / 1000, MAX_SECONDS)

    def past(self, milliseconds: int) -> float:
        """Never in the future, even if Redis's own clock has been set back."""
        return min(self.convert(milliseconds), self.monotonic)


def decode(text: bytes | str, kind: type[T]) -> T:
    """Raises `ValueError` for anything that is not in the format."""
    if len(text) > LARGEST:
        raise ValueError("too long for a record")
    try:
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError("not in the stored format") from error


def read_record(text: bytes | str, moment: ClockOffset) -> Record:
    return _record(decode(text, _StoredRecord), moment)


def read_update(text: bytes | str, now: float) -> Update:
    stored = decode(text, _StoredUpdate)
    record = _record(stored.record, ClockOffset(stored.now, now))
    return Update(stored.previous, stored.revision, stored.name, record)


def write_override(name: str, override: Override, kind: str, now: float) -> Report:
    texts = {key: getattr(override, key) for key in ("id", "action", "reason", "by")}
    times = {"age": milliseconds(now - override.at), "life": milliseconds(override.expires - now)}
    return {"name": name, "kind": kind, **texts, **times}


def write_trace(span: SpanContext | None) -> str:
    if span is None or not span.is_valid:
        return ""
    return f"{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}"


def milliseconds(seconds: float) -> int:
    return max(0, round(seconds * 1000))


def _record(stored: _StoredRecord, moment: ClockOffset) -> Record:
    outage = _outage(stored.outage, moment) if stored.outage else None
    if (order := stored.order) is None:
        return Record(outage)
    texts = printable(order.reason), printable(order.by)
    times = moment.past(order.at), moment.convert(order.expires)
    return Record(outage, Override(order.id, order.action, *texts, *times))


def _outage(stored: _StoredOutage, moment: ClockOffset) -> SharedOutage:
    return SharedOutage(
        id=stored.id,
        reason=printable(stored.reason),
        origin=_read_trace(stored.trace),
        host=stored.host,
        turn=stored.turn,
        rounds=stored.rounds,
        probe_at=moment.past(stored.at) + min(stored.wait / 1000, MAX_SECONDS),
        busy_until=min(moment.convert(stored.busy), moment.monotonic + 1),
        line=tuple(stored.line),
        version=(stored.id, stored.turn, stored.busy),
        over=stored.over,
        expires=moment.convert(stored.expires),
    )


def _read_trace(text: str) -> SpanContext | None:
    if (match := _TRACE.fullmatch(text)) is None:
        return None
    trace_id, span_id, flags = (int(part, 16) for part in match.groups())
    return SpanContext(trace_id, span_id, is_remote=True, trace_flags=TraceFlags(flags))
