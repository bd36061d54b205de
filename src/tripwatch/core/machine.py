"""What calls and time do to a circuit. The changes of state themselves are in `transitions.py`.

Invariants:

1. A failure moves only the phase that admitted it, and does so once. So does a success, except
   that it withdraws a trip for silence.
2. A success never opens a circuit.
3. A probe is admitted only while those that passed or hold a slot are fewer than `probes`.
4. No slot is held past `probe_timeout`, so a healthy dependency always leads back to closed.
"""

import math
from collections.abc import Iterable

from tripwatch.core import hangs, probing
from tripwatch.core.adaptive import AdaptiveCounter
from tripwatch.core.counters import Evidence, Failure, Overload
from tripwatch.core.latency import LONG_WAIT, SAMPLES
from tripwatch.core.phases import (
    NOT_WAITING,
    CallRecord,
    Closed,
    Forced,
    HalfOpen,
    Open,
    Outage,
    outage_of,
)
from tripwatch.core.policy import Policy
from tripwatch.core.states import CLOSED, State
from tripwatch.core.transitions import Transitions


class Machine(Transitions):
    __slots__ = ()

    # What time does

    def advance(self, now: float, cause: CallRecord | None = None) -> None:
        if now >= self.next_due:
            self._count_overdue(now)
        phase = self.phase
        if type(phase) is Open:
            if now >= (due := phase.until + phase.probe_delay):
                half_open = HalfOpen(phase.outage, last_call=due, idle_for=now - due)
                self._move(half_open, now, "the wait has passed", cause)
                self.advance(now, cause)
        elif type(phase) is Closed:
            if phase.ramp and phase.ramp.is_over(now):
                phase.ramp = None
                self._enter(phase)
            if phase.throttling and phase.throttling.throttle.is_over(now):
                self._end_throttling(now, "no call needs rejecting", cause)
            if now >= phase.next_hang_check and (
                outage := hangs.check(phase, self.latency, self.policy, self.in_flight, now)
            ):
                self._trip(phase, now, outage, cause)
        elif type(phase) is HalfOpen:
            if probing.was_burst(phase, self.policy, now):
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

    # Answers

    def succeeded(self, call: CallRecord, now: float) -> None:
        self._answered(call, now, now - call.waiting_since)
        self._count_success(call, now)

    def left(self, stream: CallRecord, now: float) -> None:
        """Its caller wants no more items. If all callers do so, rules would see only failures."""
        self._count_success(stream, now)
        self.released(stream)

    def _count_success(self, call: CallRecord, now: float) -> None:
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
        if isinstance(phase, Closed):
            return
        phase.outage.was_served = True
        if call.phase is phase.outage.silent_phase:
            self.close(now, "a late answer came", call, with_ramp_up=True)

    def _pass_probe(self, phase: HalfOpen, call: CallRecord, now: float) -> None:
        phase.probing_streams.pop(call, None)
        phase.passed += 1
        phase.outage.passed += 1
        if phase is self.phase and phase.passed >= self.policy.probes_to_pass:
            self._recover(phase, now, call)

    # Calls that count as neither

    def ignored(self, call: CallRecord, now: float) -> None:
        phase = self.phase
        if type(phase) is Closed and call.phase is phase:
            phase.counter.ignored(call.number, phase.admitted)
            if phase.throttling:
                phase.throttling.throttle.ignored()
        elif type(phase) is HalfOpen and call in phase.probing_streams:
            # If every stream ends at its caller's timeout, none could pass in any other way.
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
        self,
        call: CallRecord,
        now: float,
        error_type: str | None = None,
        retry_after_hint: float = 0.0,
    ) -> None:
        """The call failed, or with no `error_type`, was slow."""
        self._free_slot(call)
        if type(self.phase) is Closed:
            hangs.note_failure(self.phase, self.latency, self.policy, call, now)
        self._count_against(call, now, error_type, retry_after_hint)

    def _count_against(
        self, call: CallRecord, now: float, error_type: str | None, retry_after_hint: float = 0.0
    ) -> None:
        self.watched.pop(call, None)
        phase, call.phase = call.phase, None
        if phase is not self.phase:
            return
        last = error_type or f"slower than {self.policy.slow_after:g} s"
        if type(phase) is HalfOpen:
            self._reopen(phase.outage, call, now, f"a probe failed: {last}", retry_after_hint)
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
                self._trip(phase, now, outage, call, retry_after_hint)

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

    # New settings, and forks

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


def _first(calls: Iterable[CallRecord]) -> CallRecord | None:
    # Calls are added without the lock. Unlike `next(iter(...))`, this lets no other thread run.
    for call in calls:
        return call
    return None
