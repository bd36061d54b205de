"""What a queue needs from the place where it keeps its calls."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Protocol

from tripwatch.fallbacks.queues.record import DeferredCall


class QueueError(Exception):
    """The queue could not be reached, or could not do what was asked."""


class QueueFullError(QueueError):
    """The queue holds `max_size` calls. This one was not stored."""


@dataclass(frozen=True, slots=True)
class Depth:
    """How many calls are `waiting` and `set_aside`, and the oldest one's `age` in seconds."""

    waiting: int
    set_aside: int
    age: float


class Cursor(Protocol):
    """Selects one stored call at a time, and acts on that call.

    A call stays stored until it is removed or moved, whatever happens to this process. No other
    cursor can select a waiting call while this one may be running it.
    """

    is_detached: bool

    def next_new(self, skipping: Collection[str]) -> DeferredCall | None:
        """The oldest call that has never failed, of any function but those in `skipping`."""

    def next_due(self, skipping: Collection[str], now: float, oldest: bool) -> DeferredCall | None:
        """A call that has failed and has rested: the `oldest`, or the one that is due longest."""

    def next_set_aside(self) -> DeferredCall | None: ...

    def begin(self) -> int:
        """Record an attempt, and return how many earlier ones ended with their process.

        Any later use of this cursor, except `detach`, erases the record of this attempt.
        """

    def detach(self, erase_attempt: bool) -> None:
        """Keep only the selected call, however long, and let other cursors go on with the rest.

        The cursor selects no more calls. It may be detached more than once.
        """

    def remove(self) -> None: ...

    def move(self, state: str, call: DeferredCall) -> bool:
        """Store `call` in place of the selected one. False if a broker accepts no writes now."""

    def close(self) -> None: ...


class Storage(Protocol):
    """A file or a broker. It is used from one thread, as are its cursors."""

    errors: tuple[type[Exception], ...]
    """What its library raises when the file or the broker cannot be used."""

    def put(self, call: DeferredCall, max_size: int) -> bool:
        """Store the call durably, unless that many are stored already."""

    def measure(self) -> tuple[int, int, float | None]:
        """How many calls wait, how many are set aside, and when the oldest to wait was stored."""

    def cursor(self) -> Cursor:
        """Does no I/O, and may be called from any thread."""

    def close(self) -> None:
        """Close the connections. A later use makes new ones."""
