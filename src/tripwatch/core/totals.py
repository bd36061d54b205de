"""A breaker's lifetime totals."""

from tripwatch.core.states import Mode, Outcome, State

# Most breakers never change state, so they share this. It is replaced, never changed.
_NO_TRANSITIONS: dict[tuple[State, State, Mode], int] = {}


class Totals:
    __slots__ = ("calls", "in_shadow", "last_opened", "shadow_rejections", "transitions")

    def __init__(self) -> None:
        self.in_shadow = False
        self.clear()

    def clear(self) -> None:
        self.calls: dict[str, int] = dict.fromkeys(Outcome, 0)
        self.transitions = _NO_TRANSITIONS
        self.shadow_rejections = 0
        self.last_opened = 0.0

    def count_transition(self, key: tuple[State, State, Mode]) -> None:
        self.transitions = self.transitions | {key: self.transitions.get(key, 0) + 1}
