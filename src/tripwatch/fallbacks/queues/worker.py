"""Replaying in the background."""

import asyncio
import logging
import threading
from contextvars import Context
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

    It runs on a thread under `with` or after `start`, and as a task under `async with`.
    """

    def __init__(self, replayer: Replayer, rate: float | None, interval: float) -> None:
        self._replayer, self._rate, self._interval = replayer, rate, interval
        self._limiter = RateLimiter(rate, on_loop=False)
        self._running: threading.Thread | asyncio.Task[None] | None = None

    def _prepare(self, on_loop: bool) -> RateLimiter:
        if self._running is not None:
            raise RuntimeError("this worker is running already; stop it first")
        self._replayer.check_runnable(on_loop)
        self._limiter = RateLimiter(self._rate, on_loop=on_loop)
        return self._limiter

    async def _work(self, limiter: RateLimiter) -> None:
        replayer, has_warned = self._replayer, False
        while not limiter.stopped:
            try:
                replayed = await replayer.replay(BATCH, limiter)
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
        work = self._work(self._prepare(on_loop=False))
        name = f"tripwatch-replay-{self._replayer.executor.name}"
        self._running = threading.Thread(target=run_sync, args=(work,), name=name, daemon=True)
        self._running.start()
        return self

    def stop(self) -> None:
        """Stop replaying, and wait for the call in progress."""
        self._limiter.stop()
        if isinstance(self._running, threading.Thread):
            self._running.join()
            self._running = None

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()

    async def __aenter__(self) -> Self:
        # The context is empty, since replayed calls are no part of the request that is starting it.
        work = self._work(self._prepare(on_loop=True))
        self._running = asyncio.create_task(work, context=Context())
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._limiter.stop()
        task, self._running = self._running, None
        if isinstance(task, asyncio.Task):
            await task
