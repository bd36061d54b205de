"""When an open circuit probes, and with how many calls."""

from tripwatch.core.backoff import Backoff, paced_wait
from tripwatch.core.phases import Closed, HalfOpen, Outage
from tripwatch.core.policy import Policy

LONGEST_EXTRA_WAIT = 60.0
BACKOFF_RESETS_AFTER = 3.0
IDLE_AFTER_WAIT = 1.0
IDLE_AFTER_BURST = 0.5
SHORTEST_STREAM_TRIAL = 2.0
# Under the default wait, probes may keep one caller in this many busy.
CALLERS_PER_PROBE = 3
# While probes hang, the next one waits this share of the time that they have covered. So recovery
# is seen within half the outage's length, and an hour leaves fewer than 30 of them hanging.
HUNG_PROBE_GROWTH = 0.45
SHORTEST_HUNG_INTERVAL, LONGEST_HUNG_INTERVAL = 2.0, 300.0


def has_free_slot(phase: HalfOpen, policy: Policy, now: float) -> bool:
    """Whether one more probe may go. Probes that are overdue lose their slots here."""
    held_for, max_unanswered = policy.probe_timeout, 2 * policy.probes_to_pass
    if policy.probes_take_turns:
        held_for = min(held_for, SHORTEST_HUNG_INTERVAL)
        # After idle time calls may come in bursts, and single probes would waste each burst.
        max_unanswered = policy.probes_to_pass if phase.idle_for >= IDLE_AFTER_WAIT else 1
    slots = phase.probe_slots
    while slots and now - (oldest := next(iter(slots))).started >= held_for:
        del slots[oldest]
    if phase.passed + len(slots) + len(phase.probing_streams) >= policy.probes_to_pass:
        return False
    outage = phase.outage
    return len(outage.probes) < max_unanswered or now >= _next_despite_hung_probes(policy, outage)


def _next_despite_hung_probes(policy: Policy, outage: Outage) -> float:
    starts = [probe.started for probe in outage.probes]
    covered, least = max(starts) - min(starts), SHORTEST_HUNG_INTERVAL
    if policy.open_for is None:
        least = max(least, _interval_for_callers(policy, outage))
        # The last probe was only slow, so that much time does not count as hanging.
        if policy.slow_after is None:
            covered -= outage.probe_took
    interval = max(least, HUNG_PROBE_GROWTH * covered)
    return max(starts) + min(interval, LONGEST_HUNG_INTERVAL)


def _interval_for_callers(policy: Policy, outage: Outage) -> float:
    """How far apart probes must begin, to leave most callers free."""
    probing = min(policy.probes or 1, outage.callers)
    return outage.probe_took * CALLERS_PER_PROBE * probing / outage.callers


def was_burst(phase: HalfOpen, policy: Policy, now: float) -> bool:
    """Whether the trip came from one burst of calls, which was over a limit and has ended.

    Calls under way at the trip went on to succeed, even after any failed probe, and after the wait
    no call came. Probing would reject most of the next burst, of which a part can be served again.
    """
    outage = phase.outage
    if outage.probes or outage.min_stream_time or not policy.probes_take_turns:
        return False
    is_idle = now - phase.last_call >= max(IDLE_AFTER_BURST, 4 * outage.call_gap(phase.last_call))
    return is_idle and outage.may_be_burst and outage.was_served


def min_stream_time(policy: Policy, broke_after: float) -> float:
    """How long a stream must last to pass a probe, when the last one broke after an item."""
    return min(max(2 * broke_after, SHORTEST_STREAM_TRIAL), policy.probe_timeout)


def backoff_continues(policy: Policy, closed: Closed, now: float) -> bool:
    """Whether a trip now carries on from the last outage's wait."""
    if policy.open_for is None:
        within = BACKOFF_RESETS_AFTER
    elif isinstance(policy.open_for, Backoff):
        within = 2 * policy.open_for.limit
    else:
        return False
    return closed.after_outage and now - closed.since <= within


def wait(policy: Policy, outage: Outage, now: float, rounds: int, retry_after_hint: float) -> float:
    """How long to stay open, after `rounds` failed rounds of probing."""
    open_for, call_gap, took = policy.open_for, outage.call_gap(now), outage.probe_took
    if open_for is None:
        usual, rest = paced_wait(rounds, call_gap), _interval_for_callers(policy, outage) - took
    elif isinstance(open_for, Backoff):
        usual, rest = open_for.wait(rounds, call_gap), 2 * took
    else:
        usual, rest = open_for, 0.0
    # The hint comes last, so that a NaN loses the comparison.
    return max(usual, min(rest, LONGEST_EXTRA_WAIT), min(retry_after_hint, LONGEST_EXTRA_WAIT))
