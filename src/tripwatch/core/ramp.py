"""Letting traffic back in by degrees after a circuit closes."""

FIRST_SHARE = 0.05


class Ramp:
    """Admits a share that grows evenly to 1, spaced regularly so that no burst gets through."""

    __slots__ = ("credit", "length", "start")

    def __init__(self, start: float, length: float) -> None:
        self.start, self.length = start, length
        self.credit = 1.0

    def share(self, now: float) -> float:
        return min(1.0, FIRST_SHARE + (1 - FIRST_SHARE) * (now - self.start) / self.length)

    def is_over(self, now: float) -> bool:
        return now - self.start >= self.length

    def admits(self, now: float) -> bool:
        self.credit += self.share(now)
        if self.credit < 1:
            return False
        self.credit -= 1
        return True
