"""Time that a test controls."""

from datetime import timedelta

from tripwatch.core.checks import Duration


class FakeClock:
    """A `clock` that moves only when it is told to. It begins at `start` seconds."""

    def __init__(self, start: float = 0.0) -> None:
        self._now = start

    def __call__(self) -> float:
        return self._now

    def advance(self, seconds: Duration) -> None:
        """Move the time forward."""
        step = seconds.total_seconds() if isinstance(seconds, timedelta) else seconds
        if not step >= 0:
            raise ValueError(f"seconds={seconds!r} would not move a clock forward; give 0 or more")
        self._now += step
