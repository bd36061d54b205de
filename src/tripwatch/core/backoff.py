"""How long an open circuit waits before it probes."""

import math
import random
from dataclasses import dataclass

from tripwatch.core import checks
from tripwatch.core.checks import Duration

# Our own generator, so that an application's seeded sequence is left alone.
jitter_source = random.Random()

# Linear growth in calls balances probes wasted against good calls turned away after recovery.
CALLS_PER_ROUND = 3

SHORTEST_WAIT = 0.1
LONGEST_WAIT = 5.0
# In heavy traffic this keeps a minute's outage under 120 rounds of probing.
LEAST_GROWTH = 0.01
JITTER = 0.2


def paced_wait(failed_rounds: int, call_gap: float) -> float:
    """The default wait: long enough to reject two calls, then four, then six.

    An outage of n calls then costs a few times the square root of n, in failed probes and in good
    calls rejected after it has ended. `call_gap` is the mean time between calls.
    """
    wait = failed_rounds * max(2 * call_gap, LEAST_GROWTH)
    return min(max(wait, SHORTEST_WAIT), LONGEST_WAIT) * (1 - JITTER * jitter_source.random())


@dataclass(frozen=True, init=False)
class Backoff:
    """A wait that starts at `initial` and grows by `factor` each round, up to `limit`.

    `jitter` is the largest share taken off a wait at random, so that processes drift apart.

    Where calls are sparse, short waits would make a probe of nearly every one. With `stretch_to`,
    the nth wait is stretched, to at most that, so as to turn away about 3n calls.
    """

    initial: float
    factor: float
    limit: float
    jitter: float
    stretch_to: float | None

    def __init__(
        self,
        initial: Duration = 0.1,
        factor: float = 1.2,
        limit: Duration | None = None,
        jitter: float = 0.2,
        stretch_to: Duration | None = None,
    ) -> None:
        first = checks.seconds("initial", initial)
        longest = max(30 * first, 3.0) if limit is None else checks.seconds("limit", limit)
        if longest < first:
            raise ValueError(f"limit={limit!r} is below initial={initial!r}; raise the limit")
        if not 1 <= checks.number("factor", factor, "1 or more") < math.inf:
            raise ValueError(f"factor={factor!r} is out of range; give 1 or more, such as 2")
        jitter = checks.ratio("jitter", jitter, zero=True)
        if stretch_to is not None:
            stretch_to = checks.seconds("stretch_to", stretch_to)
        vars(self).update(
            initial=first, factor=float(factor), limit=longest, jitter=jitter, stretch_to=stretch_to
        )

    def wait(self, failed_rounds: int, call_gap: float = 0.0) -> float:
        """`call_gap` is the mean time between calls in this outage."""
        # Compared as logarithms, since the power overflows in a long outage.
        at_limit = failed_rounds * math.log(self.factor) >= math.log(self.limit / self.initial)
        wait = self.limit if at_limit else self.initial * self.factor**failed_rounds
        if self.stretch_to is not None:
            wait = max(wait, min(CALLS_PER_ROUND * failed_rounds * call_gap, self.stretch_to))
        return wait * (1 - self.jitter * jitter_source.random())
