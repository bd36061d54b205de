"""What a queue needs from the place where it keeps its calls."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from tripwatch.fallbacks.queues.record import DeferredCall, encode


class QueueError(Exception):
    """The queue could not be reached, or could not do what was asked."""


class QueueFullError(QueueError):
    """The queue holds `max_size` calls. This one was not stored."""


@dataclass(frozen=True, slots=True)
class Depth:
    waiting: int
    set_aside: int
    age: float
    """Seconds that the oldest waiting call has waited, or 0."""


class Entry(NamedTuple):
    """A call as it is stored."""

    payload: bytes
    function: str
    stored_at: float


def entry_for(call: DeferredCall) -> Entry:
    return Entry(encode(call), call.function, call.stored_at)


class Cursor(Protocol):
    """Walks over the calls in one state, oldest first.

    A call stays where it is until it is removed or moved, whatever becomes of this process.
    No other cursor is given a waiting call while this one may be running it.
    """

    def next(self, skipping: Collection[str]) -> DeferredCall | None:
        """The next call of any function but those named."""

    def remove(self) -> None:
        """Remove the call that `next` gave last."""

    def move(self, state: str, entry: Entry) -> None:
        """Put `entry` in the place of the call that `next` gave last."""

    def close(self) -> None: ...


class Storage(Protocol):
    """Used from one thread."""

    errors: tuple[type[Exception], ...]
    """What its library raises when it is out of order."""

    def put(self, entry: Entry, max_size: int) -> bool:
        """Store the call durably, unless that many are stored already."""

    def measure(self) -> tuple[int, int, float | None]:
        """How many calls wait, how many are set aside, and when the oldest to wait was stored."""

    def cursor(self, state: str) -> Cursor:
        """Does no I/O, and may be called from any thread."""

    def close(self) -> None:
        """Let go of connections. A later use makes new ones."""
