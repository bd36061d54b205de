"""The public face of a queue."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NoReturn, Self

from tripwatch.breaker.guarded import GuardedFunction
from tripwatch.core import checks
from tripwatch.core.checks import Duration
from tripwatch.fallbacks import names
from tripwatch.fallbacks.coroutines import run_sync
from tripwatch.fallbacks.queues.executor import Executor
from tripwatch.fallbacks.queues.history import FailureHistory
from tripwatch.fallbacks.queues.options import QueueSettings
from tripwatch.fallbacks.queues.rate_limiter import DEFAULT_RATE, RateLimiter
from tripwatch.fallbacks.queues.record import DeferredCall
from tripwatch.fallbacks.queues.replay import Replayed, Replayer
from tripwatch.fallbacks.queues.storage import Cursor, Depth, QueueError, QueueFullError, Storage
from tripwatch.fallbacks.queues.worker import Worker
from tripwatch.telemetry.emitter import Emitter
from tripwatch.telemetry.instruments import Instrument, Points

# A queue that is out of reach must not use up the time that a collection of metrics has.
GAUGE_TIMEOUT = 1.0


class Queue:
    """Holds deferred calls until they are replayed. Threads, tasks and processes can share it.

    Make a `SQLiteQueue` or a `RabbitMQQueue`. Both take these options:

    Args:
        max_size: The most calls to hold, waiting and set aside together (1,000,000).
        max_age: Seconds after which a waiting call is set aside (one day).
        max_failures: A call that fails this often, excluding outages, is set aside (5).
        retry_wait: Seconds that such a call waits, doubled at each further failure (10).
        timeout: Seconds to wait for the file or the broker (10).
        clock: The source of ages, which must outlast the process (`time.time`).
    """

    def __init__(self, name: str, storage: Storage, options: QueueSettings) -> None:
        self.name, self._storage, self._options = name, storage, options
        self._executor = Executor(name, storage, options.timeout)
        self._replayer = Replayer(self._executor, options)
        self._emitter: Emitter | None = None
        weakref.finalize(self, self._executor.stop).atexit = False

    def _register(self, name: str, function: GuardedFunction) -> None:
        history = FailureHistory(function, self._options.retry_wait, self._options.clock())
        if self._replayer.histories.setdefault(name, history).function.fn != function.fn:
            raise ValueError(
                f"queue {self.name!r} already has another function called {name!r}; give each "
                "Defer a `name` of its own"
            )
        if self._emitter is None and (config := function.emitter().config) is not None:
            self._emitter = Emitter(config, {names.QUEUE_NAME: self.name})
            self._emitter.observe(self, _GAUGES)

    async def _put(self, call: DeferredCall, on_loop: bool) -> None:
        limit = self._options.max_size
        if not await self._executor.arun(partial(self._storage.put, call, limit), on_loop=on_loop):
            raise QueueFullError(
                f"queue {self.name!r} is full (max_size={limit}), so the call was not stored; "
                "replay it, discard calls that are set aside, or raise max_size"
            )

    def replay(self, limit: int | None = None, *, rate: float | None = DEFAULT_RATE) -> Replayed:
        """Run the calls that can run now: at most `limit`, and `rate` a second (None for any)."""
        return run_sync(self._replayer.replay(_limit(limit), RateLimiter(rate, on_loop=False)))

    async def areplay(
        self, limit: int | None = None, *, rate: float | None = DEFAULT_RATE
    ) -> Replayed:
        """`replay` on this event loop. Sync functions run on a thread."""
        return await self._replayer.replay(_limit(limit), RateLimiter(rate, on_loop=True))

    def worker(self, *, rate: float | None = DEFAULT_RATE, interval: Duration = 1) -> Worker:
        """Replays `rate` calls a second in the background, and when idle looks every `interval`."""
        return Worker(self._replayer, rate, checks.seconds("interval", interval))

    def depth(self) -> Depth:
        """How many calls are stored, and how long the oldest has waited."""
        return self._measure(self._options.timeout)

    def _measure(self, timeout: float) -> Depth:
        waiting, set_aside, oldest = self._executor.run(self._storage.measure, timeout)
        age = 0.0 if oldest is None else max(0.0, self._options.clock() - oldest)
        return Depth(waiting, set_aside, age)

    def _observe(self) -> list[Depth]:
        """The depth for the gauges, or nothing while the queue is out of reach."""
        try:
            return [self._measure(GAUGE_TIMEOUT)]
        except QueueError as fault:
            self._replayer.emitter().fault("measuring a queue", fault)
            return []

    def set_aside(self, limit: int | None = 100) -> list[DeferredCall]:
        """Up to `limit` of the calls that were too old, kept failing or could not be read."""
        with self._walk_set_aside() as (_, calls):
            return list(islice(calls, _limit(limit)))

    def retry(self, *ids: str) -> int:
        """Make these set-aside calls wait again as if they were new. Gives how many it found."""
        return self._take_set_aside(_ids(ids), retry=True)

    def retry_all(self) -> int:
        """`retry` every set-aside call."""
        return self._take_set_aside(None, retry=True)

    def discard(self, *ids: str) -> int:
        """Delete these set-aside calls for good. Gives how many it found."""
        return self._take_set_aside(_ids(ids), retry=False)

    def discard_all(self) -> int:
        """`discard` every set-aside call."""
        return self._take_set_aside(None, retry=False)

    def _take_set_aside(self, ids: set[str] | None, retry: bool) -> int:
        found, clock = 0, self._options.clock
        with self._walk_set_aside() as (cursor, calls):
            for call in (each for each in calls if ids is None or each.id in ids):
                fresh = replace(call, stored_at=clock(), failures=0, not_before=0.0, reason="")
                if not retry:
                    self._executor.run(cursor.remove)
                elif not self._executor.run(partial(cursor.move, names.WAITING, fresh)):
                    raise QueueError(
                        f"queue {self.name!r} accepts no calls now; look for a broker alarm"
                    )
                found += 1
        return found

    @contextmanager
    def _walk_set_aside(self) -> Iterator[tuple[Cursor, Iterator[DeferredCall]]]:
        cursor = self._storage.cursor()
        try:
            yield cursor, iter(partial(self._executor.run, cursor.next_set_aside), None)
        finally:
            run_sync(self._executor.close_cursor(cursor, on_loop=False))

    def close(self) -> None:
        """Close the connection and end its thread. A later use makes new ones."""
        self._executor.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"queue {self.name!r} cannot be pickled or copied, nor can a function that defers to "
            "it; define both in a module that the other process imports"
        )

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"


def _depth_points(queue: Queue) -> Points:
    for depth in queue._observe():
        yield ((names.QUEUE_STATE, names.WAITING),), depth.waiting
        yield ((names.QUEUE_STATE, names.SET_ASIDE),), depth.set_aside


def _age_points(queue: Queue) -> Points:
    return [((), depth.age) for depth in queue._observe()]


_GAUGES = (
    Instrument(
        names.QUEUE_DEPTH, "gauge", "{call}", "Deferred calls, by state", _depth_points, max
    ),
    Instrument(names.QUEUE_AGE, "gauge", "s", "The oldest waiting call's age", _age_points, max),
)


def _limit(limit: int | None) -> int | None:
    return None if limit is None else checks.positive_int("limit", limit)


def _ids(ids: tuple[str, ...]) -> set[str]:
    for each in ids:
        if not isinstance(each, str):
            raise TypeError(f"a {type(each).__name__} is not an id; give each call's `id`")
    return set(ids)
