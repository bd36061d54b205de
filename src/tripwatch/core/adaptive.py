"""How `Adaptive` judges failures: in the order in which the calls began.

Failures usually come back sooner than successes, so in the order of their ending even a few
errors look like an outage. Here each call has a number from its admission. A failure adds 1 to a
score, and every other call up to the newest failure takes 1 off, until it fails too.

Half of the limit raises an alarm. The other half must come from calls that begin after the alarm,
so one event that fails every call in flight opens nothing.
"""

import math

from tripwatch.core.counters import Evidence, Failure, Overload, RuleCounter, share_failed

LIMIT = 8
MOST_NOISE = 56
NOISE_PER_FAILURE, NOISE_KEPT_PER_CALL = 2, 0.98
# After an alarm, failures get this many times their usual duration to arrive.
PATIENCE = 4
# With fewer failures than this for each success, the dependency still serves a useful share.
FAILURES_PER_SUCCESS = 5
# Serving calls for a moment between brief outages is how a quota looks when it is often renewed.
RELAPSE_AFTER, RELAPSE_WITHIN = 0.05, 3.0
BRIEF_OUTAGE = 1.0


class AdaptiveCounter(RuleCounter):
    __slots__ = (
        "alarm_at",
        "failure_takes",
        "failures",
        "first",
        "first_failure",
        "limit",
        "newest_failure",
        "noise",
        "recent_successes",
        "recovered_at",
        "relapse_until",
        "score",
        "successes",
        "was_brief",
    )

    def __init__(self) -> None:
        self.noise = 0.0
        """About what percentage of recent calls failed. It raises the next count's limit."""
        self.failure_takes = 0.0
        self.recovered_at = self.relapse_until = -math.inf
        self.was_brief = False
        self.first_failure = math.inf
        self.first = self.newest_failure = self.recent_successes = 0
        self._start_count()

    def _start_count(self) -> None:
        self.limit = LIMIT + min(int(self.noise), MOST_NOISE)
        self.score = self.failures = self.successes = 0
        self.alarm_at: float | None = None

    def recovered(self, now: float, failed_for: float, success_takes: float) -> None:
        self.recovered_at, self.relapse_until = now, now + RELAPSE_WITHIN + success_takes
        self.was_brief = failed_for < BRIEF_OUTAGE + success_takes

    def is_at_rest(self) -> bool:
        return self.alarm_at is None and self.recent_successes >= self.score

    def succeeded(self, now: float, number: int) -> None:
        if number < self.first:
            return
        self.recent_successes += 1
        if self.alarm_at is not None:
            self.successes += 1
            if self.successes >= self.failures and self._has_waited(now):
                self._start_count()

    def ignored(self, number: int, newest: int) -> None:
        """Take back the success that this call was, or would be, taken for."""
        if number > self.newest_failure:
            self.newest_failure = min(self.newest_failure + 1, newest)
        elif number >= self.first:
            self.score = min(self.score + 1, self.failures)

    def failed(self, now: float, failure: Failure) -> Evidence | Overload | None:
        self.failure_takes += (failure.took - self.failure_takes) / 4
        if failure.number < self.first:
            return None
        self.first_failure = min(self.first_failure, failure.number)
        self._count(now, failure.number)
        if self.alarm_at is None:
            if 2 * self.score >= self.limit:
                self.alarm_at, self.score = now, self.limit // 2
                self.first, self.newest_failure = failure.newest + 1, failure.newest
            return None
        return self._verdict(now, failure.newest) if self.score >= self.limit else None

    def _count(self, now: float, number: int) -> None:
        if number > self.newest_failure:
            self.score -= number - self.newest_failure - 1
            self.noise *= NOISE_KEPT_PER_CALL ** (number - self.newest_failure - 1)
            self.newest_failure = number
        else:
            self.score = min(self.score + 1, self.failures)  # It was taken for a success.
        if self.score <= 0 and self.alarm_at is None:
            # Until a call really succeeds, those that were taken for successes may be ignored.
            failures = 0 if self.recent_successes else self.failures
            self._start_count()
            self.failures = failures
        elif self.score <= 0 and self.successes and self._has_waited(now):
            self._start_count()
        self.score, self.failures = self.score + 1, self.failures + 1
        self.noise = self.noise * NOISE_KEPT_PER_CALL + NOISE_PER_FAILURE
        self.recent_successes = 0

    def _has_waited(self, now: float) -> bool:
        """Whether the calls that began after the alarm have had the time to fail."""
        return self.alarm_at is not None and now - self.alarm_at >= PATIENCE * self.failure_takes

    def _verdict(self, now: float, admitted: int) -> Evidence | Overload | None:
        failures, successes = self.failures, self.failures - self.score
        if _serves_some(failures, successes) and not self._has_waited(now):
            # Calls in flight were taken for successes, but they may be about to fail too.
            if self.score < 2 * self.limit:
                return None
            successes = self.successes
        evidence = share_failed(failures, failures + successes)
        if self.recovered_at + RELAPSE_AFTER <= now <= self.relapse_until:
            if not self.was_brief:
                return evidence
            if self.first_failure > LIMIT / 2:
                return Overload(evidence, admitted, admitted - failures, self.failure_takes)
        if _serves_some(failures, successes):
            return Overload(evidence, failures + successes, successes, self.failure_takes)
        return evidence

    def pressure(self, now: float) -> float:
        score = max(self.score, 1) - self.recent_successes if self.failures else 0
        return min(1.0, max(0, score) / self.limit)


def _serves_some(failures: int, successes: int) -> bool:
    return failures < FAILURES_PER_SUCCESS * successes
