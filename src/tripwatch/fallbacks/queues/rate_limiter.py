"""Spacing out replayed calls, on a thread or on an event loop."""

import asyncio
import math
import threading
from contextlib import suppress
from time import monotonic

from tripwatch.core import checks

DEFAULT_RATE = 50


class RateLimiter:
    def __init__(self, rate: float | None, *, on_loop: bool) -> None:
        wanted = "calls a second above 0, or None for no pacing"
        if rate is not None and not checks.number("rate", rate, wanted) > 1 / checks.MAX_SECONDS:
            raise ValueError(f"rate={rate!r} is out of range; give {wanted}")
        self.on_loop = on_loop
        self._gap = 0.0 if rate is None else 1 / rate
        self._next = -math.inf
        self._stop = asyncio.Event() if on_loop else threading.Event()

    @property
    def stopped(self) -> bool:
        return self._stop.is_set()

    def stop(self) -> None:
        self._stop.set()

    async def sleep(self, seconds: float) -> None:
        """`stop` cuts it short."""
        if isinstance(self._stop, threading.Event):
            self._stop.wait(seconds)
            return
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._stop.wait()

    async def acquire(self) -> bool:
        """Wait until a call may start. Time spent idle is not saved up for a burst."""
        if (wait := self._next - monotonic()) > 0:
            await self.sleep(wait)
        self._next = monotonic() + self._gap
        return not self.stopped
