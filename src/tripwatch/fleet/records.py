"""The stored format, checked and turned into this process's own time as it is read."""

import json
import re
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from opentelemetry.trace import SpanContext, TraceFlags

from tripwatch.core import checks

FORMAT = 1
LARGEST = 65_536
ACTIONS = ("open", "close", "reset")

_TRACE = re.compile(r"([0-9a-f]{32})-([0-9a-f]{16})-([0-9a-f]{2})")

T = TypeVar("T")

Report = dict[str, object]
"""What is said to the script about one circuit."""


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
    stamp: tuple[str, int, int]
    """Changes whenever the times do."""
    over: bool
    expires: float


@dataclass(frozen=True, slots=True)
class Order:
    """What an operator said."""

    id: str
    action: str
    reason: str
    by: str
    at: float
    expires: float

    @property
    def words(self) -> str:
        return f"{self.reason} (by {self.by})" if self.reason else f"by {self.by}"

    def as_report(self, name: str, kind: str, now: float) -> Report:
        words = {"id": self.id, "action": self.action, "reason": self.reason, "by": self.by}
        times = {"age": milliseconds(now - self.at), "life": milliseconds(self.expires - now)}
        return {"name": name, "kind": kind, **words, **times}


class Record(NamedTuple):
    """What the fleet knows of one circuit."""

    outage: SharedOutage | None = None
    order: Order | None = None

    def at(self, now: float) -> "Record":
        outage, order = self
        return Record(
            outage if outage and outage.expires > now else None,
            order if order and order.expires > now else None,
        )


class Update(NamedTuple):
    """A message that takes a reader from one revision to the next."""

    previous: int
    revision: int
    name: str
    record: Record


class Moment(NamedTuple):
    """One instant by Redis's clock and by ours. No host's wall clock is ever read."""

    theirs: int
    ours: float

    def convert(self, data: object, key: str) -> float:
        ahead = (_whole(data, key) - self.theirs) / 1000
        return self.ours + min(ahead, checks.MAX_SECONDS)

    def past(self, data: object, key: str) -> float:
        """Never in the future, even if Redis's own clock has been set back."""
        return min(self.convert(data, key), self.ours)


def read_record(text: bytes | str, moment: Moment) -> Record:
    """Raises `ValueError` for anything that is not in the format, as `read_update` does."""
    return _record(_json(text), moment)


def read_update(text: bytes | str, now: float) -> Update:
    data = _json(text)
    record = _record(_field(data, "record", dict), Moment(_whole(data, "now"), now))
    name = _field(data, "name", str)
    return Update(_whole(data, "previous"), _whole(data, "revision"), name, record)


def write_trace(span: SpanContext) -> str:
    if not span.is_valid:
        return ""
    return f"{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}"


def milliseconds(seconds: float) -> int:
    return max(0, round(seconds * 1000))


def _record(data: dict[str, Any], moment: Moment) -> Record:
    return Record(
        _outage(data["outage"], moment) if "outage" in data else None,
        _order(data["order"], moment) if "order" in data else None,
    )


def _outage(data: object, moment: Moment) -> SharedOutage:
    return SharedOutage(
        id=_text(data, "id"),
        reason=_text(data, "reason"),
        origin=_read_trace(_text(data, "trace")),
        host=_text(data, "host"),
        turn=_whole(data, "turn"),
        rounds=_whole(data, "rounds"),
        probe_at=moment.past(data, "at") + min(_whole(data, "wait") / 1000, checks.MAX_SECONDS),
        busy_until=min(moment.convert(data, "busy"), moment.ours + 1),
        line=tuple(checks.printable(str(process)) for process in _field(data, "line", list)),
        stamp=(_text(data, "id"), _whole(data, "turn"), _whole(data, "busy")),
        over=_field(data, "over", bool),
        expires=moment.convert(data, "expires"),
    )


def _order(data: object, moment: Moment) -> Order:
    if (action := _text(data, "action")) not in ACTIONS:
        raise ValueError("unknown action")
    at, expires = moment.past(data, "at"), moment.convert(data, "expires")
    return Order(_text(data, "id"), action, _text(data, "reason"), _text(data, "by"), at, expires)


def _read_trace(text: str) -> SpanContext | None:
    if (match := _TRACE.fullmatch(text)) is None:
        return None
    trace_id, span_id, flags = (int(part, 16) for part in match.groups())
    return SpanContext(trace_id, span_id, is_remote=True, trace_flags=TraceFlags(flags))


def _json(text: bytes | str) -> dict[str, Any]:
    try:
        data = json.loads(text) if len(text) <= LARGEST else None
    except RecursionError:
        data = None
    if not isinstance(data, dict):
        raise ValueError("not a JSON object of a record's size")
    return data


def _field(data: object, key: str, kind: type[T]) -> T:
    value = data.get(key) if isinstance(data, dict) else None
    if type(value) is not kind:
        raise ValueError(f"{key} is not a {kind.__name__}")
    return value


def _text(data: object, key: str) -> str:
    return checks.printable(_field(data, key, str))


def _whole(data: object, key: str) -> int:
    if not 0 <= (value := _field(data, key, int)) < 10**14:
        raise ValueError(f"{key} is out of range")
    return value
