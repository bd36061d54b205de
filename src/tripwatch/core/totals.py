"""A breaker's lifetime totals."""

from tripwatch.core.states import Mode, Outcome, State


class Totals:
    __slots__ = ("calls", "last_opened", "shadow_rejections", "transitions")

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.calls = dict.fromkeys(Outcome, 0)
        self.transitions: dict[tuple[State, State, Mode], int] = {}
        self.shadow_rejections = 0
        self.last_opened = 0.0

    def count_transition(self, key: tuple[State, State, Mode], times: int = 1) -> None:
        self.transitions[key] = self.transitions.get(key, 0) + times

    def absorb(self, other: "Totals") -> None:
        # Copied first, since `other` may be counting on another thread.
        for outcome, calls in other.calls.copy().items():
            self.calls[outcome] += calls
        for key, times in other.transitions.copy().items():
            self.count_transition(key, times)
        self.shadow_rejections += other.shadow_rejections
        self.last_opened = max(self.last_opened, other.last_opened)
