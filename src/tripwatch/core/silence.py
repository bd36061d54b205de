"""Noticing that calls have stopped being answered, before any of them fails.

Idle streams and long polls are silent too. So waiting calls are not
enough: calls that begin well into the silence must also go unanswered.
"""

from collections.abc import Hashable

from tripwatch.core.counters import Evidence

# Calls that begin this soon after a success are not watched, which keeps busy circuits cheap.
QUIET_AFTER = 0.01
WAITING_CALLS = 12
LATER_CALLS = 3
LATER_CALLS_APART = 0.1


class HangDetector:
    """The first few calls since the last success, each with the time at which it was noted."""

    __slots__ = ("hang_time", "later", "needed", "waiting")

    def __init__(self, hang_time: float, noise: int) -> None:
        self.hang_time, self.needed = hang_time, WAITING_CALLS + noise
        self.waiting: dict[Hashable, float] = {}
        self.later: dict[Hashable, float] = {}
        """These may still be queued on their own side, since hung calls soon fill a pool."""

    def length(self, now: float) -> float:
        return now - next(iter(self.waiting.values()), now)

    def watch(self, call: Hashable, now: float) -> None:
        if len(self.waiting) < self.needed:
            self.waiting[call] = now
        if len(self.later) >= LATER_CALLS or self.length(now) < self.hang_time / 2:
            return
        if not self.later or now - _newest(self.later) >= LATER_CALLS_APART:
            self.later.setdefault(call, now)

    def pause(self, call: Hashable) -> None:
        self.waiting.pop(call, None)

    def forget(self, call: Hashable) -> None:
        self.waiting.pop(call, None)
        self.later.pop(call, None)

    def failed(self, call: Hashable, now: float) -> None:
        """A call that timed out went unanswered too, so it stays."""
        for calls in (self.waiting, self.later):
            if call in calls and now - calls[call] < self.hang_time / 2:
                del calls[call]

    def evidence(self, now: float) -> Evidence | None:
        if len(self.waiting) < self.needed or len(self.later) < LATER_CALLS:
            return None
        if now - max(_newest(self.waiting), _newest(self.later)) < self.hang_time / 2:
            return None
        length = round(self.length(now), 1)
        return f"no call was answered for {length:g} s", {"unanswered_for": length}


def _newest(calls: dict[Hashable, float]) -> float:
    return next(reversed(calls.values()))
