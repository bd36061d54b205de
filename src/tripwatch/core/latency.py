"""How long a good call usually takes, to tell a hung dependency from an impatient caller."""

import math

SAMPLES = 10.0
ASSUMED = 0.2
SHORTEST_HANG = 0.05


class LatencyAverage:
    __slots__ = ("average", "last_success", "samples")

    def __init__(self) -> None:
        self.average = 0.0
        self.samples = 0.0
        self.last_success = -math.inf

    def succeeded(self, now: float, took: float) -> None:
        if self.samples < SAMPLES:
            self.samples += 1.0
        self.average += (took - self.average) / self.samples
        self.last_success = now

    @property
    def usual(self) -> float:
        return self.average if self.samples >= SAMPLES else ASSUMED

    def is_too_short(self, timeout: float) -> bool:
        """Whether a caller's own time limit would cut off even a usual good call."""
        # Under `usual`, a process with tight limits that starts during a hang would never trip.
        return timeout < (self.average if self.samples else SHORTEST_HANG)

    def was_hung(self, started: float, now: float, slow_after: float | None) -> bool:
        """Whether a cancelled call was really a timeout."""
        if slow_after is not None:
            return now - started > slow_after
        # A success meanwhile means a hedged request or one unlucky call, not an outage.
        return now - started >= max(SHORTEST_HANG, 2 * self.usual) and self.last_success <= started
