"""Every transition of a circuit.

    closed    -> open       the trip rule holds after a failure, or no call is answered
    open      -> half-open  the wait has passed, seen at the next use: there are no timers
    half-open -> closed     `probes` probes pass
    half-open -> open       one probe fails or is overdue
    half-open -> closed     the trip came from one burst, which was partly served and has ended
    either    -> closed     a call that was thought to hang succeeds
    any       -> any        an operator or the fleet says so

Throttling is part of a closed phase, and has a start and an end of its own.
Each change replaces `phase` and is announced once, in order.
"""

from collections import OrderedDict
from collections.abc import Callable, Collection
from typing import Any

from tripwatch.core import probing
from tripwatch.core.adaptive import AdaptiveCounter, Recovery
from tripwatch.core.counters import OnFault, Overload
from tripwatch.core.latency import LatencyAverage
from tripwatch.core.phases import (
    CallRecord,
    Cause,
    Closed,
    Forced,
    HalfOpen,
    Open,
    Outage,
    Phase,
    RemoteOrigin,
    Throttling,
    Transition,
    outage_of,
)
from tripwatch.core.policy import Policy
from tripwatch.core.ramp import Ramp
from tripwatch.core.states import CLOSED, Mode, State, StateChange
from tripwatch.core.throttle import Throttle


class Transitions:
    """A circuit's data, and the changes of its phase. `Machine` says when each one happens."""

    __slots__ = (
        "announce",
        "failed_rounds",
        "ignores_successes",
        "in_flight",
        "latency",
        "name",
        "next_due",
        "on_fault",
        "phase",
        "policy",
        "unrestricted",
        "watched",
    )

    phase: Phase
    unrestricted: Closed | None
    """The phase, while it is closed and `admit` would only count and watch a call."""
    next_due: float
    """No call is overdue before this."""
    ignores_successes: bool
    """True while a success that took less than `LONG_WAIT` need only update the average."""

    def __init__(
        self,
        name: str,
        policy: Policy,
        now: float,
        announce: Callable[[Transition], None],
        on_fault: OnFault,
        in_flight: Collection[CallRecord] = (),
    ) -> None:
        self.name, self.policy = name, policy
        self.announce, self.on_fault, self.in_flight = announce, on_fault, in_flight
        self.failed_rounds, self.next_due = 0, now
        self.latency = LatencyAverage()
        # Calls that may yet become overdue, oldest first.
        self.watched: OrderedDict[CallRecord, None] = OrderedDict()
        self._enter(Closed(policy.trip.start(now, on_fault), now))

    # Opening and closing

    def _trip(
        self,
        closed: Closed,
        now: float,
        outage: Outage,
        cause: Cause,
        retry_after_hint: float = 0.0,
    ) -> None:
        self._note_trip(closed, now)
        outage.callers = len(self.in_flight) + 1
        wait = probing.wait(self.policy, outage, now, self.failed_rounds, retry_after_hint)
        self._move(Open(outage, now + wait), now, outage.reason, cause, numbers=outage.numbers)

    def _note_trip(self, closed: Closed, now: float) -> None:
        continues = probing.backoff_continues(self.policy, closed, now)
        self.failed_rounds = self.failed_rounds + 1 if continues else 0

    def _reopen(
        self, outage: Outage, probe: CallRecord, now: float, reason: str, retry_after_hint: float
    ) -> None:
        self.failed_rounds += 1
        outage.failed, outage.was_served = outage.failed + 1, False
        outage.failed_until, outage.probe_took = probe.started, probe.waited(now)
        outage.min_stream_time = self._min_stream_time(probe, now)
        wait = probing.wait(self.policy, outage, now, self.failed_rounds, retry_after_hint)
        self._move(Open(outage, now + wait), now, reason, probe)

    def _min_stream_time(self, failed: CallRecord, now: float) -> float:
        broke = failed.first_item_after is not None and not self.is_slow(failed, now)
        return probing.min_stream_time(self.policy, now - failed.started) if broke else 0.0

    def _recover(
        self, phase: HalfOpen, now: float, cause: CallRecord | None, reason: str = ""
    ) -> None:
        closed, outage = self._fresh(now, with_ramp_up=True), phase.outage
        if isinstance(closed.counter, AdaptiveCounter):
            closed.counter.recovery = Recovery(
                at=now,
                failed_for=outage.failed_until - outage.since,
                rejected=outage.rejected,
                probes_did_well=outage.passed > outage.failed or not outage.failed,
                success_duration=self.latency.average,
            )
        self._move(
            closed, now, reason or f"{phase.passed} probe{'s' * (phase.passed > 1)} passed", cause
        )

    # Throttling

    def _start_throttling(
        self, phase: Closed, now: float, overload: Overload, outage: Outage, cause: Cause
    ) -> None:
        outage.reason = f"throttling: {outage.reason}"
        throttle = Throttle(now, overload, self.latency.usual, phase.admitted)
        phase.throttling = Throttling(throttle, outage)
        phase.counter = self.policy.trip.start(now, self.on_fault)
        self._enter(phase)
        event = StateChange(
            self.name, CLOSED, CLOSED, outage.reason, self.mode, numbers=outage.numbers
        )
        self.announce(Transition(event, cause, outage, now, is_throttling=True))

    def _end_throttling(self, now: float, reason: str, cause: Cause) -> None:
        phase = self.phase
        if type(phase) is Closed and phase.throttling:
            rejected, phase.throttling = phase.throttling.outage.rejected, None
            self._enter(phase)
            event = StateChange(
                self.name, CLOSED, CLOSED, reason, self.mode, rejected_calls=rejected
            )
            self.announce(Transition(event, cause, None, now, is_throttling=True))

    # What operators and the fleet do

    def force(
        self,
        now: float,
        state: State,
        duration: float | None,
        reason: str,
        remote: RemoteOrigin | None = None,
    ) -> None:
        self.failed_rounds = 0
        until = None if duration is None else now + duration
        words = f"forced {state}: {reason}" if reason else f"forced {state}"
        rejected = 0 if isinstance(self.phase, Closed) else self.phase.outage.rejected
        self._move(Forced(state, Outage(words, "forced", now, rejected), until), now, words, remote)

    def close(
        self, now: float, reason: str, cause: Cause = None, *, with_ramp_up: bool = False
    ) -> None:
        """Close with empty counts, ending any forced state."""
        if isinstance(self.phase, Closed):
            self._end_throttling(now, reason, cause)
            self._enter(self._fresh(now, with_ramp_up=False))
        else:
            self._move(self._fresh(now, with_ramp_up), now, reason, cause)

    def hold_open(
        self, now: float, wait: float, reason: str, remote: RemoteOrigin, probe_delay: float = 0.0
    ) -> None:
        """The fleet says not to probe for `wait` seconds. A forced state stands."""
        phase = self.phase
        if isinstance(phase, Open):
            phase.until, phase.probe_delay = now + wait, probe_delay
        elif isinstance(phase, HalfOpen):
            self._move(Open(phase.outage, now + wait, probe_delay), now, reason, remote)
        elif isinstance(phase, Closed):
            self._note_trip(phase, now)
            outage = Outage(reason, remote.source, now)
            self._move(Open(outage, now + wait, probe_delay), now, reason, remote)

    def cancel_probe_delay(self) -> None:
        """No other process has the turn to probe any more."""
        if isinstance(self.phase, Open):
            self.phase.probe_delay = 0.0

    def adopt_failed_rounds(self, rounds: int) -> None:
        """The wait grows with the fleet's failed rounds, whichever process probed."""
        if rounds > self.failed_rounds and not isinstance(self.phase, Closed):
            self.phase.outage.was_served = False
        self.failed_rounds = rounds

    # The one place where the phase changes

    def _fresh(self, now: float, with_ramp_up: bool) -> Closed:
        ramp = Ramp(now, self.policy.ramp_up) if with_ramp_up and self.policy.ramp_up else None
        after_hang = bool((outage := outage_of(self.phase)) and outage.silent_phase)
        counter = self.policy.trip.start(now, self.on_fault)
        return Closed(counter, now, with_ramp_up, ramp, after_hang)

    def _move(
        self, new: Phase, now: float, reason: str, cause: Cause = None, **details: Any
    ) -> None:
        self._end_throttling(now, reason, cause)
        old = self.phase
        self._enter(new)
        self.watched.clear()
        until = new.until if isinstance(new, Open | Forced) else None
        event = StateChange(
            self.name,
            old.state,
            new.state,
            reason,
            mode=Mode.FORCED if isinstance(old, Forced) else self.mode,
            source=cause.source if isinstance(cause, RemoteOrigin) else "local",
            wait=None if until is None else until - now,
            rejected_calls=0 if isinstance(old, Closed) else old.outage.rejected,
            **details,
        )
        self.announce(Transition(event, cause, outage_of(new), now))

    def _enter(self, phase: Phase) -> None:
        self.unrestricted, self.ignores_successes = None, False
        self.phase = phase
        if isinstance(phase, Closed) and not (
            phase.ramp or phase.throttling or phase.counter.counts_admissions
        ):
            self.unrestricted = phase

    # Reading

    @property
    def mode(self) -> Mode:
        if isinstance(self.phase, Forced):
            return Mode.FORCED
        return Mode.SHADOW if self.policy.shadow else Mode.NORMAL

    def is_slow(self, call: CallRecord, now: float) -> bool:
        slow_after = self.policy.slow_after
        return slow_after is not None and call.waited(now) > slow_after
