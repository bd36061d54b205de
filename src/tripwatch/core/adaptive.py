"""How `Adaptive` judges failures: in the order in which the calls began.

Failures usually come back sooner than successes, so in the order of their ending even a few
errors look like an outage. Here each call has a number from its admission. A failure adds 1 to a
score, and every other call up to the newest failure takes 1 off, until it fails too. When the
score falls to 0, a new count begins.

Half of the limit raises an alarm. The other half must come from calls that begin after the alarm,
so one event that fails every call in flight opens nothing.
"""

import math
from typing import NamedTuple

from tripwatch.core.counters import Evidence, Failure, Overload, RuleCounter, share_failed

LIMIT = 8
PERCENT_PER_FAILURE = 2
DECAY_PER_CALL = 0.98
MAX_EXTRA_LIMIT = 56
# Over a breaker's first calls the error rate is unknown, so a count with successes in it may be
# chance. One that begins this early must reach this score.
COLD_CALLS, COLD_LIMIT = 20, 24
# After an alarm, failures get this many times their usual duration to arrive.
FAILURE_WAIT_FACTOR = 4
# Busy workers can fail many calls in one instant, which is still one event.
SHORTEST_ALARM = 0.025
# With fewer failures than this for each success, the dependency still serves a useful share.
FAILURES_PER_SUCCESS = 5
# A second trip within these times of closing suggests a quota. A sooner one does so only under
# heavy traffic.
RETRIP_AFTER, RETRIP_WITHIN = 0.05, 3.0
BRIEF_OUTAGE = 1.0


class Recovery(NamedTuple):
    """How the last outage went. If the circuit soon fails again, this hints at why."""

    at: float
    failed_for: float
    rejected: int
    probes_did_well: bool
    success_duration: float

    def is_recent(self, now: float, failure_duration: float) -> bool:
        within = RETRIP_WITHIN + self.success_duration + FAILURE_WAIT_FACTOR * failure_duration
        return (0 if self.rejected >= LIMIT else RETRIP_AFTER) < now - self.at <= within

    @property
    def was_brief(self) -> bool:
        return self.failed_for < BRIEF_OUTAGE + self.success_duration


class AdaptiveCounter(RuleCounter):
    __slots__ = (
        "alarm_at",
        "counted_from",
        "error_percent",
        "failure_duration",
        "failures",
        "first_failure",
        "is_cold",
        "limit",
        "newest_failure",
        "recovery",
        "score",
        "successes_since_alarm",
        "successes_since_failure",
    )

    def __init__(self) -> None:
        self.recovery: Recovery | None = None
        self.error_percent = 0.0
        """About what percentage of recent calls failed. It raises the next count's limit."""
        self.failure_duration = 0.0
        # These three are the numbers of calls.
        self.counted_from, self.first_failure, self.newest_failure = 0, math.inf, 0
        self.successes_since_failure = 0
        self._start_count()

    def _start_count(self, failures: int = 0) -> None:
        self.limit = LIMIT + min(int(self.error_percent), MAX_EXTRA_LIMIT)
        self.score, self.failures, self.successes_since_alarm = 0, failures, 0
        self.alarm_at: float | None = None
        self.is_cold = self.newest_failure <= COLD_CALLS

    def ignores_successes(self) -> bool:
        return self.alarm_at is None and self.successes_since_failure >= self.score

    def succeeded(self, now: float, number: int) -> None:
        self.successes_since_failure += 1
        if self.alarm_at is not None and number >= self.counted_from:
            self.successes_since_alarm += 1
            if self.successes_since_alarm >= self.failures and self._has_waited(now):
                self._start_count()

    def ignored(self, number: int, newest: int) -> None:
        """Take back the success that this call was, or would be, taken for."""
        if number > self.newest_failure:
            self.newest_failure = min(self.newest_failure + 1, newest)
        elif number >= self.counted_from:
            self.score = min(self.score + 1, self.failures)

    def failed(self, now: float, failure: Failure) -> Evidence | Overload | None:
        self.failure_duration += (failure.took - self.failure_duration) / 4
        if failure.number < self.counted_from:
            return None
        if self.alarm_at is not None and self.newest_failure < self.counted_from:
            # Idle time between two batches does not count as time since the alarm.
            self.alarm_at = max(self.alarm_at, now - failure.took)
        self._count(now, failure.number)
        if self.alarm_at is not None:
            may_be_chance = self.is_cold and self.recovery is None and self.score < self.failures
            is_at_limit = self.score >= max(self.limit, COLD_LIMIT * may_be_chance)
            return self._verdict(now, now - self.alarm_at, failure) if is_at_limit else None
        if 2 * self.score >= self.limit:
            self.alarm_at, self.score = now, math.ceil(self.limit / 2)
            self.counted_from, self.newest_failure = failure.newest + 1, failure.newest
        return None

    def _count(self, now: float, number: int) -> None:
        if number > self.newest_failure:
            others = number - self.newest_failure - 1
            self.score -= others
            self.error_percent *= DECAY_PER_CALL**others
            self.newest_failure = number
        elif self.alarm_at is None and self.successes_since_failure >= self.score:
            self.score = 0  # Rare failures that end out of order must not add up.
        else:
            self.score = min(self.score + 1, self.failures)  # It was taken for a success.
        if self.score <= 0 and self.alarm_at is None:
            # Failures are kept until a real success comes, as the other calls may end as ignored.
            self._start_count(0 if self.successes_since_failure else self.failures)
        elif self.score <= 0 and self.successes_since_failure and self._has_waited(now):
            self._start_count()
        self.score, self.failures = self.score + 1, self.failures + 1
        self.error_percent = self.error_percent * DECAY_PER_CALL + PERCENT_PER_FAILURE
        self.first_failure, self.successes_since_failure = min(self.first_failure, number), 0

    def _has_waited(self, now: float) -> bool:
        """Whether the calls that began after the alarm have had the time to fail."""
        return (
            self.alarm_at is not None
            and now - self.alarm_at >= FAILURE_WAIT_FACTOR * self.failure_duration
        )

    def _verdict(
        self, now: float, alarm_age: float, failure: Failure
    ) -> Evidence | Overload | None:
        if failure.others_in_flight and 0 < alarm_age < SHORTEST_ALARM:
            return None
        failures, successes, admitted = self.failures, self.failures - self.score, failure.newest
        if alarm_age > 2 * failure.success_duration and 2 * self.successes_since_alarm < successes:
            # Good calls have had the time to end, so most of those in flight are not good ones.
            successes = self.successes_since_alarm
        elif _serves_some(failures, successes) and not self._has_waited(now):
            # Calls in flight were taken for successes, but they may be about to fail too.
            if self.score < 2 * self.limit:
                return None
            successes = min(successes, self.successes_since_alarm)
        evidence = share_failed(failures, failures + successes)
        if (recovery := self.recovery) and recovery.is_recent(now, self.failure_duration):
            # Under a quota, light traffic passes, or all calls do until the quota is used up.
            if recovery.probes_did_well or (recovery.was_brief and self.first_failure > LIMIT / 2):
                return Overload(evidence, admitted, admitted - failures, self.failure_duration)
            if not recovery.was_brief:
                return evidence
        # While failures are timing out, later calls may be succeeding.
        if _serves_some(failures, served := max(successes, self.successes_since_alarm)):
            return Overload(evidence, failures + served, served, self.failure_duration)
        return evidence

    def pressure(self, now: float) -> float:
        score = max(self.score, 1) - self.successes_since_failure if self.failures else 0
        return min(1.0, max(0, score) / self.limit)


def _serves_some(failures: int, successes: int) -> bool:
    return failures < FAILURES_PER_SUCCESS * successes
