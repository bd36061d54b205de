"""What each trip rule remembers about a closed circuit."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

OnFault: TypeAlias = Callable[[Exception], None]
Evidence: TypeAlias = tuple[str, dict[str, float]]


class Failure(NamedTuple):
    number: int
    """The call's place in the order of admission."""
    newest: int
    """The number of the last call that was admitted."""
    took: float
    slow: bool
    others_in_flight: int = 0
    success_duration: float = math.inf
    """How long a good call usually takes. It is infinite until one has been measured."""


class Overload(NamedTuple):
    """Most calls fail, but enough are served to throttle instead of opening."""

    evidence: Evidence
    calls: int
    successes: int
    failure_duration: float


class RuleCounter(ABC):
    __slots__ = ()

    counts_admissions = False
    """Whether `admitted` does anything. If not, a closed circuit admits without the lock."""

    def admitted(self, now: float) -> None:  # noqa: B027
        pass

    def ignores_successes(self) -> bool:
        """Whether a success would change nothing."""
        return False

    @abstractmethod
    def succeeded(self, now: float, number: int) -> None: ...

    def ignored(self, number: int, newest: int) -> None:  # noqa: B027
        pass

    @abstractmethod
    def failed(self, now: float, failure: Failure) -> Evidence | Overload | None:
        """Count a failure. If the rule now holds, say why in words and in numbers."""

    @abstractmethod
    def pressure(self, now: float) -> float:
        """How near the rule is to tripping, from 0 to 1."""


class Score(RuleCounter):
    """A failure adds 1 and a success takes `success_credit` off, never below 0."""

    __slots__ = ("label", "limit", "score", "success_credit")

    def __init__(self, limit: int, success_credit: int, label: str) -> None:
        self.limit, self.success_credit, self.label = limit, success_credit, label
        self.score = 0

    def ignores_successes(self) -> bool:
        return not self.score

    def succeeded(self, now: float, number: int) -> None:
        self.score = max(0, self.score - self.success_credit)

    def failed(self, now: float, failure: Failure) -> Evidence | None:
        self.score += 1
        if self.score < self.limit:
            return None
        words = f"{self.score} {self.label} failure{'s' * (self.score > 1)}"
        return words, {f"{self.label}_failures": self.score}

    def pressure(self, now: float) -> float:
        return min(1.0, self.score / self.limit)


class RecentFailures(RuleCounter):
    __slots__ = ("limit", "times", "within")

    def __init__(self, limit: int, within: float) -> None:
        self.limit, self.within = limit, within
        self.times: deque[float] = deque(maxlen=limit)

    def succeeded(self, now: float, number: int) -> None:
        pass

    def failed(self, now: float, failure: Failure) -> Evidence | None:
        self.times.append(now)
        if self.pressure(now) < 1:
            return None
        words = f"{self.limit} failure{'s' * (self.limit > 1)} within {self.within:g} s"
        return words, {"failures": self.limit}

    def pressure(self, now: float) -> float:
        while self.times and now - self.times[0] > self.within:
            self.times.popleft()
        return len(self.times) / self.limit


class Rate(RuleCounter):
    """The share of failures in a window, kept as running totals."""

    __slots__ = ("calls", "failures", "min_calls", "ratio")

    def __init__(self, ratio: float, min_calls: int) -> None:
        self.ratio, self.min_calls = ratio, min_calls
        self.calls = self.failures = 0

    @abstractmethod
    def add(self, now: float, failures: int) -> None: ...

    def succeeded(self, now: float, number: int) -> None:
        self.add(now, 0)

    def failed(self, now: float, failure: Failure) -> Evidence | None:
        self.add(now, 1)
        if self.calls < self.min_calls or self.failures / self.calls < self.ratio:
            return None
        return share_failed(self.failures, self.calls)

    def pressure(self, now: float) -> float:
        # A window that is still filling is only as near to tripping as it is full.
        share = self.failures / max(self.calls, 1)
        return min(1.0, share / self.ratio) * min(1.0, self.calls / self.min_calls)


class RateOfLastCalls(Rate):
    __slots__ = ("results", "size")

    def __init__(self, ratio: float, min_calls: int, size: int) -> None:
        super().__init__(ratio, min_calls)
        self.size = size
        self.results: deque[int] = deque()

    def add(self, now: float, failures: int) -> None:
        self.results.append(failures)
        self.failures += failures
        if self.calls < self.size:
            self.calls += 1
        else:
            self.failures -= self.results.popleft()


@dataclass(slots=True)
class _Bucket:
    opened: float
    calls: int = 0
    failures: int = 0


class RateOfLastSeconds(Rate):
    """Calls leave in buckets, so up to 1% of the window early, and never late."""

    __slots__ = ("buckets", "within")

    BUCKETS = 100

    def __init__(self, ratio: float, min_calls: int, within: float) -> None:
        super().__init__(ratio, min_calls)
        self.within = within
        self.buckets: deque[_Bucket] = deque()

    def add(self, now: float, failures: int) -> None:
        self._expire(now)
        if not self.buckets or now - self.buckets[-1].opened >= self.within / self.BUCKETS:
            self.buckets.append(_Bucket(now))
        newest = self.buckets[-1]
        newest.calls += 1
        newest.failures += failures
        self.calls += 1
        self.failures += failures

    def pressure(self, now: float) -> float:
        self._expire(now)
        return super().pressure(now)

    def _expire(self, now: float) -> None:
        while self.buckets and now - self.buckets[0].opened > self.within:
            oldest = self.buckets.popleft()
            self.calls -= oldest.calls
            self.failures -= oldest.failures


@dataclass(frozen=True, slots=True)
class Counts:
    """What a `When` predicate is given. Slow calls are among the failures."""

    calls: int
    successes: int
    failures: int
    slow: int
    consecutive_failures: int
    consecutive_successes: int


class Predicate(RuleCounter):
    def __init__(
        self,
        holds: Callable[[Counts], object],
        reset_every: float | None,
        now: float,
        on_fault: OnFault,
    ) -> None:
        self.holds, self.reset_every, self.on_fault = holds, reset_every, on_fault
        self.counts_admissions = reset_every is not None
        self._clear(now)

    def _clear(self, now: float) -> None:
        self.cleared = now
        self.successes = self.failures = self.slow = self.streak = 0

    def admitted(self, now: float) -> None:
        if self._is_stale(now):
            self._clear(now)

    def _is_stale(self, now: float) -> bool:
        return self.reset_every is not None and now - self.cleared > self.reset_every

    def succeeded(self, now: float, number: int) -> None:
        self.admitted(now)
        self.successes += 1
        self.streak = 0

    def failed(self, now: float, failure: Failure) -> Evidence | None:
        self.admitted(now)
        self.failures += 1
        self.slow += failure.slow
        self.streak += 1
        calls = self.successes + self.failures
        # The predicate is asked only after a failure, when no run of successes is under way.
        counts = Counts(calls, self.successes, self.failures, self.slow, self.streak, 0)
        try:
            return share_failed(self.failures, calls) if self.holds(counts) else None
        except Exception as fault:
            self.on_fault(fault)
            return None

    def pressure(self, now: float) -> float:
        """A predicate has no threshold to measure against, so this is the share that failed."""
        if self._is_stale(now) or not self.failures:
            return 0.0
        return self.failures / (self.successes + self.failures)


class Combined(RuleCounter):
    def __init__(self, parts: Sequence[RuleCounter], needs_all: bool) -> None:
        self.parts, self.needs_all = parts, needs_all
        self.counts_admissions = any(part.counts_admissions for part in parts)

    def admitted(self, now: float) -> None:
        for part in self.parts:
            part.admitted(now)

    def succeeded(self, now: float, number: int) -> None:
        for part in self.parts:
            part.succeeded(now, number)

    def failed(self, now: float, failure: Failure) -> Evidence | None:
        verdicts = [part.failed(now, failure) for part in self.parts]
        holding = [each for each in verdicts if each and not isinstance(each, Overload)]
        if len(holding) < (len(self.parts) if self.needs_all else 1):
            return None
        return _join(holding)

    def pressure(self, now: float) -> float:
        deciding = min if self.needs_all else max
        return deciding(part.pressure(now) for part in self.parts)


def share_failed(failures: int, calls: int) -> Evidence:
    return f"{failures} of {calls} calls failed", {"failures": failures, "calls": calls}


def _join(parts: Iterable[Evidence]) -> Evidence:
    words, numbers = zip(*parts, strict=True)
    return " and ".join(words), {key: value for each in numbers for key, value in each.items()}
