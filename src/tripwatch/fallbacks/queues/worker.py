"""Replaying in the background."""

import asyncio
import logging
import threading
from collections.abc import Callable
from contextvars import Context
from functools import partial
from typing import Self

from tripwatch.fallbacks.coroutines import run_sync
from tripwatch.fallbacks.queues.rate_limiter import RateLimiter
from tripwatch.fallbacks.queues.replay import Replayer
from tripwatch.telemetry.fields import error_type_of
from tripwatch.telemetry.names import ERROR_TYPE, REASON

# After this many calls the worker starts again, since a circuit may have closed meanwhile.
BATCH = 500
CANNOT_REPLAY = "the worker cannot replay, and will keep trying; `queue.replay()` raises the error"


class Worker:
    """Replays a queue in the background. `queue.worker()` makes one.

    It runs on a thread under `with` or after `start`, and as a task under `async with`. A call
    that runs for over 30 seconds keeps that thread or task, and a new one replays the others.
    """

    def __init__(self, replayer: Replayer, rate: float | None, interval: float) -> None:
        self._replayer, self._rate, self._interval = replayer, rate, interval
        self._limiter = RateLimiter(rate, on_loop=False)
        self._lock = threading.RLock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._threads: list[threading.Thread] = []
        self._tasks: list[asyncio.Task[None]] = []

    def _start(self, loop: asyncio.AbstractEventLoop | None) -> Self:
        if self._threads or self._tasks:
            raise RuntimeError("this worker is running already; stop it first")
        self._replayer.check_runnable(on_loop=loop is not None)
        self._loop = loop
        self._spawn()
        return self

    def _spawn(self) -> None:
        limiter = RateLimiter(self._rate, on_loop=self._loop is not None)
        work = self._work(limiter)
        if self._loop is None:
            name = f"tripwatch-replay-{self._replayer.executor.name}"
            thread = threading.Thread(target=run_sync, args=(work,), name=name, daemon=True)
            thread.start()
            self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        else:
            # The context is empty, since replays are no part of the request that starts them.
            task = self._loop.create_task(work, context=Context())
            self._tasks = [*(each for each in self._tasks if not each.done()), task]
        self._limiter = limiter

    def _replace(self, limiter: RateLimiter) -> None:
        """The thread or task that has this limiter ends after its call, and another takes over."""
        with self._lock:
            if not limiter.stopped:
                self._spawn()
                limiter.stop()

    async def _work(self, limiter: RateLimiter) -> None:
        replayer, has_warned = self._replayer, False
        on_slow: Callable[[], object] = partial(self._replace, limiter)
        if self._loop is not None:
            on_slow = partial(self._loop.call_soon_threadsafe, on_slow)
        while not limiter.stopped:
            try:
                replayed = await replayer.replay(BATCH, limiter, on_slow)
                has_warned = False
                if replayed.done + replayed.failed + replayed.set_aside >= BATCH:
                    continue
            except Exception as error:
                if not has_warned:
                    cause = error_type_of(error.__cause__ or error)
                    replayer.log(logging.WARNING, {REASON: CANNOT_REPLAY, ERROR_TYPE: cause})
                has_warned = True
            await limiter.sleep(self._interval)

    def start(self) -> Self:
        """Start replaying on a thread. In a program that forks, call this after the fork."""
        with self._lock:
            return self._start(None)

    def stop(self) -> None:
        """Stop replaying, and wait for the calls in progress."""
        with self._lock:
            self._limiter.stop()
        for thread in self._threads:
            thread.join()
        self._threads = []

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()

    async def __aenter__(self) -> Self:
        return self._start(asyncio.get_running_loop())

    async def __aexit__(self, *exception: object) -> None:
        self._limiter.stop()
        tasks, self._tasks = self._tasks, []
        await asyncio.gather(*tasks)
