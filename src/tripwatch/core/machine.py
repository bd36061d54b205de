"""Every transition of a circuit.

    closed    -> open       the trip rule holds after a failure, or no call is answered
    open      -> half-open  the wait has passed, seen at the next use: there are no timers
    half-open -> closed     `probes` probes pass
    half-open -> open       one probe fails or is overdue
    half-open -> closed     the trip came from one burst, which was partly served and has ended
    either    -> closed     a call that was thought to hang succeeds
    any       -> any        an operator or the fleet says so

Throttling is part of a closed phase, and has a start and an end of its own.

Invariants:

1. A failure moves only the phase that admitted it, and does so once. So does a success, except
   that it withdraws a trip for silence.
2. A success never opens a circuit.
3. A probe is admitted only while those that passed or hold a slot are fewer than `probes`.
4. No slot is held past `probe_timeout`, so a healthy dependency always leads back to closed.
5. Each change replaces `phase` and is announced once, in order.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable
from typing import Any

from tripwatch.core import hangs, probing
from tripwatch.core.adaptive import AdaptiveCounter, Recovery
from tripwatch.core.counters import Evidence, Failure, OnFault, Overload
from tripwatch.core.latency import LONG_WAIT, SAMPLES, LatencyAverage
from tripwatch.core.phases import (
    NOT_WAITING,
    CallRecord,
    Cause,
    Closed,
    Forced,
    HalfOpen,
    Open,
    Outage,
    Phase,
    RemoteOrigin,
    Silence,
    Throttling,
    Transition,
    outage_of,
)
from tripwatch.core.policy import Policy
from tripwatch.core.ramp import Ramp
from tripwatch.core.states import CLOSED, Mode, State, StateChange
from tripwatch.core.throttle import Throttle


class Machine:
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
    """Whether a success with no `LONG_WAIT` would only move a latency average that is complete."""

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

    # What time does

    def advance(self, now: float, cause: CallRecord | None = None) -> None:
        if now >= self.next_due:
            self._count_overdue(now)
        phase = self.phase
        if type(phase) is Open:
            if now >= (due := phase.until + phase.standby):
                half_open = HalfOpen(phase.outage, last_call=due, idle_for=now - due)
                self._move(half_open, now, "the wait has passed", cause)
                self.advance(now, cause)
        elif type(phase) is Closed:
            if phase.ramp and phase.ramp.is_over(now):
                phase.ramp = None
                self._enter(phase)
            if phase.throttling and phase.throttling.throttle.is_over(now):
                self._end_throttling(now, "no call needs rejecting", cause)
            if now >= phase.next_hang_check:
                self._check_for_hang(phase, now, cause)
        elif type(phase) is HalfOpen:
            if probing.was_burst(phase, self.policy, self.latency.last_success, now):
                self._recover(phase, now, cause, "a burst has ended, and part of it was served")
            for stream in list(phase.probing_streams):
                if now - stream.started >= phase.outage.min_stream_time:
                    self._pass_probe(phase, stream, now)
        elif isinstance(phase, Forced) and phase.until is not None and now >= phase.until:
            self.close(
                now, "the forced state expired", cause, with_ramp_up=phase.state is State.OPEN
            )

    def _count_overdue(self, now: float) -> None:
        while (oldest := _first(self.watched)) and self.is_slow(oldest, now):
            self._count_against(oldest, now, None)
        since = min(oldest.waiting_since, now) if oldest else now
        self.next_due = since + (self.policy.slow_after or math.inf)

    def _check_for_hang(self, phase: Closed, now: float, cause: CallRecord | None) -> None:
        if self.latency.unanswered < hangs.WAITING_CALLS:
            return
        # A call that begins from now on must wait at least this long before it counts.
        phase.next_hang_check = now + LONG_WAIT
        if (silence := self._silence(phase)) is None:
            return
        began, proved_at = hangs.find_hang(silence, self.in_flight, now, self._hang_time(now))
        phase.next_hang_check = min(phase.next_hang_check, proved_at)
        if now >= proved_at:
            length = round(now - began, 1)
            words, numbers = f"no call was answered for {length:g} s", {"unanswered_for": length}
            outage = Outage(words, "unanswered", now, numbers=numbers, unanswered=phase)
            self._trip(phase, now, outage, cause)

    def _silence(self, phase: Closed) -> Silence | None:
        """Only the default rule looks for hangs."""
        if not isinstance(phase.counter, AdaptiveCounter):
            return None
        since = max(self.latency.last_success, phase.since)
        if phase.silence is None or phase.silence.since != since:
            phase.silence = Silence(since, int(phase.counter.error_percent), [])
        return phase.silence

    def _hang_time(self, now: float) -> float:
        return max(self.latency.hang_time(now), self.policy.slow_after or 0.0)

    # Admission

    def admit(self, call: CallRecord, now: float) -> str | None:
        """Let the call in, or say why not. Call `advance` first."""
        phase = self.phase
        if type(phase) is Closed:
            if phase.ramp and not phase.ramp.admits(now):
                return f"ramping up, admitting {phase.ramp.share(now):.0%} of calls"
            if phase.throttling and not phase.throttling.throttle.admits(now):
                return phase.throttling.outage.reject()
            call.number = phase.admitted = phase.admitted + 1
            self.latency.unanswered += 1
            phase.counter.admitted(now)
        elif type(phase) is HalfOpen and probing.has_free_slot(phase, self.policy, now):
            phase.probe_slots[call] = phase.outage.probes[call] = None
            phase.outage.other_calls += 1
            phase.last_call = now
        elif phase.state is CLOSED:
            return None
        else:
            return phase.outage.reject()
        call.phase = phase
        if self.policy.slow_after is not None:
            self.watched[call] = None
        return None

    # Calls that wait

    def unwatch(self, call: CallRecord) -> None:
        """The call cannot become overdue."""
        self.watched.pop(call, None)

    def watch(self, call: CallRecord) -> None:
        """The call has just begun to wait again, so it is the last that can become overdue."""
        self.watched.pop(call, None)
        if call.phase is self.phase and self.policy.slow_after is not None:
            self.watched[call] = None

    def waited(self, call: CallRecord, now: float) -> float:
        if call.first_item_after is not None:
            return call.first_item_after
        return now - call.waiting_since if now > call.waiting_since else 0.0

    def is_slow(self, call: CallRecord, now: float) -> bool:
        slow_after = self.policy.slow_after
        return slow_after is not None and self.waited(call, now) > slow_after

    # Answers

    def succeeded(self, call: CallRecord, now: float) -> None:
        self._answered(call, now, now - call.waiting_since)
        phase = self.phase
        if call.phase is not phase:
            if self.policy.shadow and type(phase) is Closed and phase.throttling:
                phase.throttling.throttle.succeeded_in_shadow()
        elif type(phase) is Closed:
            phase.counter.succeeded(now, call.number)
            if phase.throttling:
                phase.throttling.throttle.succeeded()
            self.ignores_successes = (
                phase is self.unrestricted
                and phase.counter.ignores_successes()
                and self.latency.samples == SAMPLES
            )
        elif type(phase) is HalfOpen and (
            call.first_item_after is None or call in phase.probing_streams
        ):
            self._pass_probe(phase, call, now)

    def first_item(self, call: CallRecord, now: float) -> None:
        """A stream's first item came. That feeds no rule, but it can pass a probe."""
        waited, slow_after = now - call.waiting_since, self.policy.slow_after
        call.first_item_after, call.waiting_since = waited if waited > 0.0 else 0.0, NOT_WAITING
        if slow_after is not None and waited > slow_after:
            self.failed(call, now)
            return
        if slow_after is not None or waited > LONG_WAIT or not self.unrestricted:
            self._answered(call, now, waited)
        self.latency.succeeded(now, waited)
        phase = self.phase
        if call.phase is phase and type(phase) is HalfOpen:
            if phase.outage.min_stream_time:
                phase.probing_streams[call] = None
            else:
                self._pass_probe(phase, call, now)

    def _answered(self, call: CallRecord, now: float, waited: float) -> None:
        self._free_slot(call)
        phase = self.phase
        if type(call.phase) is not Closed:
            return
        if waited > LONG_WAIT:
            if call.phase is phase:
                self.latency.ended_silence(now, waited)
            # After a real hang, new calls are quick again.
            if call.phase.after_hang and call.started - call.phase.since < hangs.SOON_AFTER:
                self.latency.long_poll = max(self.latency.long_poll, waited)
        if not isinstance(phase, Closed) and call.phase is phase.outage.unanswered:
            self.close(now, "a late answer came", call, with_ramp_up=True)

    def _pass_probe(self, phase: HalfOpen, call: CallRecord, now: float) -> None:
        phase.probing_streams.pop(call, None)
        phase.passed += 1
        phase.outage.passed += 1
        if phase is self.phase and phase.passed >= self.policy.probes_to_pass:
            self._recover(phase, now, call)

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

    # Calls that count as neither

    def ignored(self, call: CallRecord, now: float) -> None:
        phase = self.phase
        if type(phase) is Closed and call.phase is phase:
            phase.counter.ignored(call.number, phase.admitted)
            if phase.throttling:
                phase.throttling.throttle.ignored()
        elif type(phase) is HalfOpen and call in phase.probing_streams:
            # If every consumer leaves early, no stream could pass in any other way.
            self._pass_probe(phase, call, now)
        self.released(call)

    def released(self, call: CallRecord) -> None:
        """The call is gone, so it holds no slot and waits for nothing."""
        self._free_slot(call)
        if type(self.phase) is HalfOpen:
            self.phase.probing_streams.pop(call, None)

    def _free_slot(self, call: CallRecord) -> None:
        self.watched.pop(call, None)
        phase = self.phase
        if type(phase) is HalfOpen:
            phase.probe_slots.pop(call, None)
        if not isinstance(phase, Closed):
            phase.outage.probes.pop(call, None)

    def mark_still_running(self, probe: CallRecord) -> None:
        """A probe that was given up on runs on. It stays unanswered until it is `released`."""
        if not isinstance(self.phase, Closed):
            self.phase.outage.probes[probe] = None

    # Failures

    def failed(
        self, call: CallRecord, now: float, error_type: str | None = None, pushback: float = 0.0
    ) -> None:
        """The call failed, or with no `error_type`, was slow."""
        self._free_slot(call)
        if type(self.phase) is Closed and (silence := self._silence(self.phase)):
            hangs.note_failure(silence, call, now, self._hang_time(now))
        self._count_against(call, now, error_type, pushback)

    def _count_against(
        self, call: CallRecord, now: float, error_type: str | None, pushback: float = 0.0
    ) -> None:
        self.watched.pop(call, None)
        phase, call.phase = call.phase, None
        if phase is not self.phase:
            return
        last = error_type or f"slower than {self.policy.slow_after:g} s"
        if type(phase) is HalfOpen:
            self._reopen(phase.outage, call, now, f"a probe failed: {last}", pushback)
        elif type(phase) is Closed:
            verdict = self._judge(phase, call, now, error_type or "slow")
            # A `When` predicate may have used the breaker meanwhile.
            if not verdict or phase is not self.phase:
                return
            words, numbers = verdict.evidence if isinstance(verdict, Overload) else verdict
            outage = Outage(f"{words}, last: {last}", phase.causes.leader, now, numbers=numbers)
            if isinstance(verdict, Overload):
                self._start_throttling(phase, now, verdict, outage, call)
            else:
                outage.min_stream_time = self._min_stream_time(call, now)
                outage.may_be_burst = isinstance(phase.counter, AdaptiveCounter)
                self._trip(phase, now, outage, call, pushback)

    def _judge(
        self, phase: Closed, call: CallRecord, now: float, cause: str
    ) -> Evidence | Overload | None:
        self.ignores_successes = False
        if not phase.throttling and not phase.counter.pressure(now):
            phase.causes.clear()
        phase.causes.add(cause)
        if phase.throttling:
            return phase.throttling.throttle.failed(now, call.number)
        failure = Failure(
            call.number,
            phase.admitted,
            took=now - call.started,
            slow=self.is_slow(call, now),
            others_in_flight=len(self.in_flight),
            success_duration=self.latency.average if self.latency.samples else math.inf,
        )
        return phase.counter.failed(now, failure)

    def _trip(
        self, closed: Closed, now: float, outage: Outage, cause: Cause, pushback: float = 0.0
    ) -> None:
        self._note_trip(closed, now)
        outage.callers = len(self.in_flight) + 1
        wait = probing.wait(self.policy, outage, now, self.failed_rounds, pushback)
        self._move(Open(outage, now + wait), now, outage.reason, cause, numbers=outage.numbers)

    def _note_trip(self, closed: Closed, now: float) -> None:
        continues = probing.backoff_continues(self.policy, closed, now)
        self.failed_rounds = self.failed_rounds + 1 if continues else 0

    def _reopen(
        self, outage: Outage, probe: CallRecord, now: float, reason: str, pushback: float
    ) -> None:
        self.failed_rounds += 1
        outage.failed += 1
        outage.failed_until, outage.probe_took = probe.started, self.waited(probe, now)
        outage.min_stream_time = self._min_stream_time(probe, now)
        wait = probing.wait(self.policy, outage, now, self.failed_rounds, pushback)
        self._move(Open(outage, now + wait), now, reason, probe)

    def _min_stream_time(self, failed: CallRecord, now: float) -> float:
        broke = failed.first_item_after is not None and not self.is_slow(failed, now)
        return probing.min_stream_time(self.policy, now - failed.started) if broke else 0.0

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
        self, now: float, wait: float, reason: str, remote: RemoteOrigin, standby: float = 0.0
    ) -> None:
        """The fleet says not to probe for `wait` seconds. A forced state stands."""
        phase = self.phase
        if isinstance(phase, Open):
            phase.until, phase.standby = now + wait, standby
        elif isinstance(phase, HalfOpen):
            self._move(Open(phase.outage, now + wait, standby), now, reason, remote)
        elif isinstance(phase, Closed):
            self._note_trip(phase, now)
            outage = Outage(reason, remote.source, now)
            self._move(Open(outage, now + wait, standby), now, reason, remote)

    def cancel_probe_delay(self) -> None:
        """No other process has the turn to probe any more."""
        if isinstance(self.phase, Open):
            self.phase.standby = 0.0

    def adopt_failed_rounds(self, rounds: int) -> None:
        """The wait grows with the fleet's failed rounds, whichever process probed."""
        if rounds > self.failed_rounds and not isinstance(self.phase, Closed):
            self.phase.outage.may_be_burst = False
        self.failed_rounds = rounds

    def reconfigure(self, now: float, policy: Policy) -> None:
        old, self.policy, self.next_due = self.policy, policy, now
        phase = self.phase
        if policy.shadow != old.shadow and (outage := outage_of(phase)):
            # Calls that would have been rejected must not be added to calls that were.
            outage.restart_rejected()
        if policy.slow_after is None:
            self.watched.clear()
        elif old.slow_after is None:
            for call in sorted(self.in_flight, key=lambda call: call.waiting_since):
                if call.phase is phase and call.waiting_since != NOT_WAITING:
                    self.watched[call] = None
        if isinstance(phase, Closed):
            if policy.trip != old.trip:
                self._end_throttling(now, "the trip rule was changed", None)
                phase.counter = policy.trip.start(now, self.on_fault)
            if policy.ramp_up is None:
                phase.ramp = None
            self._enter(phase)
        elif isinstance(phase, HalfOpen) and phase.passed >= policy.probes_to_pass:
            self._recover(phase, now, None)

    def forget_calls(self) -> None:
        """After a fork: the calls under way, and the rejections so far, are the parent's."""
        phase = self.phase
        if outage := outage_of(phase):
            outage.restart_rejected()
        self.watched.clear()
        if isinstance(phase, Closed):
            phase.silence = None
        else:
            phase.outage.probes.clear()
        if isinstance(phase, HalfOpen):
            phase.probe_slots.clear()
            phase.probing_streams.clear()

    # The one place where the phase changes

    def _fresh(self, now: float, with_ramp_up: bool) -> Closed:
        ramp = Ramp(now, self.policy.ramp_up) if with_ramp_up and self.policy.ramp_up else None
        after_hang = bool((outage := outage_of(self.phase)) and outage.unanswered)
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


def _first(calls: Iterable[CallRecord]) -> CallRecord | None:
    # Calls are added without the lock. Unlike `next(iter(...))`, this lets no other thread run.
    for call in calls:
        return call
    return None
