"""A breaker's lifetime totals."""

from tripwatch.core.states import Mode, Outcome, State


class Totals:
    __slots__ = ("calls", "in_shadow", "last_opened", "shadow_rejections", "transitions")

    def __init__(self) -> None:
        self.in_shadow = False
        self.clear()

    def clear(self) -> None:
        self.calls: dict[str, int] = dict.fromkeys(Outcome, 0)
        self.transitions: dict[tuple[State, State, Mode], int] = {}
        self.shadow_rejections = 0
        self.last_opened = 0.0

    def count_transition(self, key: tuple[State, State, Mode]) -> None:
        self.transitions[key] = self.transitions.get(key, 0) + 1
