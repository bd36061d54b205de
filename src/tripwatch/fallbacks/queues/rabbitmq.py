"""Keeping calls in RabbitMQ, in queues for those that are new, have failed and are set aside.

A message can be read only by fetching it from the front. So a cursor holds the messages that it
passes over, and puts them back at its end. If its process dies, the broker does that.
"""

import time
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple
from weakref import WeakSet

from tripwatch._fork import reset_after_fork
from tripwatch.fallbacks.names import SET_ASIDE
from tripwatch.fallbacks.queues.amqp import (
    ERRORS,
    LONG_HOLDS,
    QUORUM,
    BlockedError,
    Channel,
    Connection,
)
from tripwatch.fallbacks.queues.record import DeferredCall, decode, encode
from tripwatch.fallbacks.queues.storage import QueueError

LOOK_AHEAD = 1000
# Calls that a cursor passes over are put back after this long, so that other processes see them.
LONGEST_HOLD = 30.0
# Each fetch adds to a quorum queue's log, so fruitless searches are held to this rate.
IDLE_FETCHES_A_SECOND = 10
# The broker logs an error at each look for a missing queue, so looks are this many seconds apart.
MISSING_FOR = 300.0
# A note of an attempt needs to outlast only this process, so it is not written to disk.
_ATTEMPTS = {"x-queue-type": "classic", "x-message-ttl": 7 * 86_400_000, **LONG_HOLDS}


class Held(NamedTuple):
    call: DeferredCall
    tag: int
    redelivered: bool


class RabbitMQStorage:
    errors: tuple[type[Exception], ...] = ERRORS

    def __init__(self, url: str, name: str, timeout: float) -> None:
        self._url, self._timeout = url, timeout
        self.new, self.failed = f"{name}.waiting", f"{name}.failed"
        self.set_aside, self.attempts = f"{name}.dead-letter", f"{name}.attempts"
        # Release 0.1 made these classic queues. They are emptied first and never written to,
        # because RabbitMQ 4 confirms a classic queue's message before it is on disk.
        self.old_new, self.old_set_aside = name, f"{name}.set-aside"
        self.missing: dict[str, float] = {}
        """When to look again for each old queue, which a process of 0.1 may yet make."""
        self._waiting = self.old_new, self.new, self.failed
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        """The parent's connections are left alone."""
        # During a disk or memory alarm, the broker stops reading any connection that publishes.
        self.reader = Connection(self._url, self._timeout)
        self.writer = Connection(self._url, self._timeout)
        self.cursors: WeakSet[RabbitMQCursor] = WeakSet()
        self.empty_searches: dict[str, tuple[object, float]] = {}
        """For each queue, a search that found nothing, and when it is worth making again."""

    def exists(self) -> bool:
        return any(self.reader.count(name) is not None for name in (self.new, self.old_new))

    def count_ready(self, name: str) -> int:
        """How many messages nobody holds. A missing queue is made, unless it is an old one."""
        if name not in (self.old_new, self.old_set_aside):
            return self.reader.declare(name, _ATTEMPTS if name == self.attempts else QUORUM)
        if time.monotonic() < self.missing.get(name, 0.0):
            return 0
        if (count := self.reader.count(name)) is None:
            self.missing[name] = time.monotonic() + MISSING_FOR
            return 0
        self.missing.pop(name, None)
        return count

    def _held(self, name: str) -> list[Held]:
        return [message for cursor in self.cursors for message in cursor.held.get(name, ())]

    def _count(self, *names: str) -> int:
        return sum(self.count_ready(name) + len(self._held(name)) for name in names)

    def put(self, call: DeferredCall, max_size: int) -> bool:
        if self._count(*self._waiting, self.old_set_aside, self.set_aside) >= max_size:
            return False
        self.writer.channel.publish(self.new, encode(call))
        return True

    def measure(self) -> tuple[int, int, float | None]:
        waiting = self._count(*self._waiting)
        set_aside = self._count(self.old_set_aside, self.set_aside)
        cursor = self.cursor()
        try:
            for name in self._waiting if waiting else ():
                if not self._held(name):
                    cursor.fetch(name)
            times = [each.call.stored_at for name in self._waiting for each in self._held(name)]
        finally:
            cursor.close()
        return waiting, set_aside, min(filter(None, times), default=None)

    def cursor(self) -> "RabbitMQCursor":
        return RabbitMQCursor(self)

    def close(self) -> None:
        self.reader.close()
        self.writer.close()


class RabbitMQCursor:
    def __init__(self, storage: RabbitMQStorage) -> None:
        self._storage = storage
        self._channel: Channel | None = None
        self._opened = 0.0
        self.held: dict[str, list[Held]] = {}
        self._empty: set[str] = set()
        self._selected: tuple[str, Held]
        self._unmoved: set[str] = set()
        """The ids of calls that could not be moved. They are not selected again."""
        self._crashed_attempts: list[int] = []
        self._own_notes: list[int] = []
        self._has_begun = self.is_detached = False

    def _open(self, name: str) -> Channel:
        if self._channel is None:
            self._channel, self._opened = self._storage.reader.open_channel(), time.monotonic()
            self._storage.cursors.add(self)
        if name not in self.held:
            self._storage.count_ready(name)
            self.held[name] = []
        return self._channel

    def fetch(self, name: str) -> Held | None:
        channel = self._open(name)
        is_empty = name in self._empty or name in self._storage.missing
        if is_empty or (message := channel.get(name)) is None:
            self._empty.add(name)
            return None
        self.held[name].append(Held(decode(message.body), message.tag, message.redelivered))
        return self.held[name][-1]

    def next_new(self, skipping: Collection[str]) -> DeferredCall | None:
        old = self._search(self._storage.old_new, skipping, None, oldest=True)
        return old or self._search(self._storage.new, skipping, None, oldest=True)

    def next_due(self, skipping: Collection[str], now: float, oldest: bool) -> DeferredCall | None:
        return self._search(self._storage.failed, skipping, now, oldest)

    def next_set_aside(self) -> DeferredCall | None:
        old, name = self._storage.old_set_aside, self._storage.set_aside
        return self._select(old, self.fetch(old)) or self._select(name, self.fetch(name))

    def _select(self, name: str, message: Held | None) -> DeferredCall | None:
        if message is None:
            return None
        self._selected = name, message
        return message.call

    def _search(
        self, name: str, skipping: Collection[str], now: float | None, oldest: bool
    ) -> DeferredCall | None:
        def is_resting(each: Held) -> bool:
            return now is not None and each.call.not_before > now

        def is_wanted(each: Held) -> bool:
            call = each.call
            return not (call.function in skipping or call.id in self._unmoved or is_resting(each))

        self._ack(self._own_notes)
        self._crashed_attempts = []
        if self._channel and (
            not self._channel.is_open or time.monotonic() - self._opened > LONGEST_HOLD
        ):
            self.close()
        oldest = oldest and self._has_begun  # Sorting is not worth its fetches if nothing can run.
        held = self.held.get(name, [])
        wanted, last = list(filter(is_wanted, held)), held[-1] if held else None
        if not wanted and self._was_empty_lately(name, skipping):
            return None
        while len(held) < LOOK_AHEAD and not (last and is_resting(last)):
            # Calls that failed or were put back may be out of order, so all of them are fetched.
            if wanted and last and not (oldest and (now is not None or last.redelivered)):
                break
            if (last := self.fetch(name)) is None:
                break
            held = self.held[name]
            if is_wanted(last):
                wanted.append(last)
        if not wanted and len(held) > IDLE_FETCHES_A_SECOND:
            again = time.monotonic() + len(held) / IDLE_FETCHES_A_SECOND
            self._storage.empty_searches[name] = (set(skipping), len(held)), again
        candidates = wanted if oldest else wanted[:1]
        return self._select(name, min(candidates, key=lambda x: x.call.stored_at, default=None))

    def _was_empty_lately(self, name: str, skipping: Collection[str]) -> bool:
        search, again = self._storage.empty_searches.get(name, (None, 0.0))
        if time.monotonic() >= again:
            return False
        count = self._storage.count_ready(name) + len(self.held.get(name, ()))
        return search == (set(skipping), min(count, LOOK_AHEAD))

    def begin(self) -> int:
        """Publish the call's id and hold that note. After a crash, the broker puts it back."""
        storage, call_id = self._storage, self._selected[1].call.id.encode()
        self._has_begun = True
        # Replay goes on without the note if it must: emptying the queue can end a disk alarm.
        with suppress(QueueError, *ERRORS):
            channel = self._open(storage.attempts)
            others: list[int] = []
            storage.writer.channel.publish(storage.attempts, call_id, persistent=False)
            while note := channel.get(storage.attempts):
                if note.redelivered:
                    (self._crashed_attempts if note.body == call_id else others).append(note.tag)
                elif note.body == call_id:
                    self._own_notes.append(note.tag)
                else:  # Another replayer published it just now, and will not find it to erase it.
                    channel.ack(note.tag)
                if not note.behind:
                    break
            for tag in others:
                channel.put_back(tag)
        return len(self._crashed_attempts)

    def detach(self, erase_attempt: bool) -> None:
        if erase_attempt:
            self._ack(self._own_notes)
        name, selected = self._selected
        others = [each for held in self.held.values() for each in held if each is not selected]
        self.held, self.is_detached = {name: [selected]}, True
        while others and self._channel and self._channel.is_open:
            self._channel.put_back(others.pop(0).tag)

    def _ack(self, tags: list[int]) -> None:
        while tags and self._channel and self._channel.is_open:
            self._channel.ack(tags.pop())
        tags.clear()

    def remove(self) -> None:
        name, message = self._selected
        self.held[name].remove(message)
        for tags in ([message.tag], self._crashed_attempts, self._own_notes):
            self._ack(tags)

    def move(self, state: str, call: DeferredCall) -> bool:
        storage = self._storage
        waiting = storage.failed if call.not_before else storage.new
        name = storage.set_aside if state == SET_ASIDE else waiting
        storage.reader.declare(name)
        # If the channel has closed, the broker has put the original back and wants no copy.
        if self._channel and self._channel.is_open:
            with suppress(BlockedError):
                # The copy comes first: a crash in between leaves two, never none.
                storage.writer.channel.publish(name, encode(call))
                self._empty.discard(name)
                self.remove()
                return True
        self._unmoved.add(call.id)
        return False

    def close(self) -> None:
        self._ack(self._own_notes)
        channel, held = self._channel, self.held
        self._channel, self.held, self._empty = None, {}, set()
        if channel is None or not channel.is_open:
            return
        count = self._storage.count_ready
        try:
            expected = {name: count(name) + len(each) for name, each in held.items() if each}
        finally:
            channel.put_back_all()
            self._storage.reader.spare_channels.append(channel)
        # A quorum queue counts the messages again only a moment later. Wait, to keep depth exact.
        deadline = time.monotonic() + 0.2
        while time.monotonic() < deadline and any(count(n) < c for n, c in expected.items()):
            time.sleep(0.002)
