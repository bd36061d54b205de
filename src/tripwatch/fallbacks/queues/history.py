"""Telling a bad stored call from an outage, by whether other calls succeed."""

import math

from tripwatch.breaker.guarded import GuardedFunction
from tripwatch.fallbacks.queues.record import DeferredCall

# The oldest call is tried this many times in a row, so that a short outage changes no order.
TRIES_BEFORE_SKIPPING = 3
# After this many failures in a row, each replay gives up on the function at its first failure.
LONGEST_STREAK = 32
# It gives up sooner once a failed call has succeeded: that looks like a rate limit, not bad calls.
SHORT_STREAK = 3
MAX_DOUBLINGS = 6
LONGEST_RETRY_AFTER = 600.0


class FailureHistory:
    """What replay has lately seen of one function and its breaker. It is kept in memory only."""

    def __init__(self, function: GuardedFunction, retry_wait: float, now: float) -> None:
        self.function, self._retry_wait = function, retry_wait
        self.streak = 0
        """How many replayed calls have failed since any call, live or replayed, last succeeded."""
        self.paused_until = -math.inf
        """The end of the wait that the dependency last asked for, as with `Retry-After`."""
        self.failed_responses = 0
        """Live calls that returned a 503 or the like, which the breaker took for successes."""
        self.slow_calls: set[str] = set()
        """The ids of the calls that replay has stopped waiting for, and that are still running."""
        self._successes, self._was_closed = self._count_successes(), True
        self._checked_at = self._failing_since = now
        self._succeeded_after = -math.inf

    def _count_successes(self) -> int:
        return self.function.count_successes() - self.failed_responses

    def check(self, now: float) -> None:
        """Take note of the calls that have succeeded since the last check."""
        successes, is_closed = self._count_successes(), self.function.is_closed()
        if successes > self._successes:
            self.streak, self._succeeded_after = 0, self._checked_at
        elif is_closed and not self._was_closed:  # An operator or the fleet closed it.
            self.streak = 0
        self._successes, self._was_closed, self._checked_at = successes, is_closed, now

    def failed(self, now: float, retry_after: float) -> None:
        """Successes during the failed call are skipped, since they may be its own earlier steps."""
        self._failing_since = self._failing_since if self.streak else now
        self.streak += 1
        self.paused_until = now + min(retry_after, LONGEST_RETRY_AFTER)
        self._successes, self._checked_at = self._count_successes(), now

    def is_bad_call(self, call: DeferredCall) -> bool:
        """Whether a call that has just failed again did so while other calls work.

        That needs a success between this call's two failures, which one outage cannot give. A rate
        limit can give it, so before a call is first blamed, no other may have failed since then.
        """
        return (
            call.not_before > 0
            and self._succeeded_after + self.backoff(call.failures) >= call.not_before
            and (self.streak == 0 or call.failures > 0)
        )

    def backoff(self, failures: int) -> float:
        """How long a call waits after it fails, given the failures that count against it."""
        return self._retry_wait * 2.0 ** min(failures - 1, MAX_DOUBLINGS) if failures else 0.0

    def is_too_soon(self, call: DeferredCall, now: float) -> bool:
        """Whether to leave a failed call alone for now. The pause grows with the outage."""
        failed_at = call.not_before - self.backoff(call.failures)
        shortest = self._retry_wait / 10
        pause = max((failed_at - self._failing_since) / 4, shortest)
        return call.not_before > 0 and now - failed_at < min(pause, shortest * 2**MAX_DOUBLINGS)
