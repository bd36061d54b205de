"""Admitting about twice as many calls as an overloaded dependency has lately served."""

import math

from tripwatch.core.counters import Evidence, Overload, share_failed

# At exactly two, a dependency with one sick backend of two would be throttled by chance.
ADMITTED_PER_SUCCESS = 2.2
# This call is always allowed, so that a recovery is noticed.
SPARE_CALLS = 1
# "Lately" is these seconds, these calls or a usual call's duration, whichever is the longest.
MEMORY_SECONDS = 3.0
MEMORY_CALLS = 40
ENDS_AFTER = 5.0
# Under overload, throttling lets nearly half of the calls succeed. Far fewer is another fault.
LEAST_SUCCESS_RATIO = 0.28
FAILURES_TO_OPEN = 8


class Throttle:
    """Its counts fade with time, so they are not whole numbers."""

    __slots__ = (
        "admitted_before",
        "credit",
        "fails_sooner",
        "failures",
        "failures_in_all",
        "judged_from",
        "last_call",
        "last_limited",
        "memory",
        "offered",
        "served",
    )

    def __init__(
        self, now: float, overload: Overload, success_duration: float, admitted: int
    ) -> None:
        self.admitted_before = admitted
        self.offered, self.served = float(overload.calls), float(overload.successes)
        self.failures = self.credit = 0.0
        self.failures_in_all = 0
        self.fails_sooner = overload.failure_duration < success_duration
        """If so, a call counts as served from its admission until it fails."""
        self.memory = max(MEMORY_SECONDS, 2 * success_duration)
        self.last_call = self.last_limited = now
        # A share that starts high needs longer to come down to what can be served.
        self.judged_from = now + self.memory * max(0.5, self.share())

    def share(self) -> float:
        return min(1.0, (ADMITTED_PER_SUCCESS * self.served + SPARE_CALLS) / self.offered)

    def is_over(self, now: float) -> bool:
        return now - self.last_limited >= max(ENDS_AFTER, self.memory)

    def admits(self, now: float) -> bool:
        """Admitted calls are spaced evenly among the rejected ones."""
        kept = max(math.exp(min(0.0, self.last_call - now) / self.memory), 1 - 1 / MEMORY_CALLS)
        self.offered, self.last_call = self.offered * kept + 1, now
        self.served, self.failures = self.served * kept, self.failures * kept
        if (share := self.share()) < 1:
            self.last_limited = now
        self.credit += share
        if self.credit < 1:
            return False
        self.credit -= 1
        self.served += self.fails_sooner
        return True

    def succeeded(self) -> None:
        self.served += not self.fails_sooner

    def succeeded_in_shadow(self) -> None:
        """A call that was let in only by shadow mode took what an admitted one could have had."""
        self.served += 1

    def ignored(self) -> None:
        """The call says nothing about the dependency, so it must leave the share as it was."""
        self.served = max(0.0, self.served - self.fails_sooner)
        self.offered = max(1.0, self.offered - 1 / self.share())

    def failed(self, now: float, number: int) -> Evidence | None:
        """Count a failure. If throttling does not help, say so."""
        if number <= self.admitted_before:
            return None
        self.served = max(0.0, self.served - self.fails_sooner)
        self.failures, self.failures_in_all = self.failures + 1, self.failures_in_all + 1
        calls = self.failures + self.served
        if now < self.judged_from or self.failures_in_all < FAILURES_TO_OPEN:
            return None
        if self.served >= LEAST_SUCCESS_RATIO * calls:
            return None
        return share_failed(round(self.failures), round(calls))
