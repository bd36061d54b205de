"""The stored format. It is checked, and turned into this process's own time, as it is read."""

import re
from typing import Annotated, NamedTuple, TypeVar

import msgspec
from opentelemetry.trace import SpanContext, TraceFlags

from tripwatch.control.overrides import Override
from tripwatch.core.checks import MAX_SECONDS, printable

FORMAT = 1
LARGEST = 65_536
TOO_LARGE = 10**14

_TRACE = re.compile(r"([0-9a-f]{32})-([0-9a-f]{16})-([0-9a-f]{2})")

T = TypeVar("T")
NonNegativeInt = Annotated[int, msgspec.Meta(ge=0, lt=TOO_LARGE)]

Report = dict[str, object]
"""What is sent to the script about one circuit."""


class ClockOffset(NamedTuple):
    """One instant by Redis's clock and by this process's. No host's wall clock is needed."""

    redis_milliseconds: int
    monotonic: float

    def convert(self, milliseconds: float) -> float:
        return self.monotonic + min((milliseconds - self.redis_milliseconds) / 1000, MAX_SECONDS)

    def past(self, milliseconds: float) -> float:
        """Never in the future, even if Redis's own clock has been set back."""
        return min(self.convert(milliseconds), self.monotonic)


class SharedOutage(msgspec.Struct):
    """A circuit that a quorum opened. docs/formats.md explains the fields, which are as stored."""

    id: str
    reason: str
    trace: str
    host: str
    """The one host that it binds, if no other had the breaker when it began. Otherwise empty."""
    at: NonNegativeInt
    wait: NonNegativeInt
    turn: NonNegativeInt
    rounds: NonNegativeInt
    line: list[str]
    """The processes that wait to probe, in the order of their turns."""
    busy: NonNegativeInt
    over: bool
    expires: NonNegativeInt
    clock: ClockOffset = ClockOffset(0, 0.0)
    """When it was read. The properties use this to give times by `time.monotonic`."""

    @property
    def probe_at(self) -> float:
        return self.clock.past(self.at) + min(self.wait / 1000, MAX_SECONDS)

    @property
    def busy_until(self) -> float:
        """While a probe is in flight, nobody else's turn begins before this."""
        return min(self.clock.convert(self.busy), self.clock.monotonic + 1)

    @property
    def origin(self) -> SpanContext | None:
        if (match := _TRACE.fullmatch(self.trace)) is None:
            return None
        trace_id, span_id, flags = (int(part, 16) for part in match.groups())
        return SpanContext(trace_id, span_id, is_remote=True, trace_flags=TraceFlags(flags))


class Record(msgspec.Struct, frozen=True):
    """What the fleet knows of one circuit."""

    outage: SharedOutage | None = None
    override: Override | None = msgspec.field(default=None, name="order")

    def at(self, now: float) -> tuple[SharedOutage | None, Override | None]:
        """Its parts, without what has expired."""
        outage, override = self.outage, self.override
        return (
            outage if outage and outage.clock.convert(outage.expires) > now else None,
            override if override and override.expires > now else None,
        )


class Update(msgspec.Struct):
    """A message that takes a reader from one revision to the next."""

    previous: NonNegativeInt
    revision: NonNegativeInt
    now: NonNegativeInt
    name: str
    record: Record


def decode(text: bytes | str, kind: type[T]) -> T:
    """Raises `ValueError` for anything that is not in the format."""
    if len(text) > LARGEST:
        raise ValueError("too long for a record")
    try:
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError("not in the stored format") from error


def read_record(text: bytes | str, moment: ClockOffset) -> Record:
    return _in_own_time(decode(text, Record), moment)


def read_update(text: bytes | str, now: float) -> Update:
    update = decode(text, Update)
    update.record = _in_own_time(update.record, ClockOffset(update.now, now))
    return update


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


def _in_own_time(record: Record, moment: ClockOffset) -> Record:
    if outage := record.outage:
        outage.reason, outage.clock = printable(outage.reason), moment
    if (order := record.override) is None:
        return record
    if not (0 <= order.at < TOO_LARGE and 0 <= order.expires < TOO_LARGE):
        raise ValueError("not a time")
    texts = printable(order.reason), printable(order.by)
    times = moment.past(order.at), moment.convert(order.expires)
    return Record(outage, Override(order.id, order.action, *texts, *times))
