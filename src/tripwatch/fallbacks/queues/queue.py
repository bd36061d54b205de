"""The public face of a queue."""

import weakref
from collections.abc import Collection, Generator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Self

from tripwatch.core import checks
from tripwatch.core.checks import Duration
from tripwatch.fallbacks.handler import finish
from tripwatch.fallbacks.names import SET_ASIDE, WAITING
from tripwatch.fallbacks.queues.clerk import Clerk
from tripwatch.fallbacks.queues.gauges import Gauges
from tripwatch.fallbacks.queues.options import Options
from tripwatch.fallbacks.queues.pacer import DEFAULT_RATE, Pacer
from tripwatch.fallbacks.queues.record import DeferredCall
from tripwatch.fallbacks.queues.replay import Replayed, Replayer
from tripwatch.fallbacks.queues.storage import Cursor, Depth, QueueFullError, Storage, entry_for
from tripwatch.fallbacks.queues.worker import Worker
from tripwatch.fallbacks.target import Target


class Queue:
    """Holds deferred calls until they are replayed. Threads, tasks and processes can share it."""

    def __init__(self, name: str, storage: Storage, options: Options) -> None:
        self.name, self._storage, self._options, self._now = name, storage, options, options.clock
        self._clerk = Clerk(name, storage, options.timeout)
        self._replayer = Replayer(name, storage, self._clerk, options)
        self._gauges: Gauges | None = None
        weakref.finalize(self, self._clerk.stop).atexit = False

    def _register(self, name: str, target: Target) -> None:
        if self._replayer.functions.setdefault(name, target).fn != target.fn:
            raise ValueError(
                f"queue {self.name!r} already has another function called {name!r}; give each "
                "Defer a `name` of its own"
            )
        config = target.engine.emitter.config if target.engine else None
        if self._gauges is None and config is not None:
            self._gauges = Gauges(self.name, weakref.WeakMethod(self._measure), config)

    async def _put(self, call: DeferredCall, on_loop: bool) -> None:
        entry, limit = entry_for(call), self._options.max_size
        if not await self._clerk.ask(partial(self._storage.put, entry, limit), on_loop):
            raise QueueFullError(
                f"queue {self.name!r} is full (max_size={limit}), so the call was not stored; "
                "replay it, discard calls that are set aside, or raise max_size"
            )

    def replay(self, limit: int | None = None, *, rate: float | None = DEFAULT_RATE) -> Replayed:
        """Run the calls that their breakers let in now: at most `limit`, and `rate` a second."""
        return finish(self._replayer.replay(_limit(limit), Pacer(rate, on_loop=False)))

    async def areplay(
        self, limit: int | None = None, *, rate: float | None = DEFAULT_RATE
    ) -> Replayed:
        """`replay` on this event loop. Sync functions run on a thread."""
        return await self._replayer.replay(_limit(limit), Pacer(rate, on_loop=True))

    def worker(self, *, rate: float | None = DEFAULT_RATE, interval: Duration = 1) -> Worker:
        """Replays in the background. With nothing to run, it looks again after `interval`."""
        return Worker(self._replayer, rate, checks.seconds("interval", interval))

    def depth(self) -> Depth:
        return self._measure(self._options.timeout)

    def _measure(self, timeout: float) -> Depth:
        waiting, set_aside, oldest = self._clerk.wait_for(self._storage.measure, timeout)
        return Depth(waiting, set_aside, 0.0 if oldest is None else max(0.0, self._now() - oldest))

    def set_aside(self, limit: int | None = 100) -> list[DeferredCall]:
        """The calls that were too old, kept failing or could not be read."""
        with closing(self._walk_set_aside()) as walk:
            return [call for _, call in islice(walk, _limit(limit))]

    def retry(self, *ids: str) -> int:
        """Make these set-aside calls wait again as if they were new. Gives how many it found."""
        return self._retry(_ids(ids))

    def retry_all(self) -> int:
        return self._retry(None)

    def _retry(self, ids: Collection[str] | None) -> int:
        found = 0
        for cursor, call in self._walk_set_aside(ids):
            fresh = replace(call, stored_at=self._now(), failures=0, not_before=0.0, reason="")
            self._clerk.wait_for(partial(cursor.move, WAITING, entry_for(fresh)))
            found += 1
        return found

    def discard(self, *ids: str) -> int:
        """Delete these set-aside calls for good. Gives how many it found."""
        found = 0
        for cursor, _ in self._walk_set_aside(_ids(ids)):
            self._clerk.wait_for(cursor.remove)
            found += 1
        return found

    def _walk_set_aside(
        self, ids: Collection[str] | None = None
    ) -> Generator[tuple[Cursor, DeferredCall], None, None]:
        cursor = self._storage.cursor(SET_ASIDE)
        try:
            while call := self._clerk.wait_for(partial(cursor.next, ())):
                if ids is None or call.id in ids:
                    yield cursor, call
        finally:
            finish(self._clerk.release(cursor, on_loop=False))

    def close(self) -> None:
        """Let go of the connection and its thread. A later use makes new ones."""
        self._clerk.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"


def _limit(limit: int | None) -> int | None:
    return None if limit is None else checks.count("limit", limit)


def _ids(ids: tuple[str, ...]) -> set[str]:
    for each in ids:
        if not isinstance(each, str):
            raise TypeError(f"a {type(each).__name__} is not an id; give each call's `id`")
    return set(ids)
