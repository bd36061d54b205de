"""When a closed circuit opens. A rule is only settings, so one can serve many breakers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from tripwatch.core import checks, counters
from tripwatch.core.adaptive import AdaptiveCounter
from tripwatch.core.checks import Duration
from tripwatch.core.counters import Counts, OnFault, RuleCounter


class TripRule(ABC):
    """Combine rules with `|` (either) and `&` (both)."""

    @abstractmethod
    def start(self, now: float, on_fault: OnFault) -> RuleCounter:
        """Empty counts, for one circuit that has just closed."""

    def __or__(self, other: "TripRule") -> "TripRule":
        return Combination(self, "|", other) if isinstance(other, TripRule) else NotImplemented

    def __and__(self, other: "TripRule") -> "TripRule":
        return Combination(self, "&", other) if isinstance(other, TripRule) else NotImplemented

    def __bool__(self) -> bool:
        raise TypeError("`or` and `and` would drop a trip rule; combine rules with | and &")


@dataclass(frozen=True)
class Adaptive(TripRule):
    """The default rule. It has no settings, and cannot be combined with other rules.

    It opens when nearly all calls fail, which takes eight in a row, or more where errors are
    common. It also opens when calls stop being answered. When most calls fail but some are still
    served, it stays closed and throttles: it admits about twice as many calls as have lately
    succeeded. Steady errors up to 40%, and one event that fails every call in flight, do nothing.
    """

    def start(self, now: float, on_fault: OnFault) -> RuleCounter:
        return AdaptiveCounter()


@dataclass(frozen=True)
class NetFailures(TripRule):
    """Opens when a score reaches `n`. A failure adds 1; a success takes 1 off, never below 0."""

    n: int

    def __post_init__(self) -> None:
        checks.positive_int("n", self.n)

    def start(self, now: float, on_fault: OnFault) -> RuleCounter:
        return counters.Score(self.n, 1, "net")


@dataclass(frozen=True)
class ConsecutiveFailures(TripRule):
    """Opens at `n` failures in a row."""

    n: int

    def __post_init__(self) -> None:
        checks.positive_int("n", self.n)

    def start(self, now: float, on_fault: OnFault) -> RuleCounter:
        # Every failure is forgotten, however far a rule joined by & let the score climb.
        return counters.Score(self.n, 2**63, "consecutive")


@dataclass(frozen=True, init=False)
class FailureCount(TripRule):
    """Opens at `n` failures within a time."""

    n: int
    within: float

    def __init__(self, n: int, within: Duration) -> None:
        vars(self).update(n=checks.positive_int("n", n), within=checks.seconds("within", within))

    def start(self, now: float, on_fault: OnFault) -> RuleCounter:
        return counters.RecentFailures(self.n, self.within)


@dataclass(frozen=True, init=False)
class FailureRate(TripRule):
    """Opens when `ratio` or more of the `last` calls, or of those `within` a time, failed.

    The window must hold `min_calls` first: by default 10, or `last` if that is less.
    """

    ratio: float
    last: int | None
    within: float | None
    min_calls: int

    def __init__(
        self,
        ratio: float,
        *,
        last: int | None = None,
        within: Duration | None = None,
        min_calls: int | None = None,
    ) -> None:
        ratio = checks.ratio("ratio", ratio)
        if (last is None) == (within is None):
            raise ValueError(
                f"last={last!r} and within={within!r} do not make one window; "
                "give either last=calls or within=seconds"
            )
        last = None if last is None else checks.positive_int("last", last)
        within = None if within is None else checks.seconds("within", within)
        if min_calls is None:
            min_calls = 10 if last is None else min(10, last)
        checks.positive_int("min_calls", min_calls)
        if last is not None and min_calls > last:
            raise ValueError(
                f"min_calls={min_calls} is more than last={last} can hold, so the circuit would "
                f"never open; give {last} or less"
            )
        vars(self).update(ratio=ratio, last=last, within=within, min_calls=min_calls)

    def start(self, now: float, on_fault: OnFault) -> RuleCounter:
        if self.last is not None:
            return counters.RateOfLastCalls(self.ratio, self.min_calls, self.last)
        assert self.within is not None
        return counters.RateOfLastSeconds(self.ratio, self.min_calls, self.within)


@dataclass(frozen=True, init=False)
class When(TripRule):
    """Opens when `predicate(counts)` holds after a failure. It runs under the lock: be quick.

    The `Counts` are cleared when the circuit closes, and also every `reset_every` if that is given.
    """

    predicate: Callable[[Counts], object]
    reset_every: float | None

    def __init__(
        self, predicate: Callable[[Counts], object], reset_every: Duration | None = None
    ) -> None:
        checks.sync_function("predicate", predicate)
        if reset_every is not None:
            reset_every = checks.seconds("reset_every", reset_every)
        vars(self).update(predicate=predicate, reset_every=reset_every)

    def start(self, now: float, on_fault: OnFault) -> RuleCounter:
        return counters.Predicate(self.predicate, self.reset_every, now, on_fault)


@dataclass(frozen=True, repr=False)
class Combination(TripRule):
    left: TripRule
    operator: str
    right: TripRule

    def __post_init__(self) -> None:
        if isinstance(self.left, Adaptive) or isinstance(self.right, Adaptive):
            raise TypeError(
                "Adaptive() cannot be combined, since it also throttles; use it alone, or "
                "combine NetFailures(8) in its place"
            )

    def start(self, now: float, on_fault: OnFault) -> RuleCounter:
        parts = self.left.start(now, on_fault), self.right.start(now, on_fault)
        return counters.Combined(parts, needs_all=self.operator == "&")

    def __repr__(self) -> str:
        return f"({self.left!r} {self.operator} {self.right!r})"
