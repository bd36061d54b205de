"""Noticing that calls have stopped being answered, before any of them fails.

Idle streams and long polls are silent too. So waiting calls are not enough: new calls, which
begin well into the silence, must also go unanswered.

Nothing is recorded for a healthy call. The calls in flight are looked at only after
`WAITING_CALLS` have begun with no success, and then about once a second.
"""

import math
from collections.abc import Iterable

from tripwatch.core.adaptive import AdaptiveCounter
from tripwatch.core.latency import LONG_WAIT, LatencyAverage
from tripwatch.core.phases import NOT_WAITING, CallRecord, Closed, Outage, Silence
from tripwatch.core.policy import Policy

WAITING_CALLS = 12
NEW_CALLS = 3
NEW_CALLS_APART = 0.1
# A call that begins this soon after a hang has ended, and waits long too, is a long poll.
SOON_AFTER = 2.0


def check(
    phase: Closed, latency: LatencyAverage, policy: Policy, calls: Iterable[CallRecord], now: float
) -> Outage | None:
    """The outage that the calls in flight prove, if any. It also plans the next check."""
    if latency.unanswered < WAITING_CALLS:
        return None
    # A call that begins from now on must wait at least this long before it counts.
    phase.next_hang_check = now + LONG_WAIT
    if (silence := _silence(phase, latency)) is None:
        return None
    began, proved_at = find_hang(silence, calls, now, latency.hang_time(now, policy.slow_after))
    if now < proved_at:
        phase.next_hang_check = min(phase.next_hang_check, proved_at)
        return None
    length = round(now - began, 1)
    words, numbers = f"no call was answered for {length:g} s", {"unanswered_for": length}
    return Outage(words, "unanswered", now, numbers=numbers, silent_phase=phase)


def note_failure(
    phase: Closed, latency: LatencyAverage, policy: Policy, call: CallRecord, now: float
) -> None:
    """A quick failure is an answer, but a call that timed out went unanswered."""
    if (silence := _silence(phase, latency)) is None or call.may_be_silent:
        return
    has_room = len(silence.timed_out) < WAITING_CALLS + silence.error_percent + NEW_CALLS
    began_by = now - latency.hang_time(now, policy.slow_after) / 2
    if has_room and silence.since < call.waiting_since <= began_by:
        silence.timed_out.append(call.waiting_since)


def _silence(phase: Closed, latency: LatencyAverage) -> Silence | None:
    """Only the default rule looks for hangs."""
    if not isinstance(phase.counter, AdaptiveCounter):
        return None
    since = max(latency.last_success, phase.since)
    if phase.silence is None or phase.silence.since != since:
        phase.silence = Silence(since, int(phase.counter.error_percent), [])
    return phase.silence


def find_hang(
    silence: Silence, in_flight: Iterable[CallRecord], now: float, hang_time: float
) -> tuple[float, float]:
    """When the first unanswered call began to wait, and when these calls will prove a hang.

    Both are infinite if the calls are too few, or if the silence is still far too short.
    """
    if now + LONG_WAIT < silence.since + hang_time:
        return math.inf, math.inf
    # The copy comes first, because other threads add calls without the lock.
    calls = [call for call in list(in_flight) if not call.may_be_silent]
    waits = [call.waiting_since for call in calls] + silence.timed_out
    waits = sorted(since for since in waits if silence.since < since < NOT_WAITING)
    # Where errors are common, a run of calls that will time out may be chance.
    needed = WAITING_CALLS + silence.error_percent
    if len(waits) >= needed:
        # A new call counts even while it waits on its own side, since hung calls soon fill a pool.
        earliest, found = waits[0] + hang_time / 2, 0
        for started in sorted([call.started for call in calls] + silence.timed_out):
            if started >= earliest:
                earliest, found = started + NEW_CALLS_APART, found + 1
                if found == NEW_CALLS:
                    return waits[0], max(started, waits[needed - 1]) + hang_time / 2
    return math.inf, math.inf
