"""The parts of `Adaptive` that do arithmetic, replaced by ones that say what they are told to.

Real scores and shares have no end of values. With these, the search tries every verdict at every
step, so what it shows of the machine holds whatever the real arithmetic decides.
"""

from tripwatch.core.adaptive import AdaptiveCounter
from tripwatch.core.counters import Evidence, Failure, OnFault, Overload
from tripwatch.core.rules import Adaptive

EVIDENCE: Evidence = "told to", {}
OVERLOAD = Overload(EVIDENCE, calls=3, successes=1, failure_duration=0)


def _nothing(*arguments: object) -> None:
    pass


class ScriptedAdaptive(Adaptive):
    def start(self, now: float, on_fault: OnFault) -> AdaptiveCounter:
        return ScriptedCounter()


class ScriptedCounter(AdaptiveCounter):
    verdict: Evidence | Overload | None = None
    succeeded = ignored = _nothing

    def failed(self, now: float, failure: Failure) -> Evidence | Overload | None:
        return self.verdict


class ScriptedThrottle:
    """It is over once time has passed."""

    verdict: Evidence | None = None
    rejects = False
    succeeded = ignored = _nothing

    def __init__(self, now: float) -> None:
        self.since = now

    def is_over(self, now: float) -> bool:
        return now > self.since

    def admits(self, now: float) -> bool:
        return not self.rejects

    def failed(self, now: float, number: int) -> Evidence | None:
        return self.verdict
