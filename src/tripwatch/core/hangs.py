"""Noticing that calls have stopped being answered, before any of them fails.

Idle streams and long polls are silent too. So waiting calls are not enough: new calls, which
begin well into the silence, must also go unanswered.

Nothing is recorded for a healthy call. The calls in flight are looked at only after
`WAITING_CALLS` have begun with no success, and then about once a second.
"""

import math
from collections.abc import Iterable

from tripwatch.core.latency import LONG_WAIT
from tripwatch.core.phases import NOT_WAITING, CallRecord, Silence

WAITING_CALLS = 12
NEW_CALLS = 3
NEW_CALLS_APART = 0.1
# A call that begins this soon after a hang has ended, and waits long too, is a long poll.
SOON_AFTER = 2.0


def note_failure(silence: Silence, call: CallRecord, now: float, hang_time: float) -> None:
    """A quick failure is an answer, but a call that timed out went unanswered."""
    timed_out = silence.since < call.waiting_since <= now - hang_time / 2
    has_room = len(silence.timed_out) < WAITING_CALLS + silence.error_percent + NEW_CALLS
    if timed_out and has_room and not call.may_be_silent:
        silence.timed_out.append(call.waiting_since)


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
