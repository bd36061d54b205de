"""How long a good call usually takes, to tell a hung dependency from an impatient caller."""

import math

SAMPLES = 10.0
ASSUMED = 0.2
SHORTEST_HANG = 0.05

SHORTEST_SILENCE = 2.0
# A shorter wait is no sign of a hang, and does not change `hang_time` when it ends.
LONG_WAIT = SHORTEST_SILENCE / 2
SILENCE_WHILE_UNMEASURED = 60.0
SAMPLES_FOR_SILENCE = 5
LONGEST_SILENCE_KEPT = 600.0


class LatencyAverage:
    __slots__ = (
        "average",
        "last_success",
        "long_poll",
        "longest_silence",
        "longest_silence_at",
        "samples",
        "unanswered",
    )

    def __init__(self) -> None:
        self.average = 0.0
        self.samples = 0.0
        self.last_success = -math.inf
        self.unanswered = 0
        """How many calls a closed circuit has admitted since the last success."""
        self.longest_silence = self.longest_silence_at = 0.0
        self.long_poll = 0.0
        """The longest wait of healthy calls that looked like a hang. It is never forgotten."""

    def succeeded(self, now: float, took: float) -> None:
        """`took` is negative for a call that was not waiting, such as a stream at its end."""
        self.last_success = now
        self.unanswered = 0
        if took >= 0.0:
            if self.samples < SAMPLES:
                self.samples += 1.0
            self.average += (took - self.average) / self.samples

    def ended_silence(self, now: float, took: float) -> None:
        """A silence that ends in a success is normal here. Call this before `succeeded`."""
        length = min(took, max(now - self.last_success, self.average))
        if length >= self._longest_silence(now):
            self.longest_silence, self.longest_silence_at = length, now

    def _longest_silence(self, now: float) -> float:
        return self.longest_silence if now - self.longest_silence_at < LONGEST_SILENCE_KEPT else 0

    def hang_time(self, now: float, slow_after: float | None = None) -> float:
        """How long a healthy dependency would never leave all its calls unanswered."""
        least = (
            SHORTEST_SILENCE if self.samples >= SAMPLES_FOR_SILENCE else SILENCE_WHILE_UNMEASURED
        )
        longest = max(self._longest_silence(now), self.long_poll)
        return max(least, 4 * self.average, 2 * longest, slow_after or 0.0)

    @property
    def usual(self) -> float:
        return self.average if self.samples else ASSUMED

    def is_too_short(self, timeout: float) -> bool:
        """Whether a caller's own time limit would cut off even a usual good call."""
        # With no samples `usual` is so long that a new process would ignore every short timeout.
        return timeout < (self.average if self.samples else SHORTEST_HANG)

    def was_hung(self, started: float, now: float, slow_after: float | None) -> bool:
        """Whether a cancelled call was really a timeout."""
        if slow_after is not None:
            return now - started > slow_after
        # A success meanwhile means a hedged request or one unlucky call, not an outage.
        return now - started >= max(SHORTEST_HANG, 2 * self.usual) and self.last_success <= started
