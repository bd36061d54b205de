"""Every transition of a circuit.

    closed    -> open       the trip rule holds after a failure
    open      -> half-open  the wait has passed, seen at the next use: there are no timers
    half-open -> closed     `probes` probes pass
    half-open -> open       one probe fails or is overdue
    any       -> any        an operator or the fleet says so

Invariants:

1. A result moves only the phase that admitted it, and does so once.
2. A success never opens a circuit.
3. A probe is admitted only while those that passed or hold a slot are fewer than `probes`.
4. No slot is held past `probe_timeout`, so a healthy dependency always leads back to closed.
5. Each change replaces `phase` and is announced once, in order.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

from tripwatch.core.backoff import Backoff
from tripwatch.core.counters import OnFault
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
    Transition,
)
from tripwatch.core.policy import Policy
from tripwatch.core.ramp import Ramp
from tripwatch.core.states import CLOSED, Mode, State, StateChange

LONGEST_EXTRA_WAIT = 60.0
HUNG_PROBE_INTERVAL = 300.0


class Machine:
    __slots__ = (
        "announce",
        "at_rest",
        "failed_rounds",
        "name",
        "on_fault",
        "phase",
        "policy",
        "unwatched",
        "watched",
    )

    phase: Phase
    unwatched: Closed | None
    """The phase, while `admit` would do no more than note it on the call."""
    at_rest: bool
    """Whether `succeeded` would change nothing."""

    def __init__(
        self,
        name: str,
        policy: Policy,
        now: float,
        announce: Callable[[Transition], None],
        on_fault: OnFault,
    ) -> None:
        self.name, self.policy = name, policy
        self.announce, self.on_fault = announce, on_fault
        self.failed_rounds = 0
        # Calls that may yet become overdue, oldest first.
        self.watched: OrderedDict[CallRecord, None] = OrderedDict()
        self._enter(Closed(policy.trip.start(now, on_fault), now))

    # What time does

    def advance(self, now: float, cause: CallRecord | None = None) -> None:
        while self.watched and self.is_slow(oldest := next(iter(self.watched)), now):
            self._count_against(oldest, now, None)
        phase = self.phase
        if isinstance(phase, Open):
            if now >= (due := phase.until + phase.standby):
                self._move(HalfOpen(phase.outage, due), now, "the wait has passed", cause)
        elif isinstance(phase, Closed):
            if phase.ramp and phase.ramp.is_over(now):
                phase.ramp = None
                self._enter(phase)
        elif isinstance(phase, Forced) and phase.until is not None and now >= phase.until:
            self.close(
                now, "the forced state expired", cause, with_ramp_up=phase.state is State.OPEN
            )

    # What calls do

    def admit(self, call: CallRecord, now: float) -> str | None:
        """Let the call in, or say why not. Call `advance` first."""
        phase = self.phase
        if type(phase) is Closed:
            if phase.ramp and not phase.ramp.admits(now):
                return f"ramping up, admitting {phase.ramp.share(now):.0%} of calls"
            phase.counter.admitted(now)
        elif type(phase) is HalfOpen and self._has_free_slot(phase, now):
            phase.probe_slots[call] = phase.outage.probes[call] = None
            phase.outage.probed += 1
            phase.last_call = now
        elif phase.state is CLOSED:
            return None
        else:
            phase.outage.rejected += 1
            return phase.outage.reason
        call.phase = phase
        if self.policy.slow_after is not None:
            self.watched[call] = None
        return None

    def pause(self, call: CallRecord) -> None:
        """The call waits on its own side, so it cannot become overdue."""
        call.waiting_since = NOT_WAITING
        self.watched.pop(call, None)

    def resume(self, call: CallRecord, now: float) -> None:
        """The call waits for the dependency, and that wait is timed from now."""
        self.pause(call)
        if call.first_item_after is None:
            call.waiting_since = now
            if call.phase is self.phase and self.policy.slow_after is not None:
                self.watched[call] = None

    def _has_free_slot(self, phase: HalfOpen, now: float) -> bool:
        policy = self.policy
        while phase.probe_slots:
            oldest = next(iter(phase.probe_slots))
            if now - oldest.started < policy.probe_timeout:
                break
            del phase.probe_slots[oldest]
        if phase.passed + len(phase.probe_slots) >= policy.probes:
            return False
        unanswered = phase.outage.probes
        if len(unanswered) < 2 * policy.probes:
            return True
        return now - max(probe.started for probe in unanswered) >= HUNG_PROBE_INTERVAL

    def succeeded(self, call: CallRecord, now: float) -> None:
        phase = call.phase
        self.released(call)
        if phase is not self.phase:
            return
        if isinstance(phase, Closed):
            phase.counter.succeeded(now)
            self.at_rest = phase is self.unwatched and phase.counter.is_at_rest()
        elif call.first_item_after is None:
            self._pass_probe(call, now)

    def delivered(self, call: CallRecord, now: float) -> None:
        """A stream's first item came. That passes a probe, but feeds no rule."""
        call.first_item_after = self.waited(call, now)
        call.waiting_since = NOT_WAITING
        if self.is_slow(call, now):
            self.failed(call, now)
            return
        self.released(call)
        if call.phase is self.phase:
            self._pass_probe(call, now)

    def _pass_probe(self, call: CallRecord, now: float) -> None:
        phase = self.phase
        if isinstance(phase, HalfOpen):
            phase.passed += 1
            if phase.passed >= self.policy.probes:
                self._recover(phase, now, call)

    def _recover(self, phase: HalfOpen, now: float, cause: CallRecord | None) -> None:
        reason = f"{phase.passed} probe{'s' * (phase.passed > 1)} passed"
        self._move(self._fresh(now, with_ramp_up=True), now, reason, cause)

    def failed(
        self, call: CallRecord, now: float, error_type: str | None = None, pushback: float = 0.0
    ) -> None:
        """The call failed, or with no `error_type`, was slow."""
        self.released(call)
        self._count_against(call, now, error_type, pushback)

    def _count_against(
        self, call: CallRecord, now: float, error_type: str | None, pushback: float = 0.0
    ) -> None:
        self.watched.pop(call, None)
        phase, call.phase = call.phase, None
        if phase is not self.phase:
            return
        last = error_type or f"slower than {self.policy.slow_after:g} s"
        if isinstance(phase, HalfOpen):
            self.failed_rounds += 1
            wait = self._wait(pushback, self.waited(call, now), phase.outage.call_gap(now))
            self._move(Open(phase.outage, now + wait), now, f"a probe failed: {last}", call)
        elif isinstance(phase, Closed):
            self.at_rest = False
            evidence = phase.counter.failed(now, self.is_slow(call, now))
            # A `When` predicate may have used the breaker meanwhile.
            if evidence and phase is self.phase:
                self._note_trip(phase, now)
                outage = Outage(f"{evidence[0]}, last: {last}", error_type or "slow", now)
                opened = Open(outage, now + self._wait(pushback))
                self._move(opened, now, outage.reason, call, numbers=evidence[1])

    def released(self, call: CallRecord) -> None:
        """The call was answered, or counts as neither: it holds no slot and is not overdue."""
        self.watched.pop(call, None)
        phase = self.phase
        if isinstance(phase, HalfOpen):
            phase.probe_slots.pop(call, None)
        if not isinstance(phase, Closed):
            phase.outage.probes.pop(call, None)

    def still_hangs(self, probe: CallRecord) -> None:
        """A probe that was given up on runs on. It stays unanswered until it is `released`."""
        if not isinstance(self.phase, Closed):
            self.phase.outage.probes[probe] = None

    def waited(self, call: CallRecord, now: float) -> float:
        if call.first_item_after is not None:
            return call.first_item_after
        return max(0.0, now - call.waiting_since)

    def is_slow(self, call: CallRecord, now: float) -> bool:
        slow_after = self.policy.slow_after
        return slow_after is not None and self.waited(call, now) > slow_after

    # How long to wait

    def _note_trip(self, closed: Closed, now: float) -> None:
        open_for = self.policy.open_for
        is_relapse = (
            isinstance(open_for, Backoff)
            and closed.after_outage
            and now - closed.since <= 2 * open_for.limit
        )
        self.failed_rounds = self.failed_rounds + 1 if is_relapse else 0

    def _wait(self, pushback: float, probe_took: float = 0.0, call_gap: float = 0.0) -> float:
        wait = self.policy.open_for
        if isinstance(wait, Backoff):
            rest = min(2 * probe_took, LONGEST_EXTRA_WAIT)
            wait = max(wait.wait(self.failed_rounds, call_gap), rest)
        # The pushback comes last, so that a NaN loses the comparison.
        return max(wait, min(pushback, LONGEST_EXTRA_WAIT))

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

    def end_standby(self) -> None:
        """No other process has the turn to probe any more."""
        if isinstance(self.phase, Open):
            self.phase.standby = 0.0

    def adopt_failed_rounds(self, rounds: int) -> None:
        """The wait grows with the fleet's failed rounds, whichever process probed."""
        self.failed_rounds = rounds

    def reconfigure(self, now: float, policy: Policy, under_way: Iterable[CallRecord] = ()) -> None:
        old, self.policy = self.policy, policy
        phase = self.phase
        if policy.slow_after is None:
            self.watched.clear()
        elif old.slow_after is None:
            for call in sorted(under_way, key=lambda call: call.waiting_since):
                if call.phase is phase and call.waiting_since != NOT_WAITING:
                    self.watched[call] = None
        if isinstance(phase, Closed):
            if policy.trip != old.trip:
                phase.counter = policy.trip.start(now, self.on_fault)
            if policy.ramp_up is None:
                phase.ramp = None
            self._enter(phase)
        elif isinstance(phase, HalfOpen) and phase.passed >= policy.probes:
            self._recover(phase, now, None)

    def forget_calls(self) -> None:
        """After a fork: the calls under way are the parent's."""
        probes = () if isinstance(self.phase, Closed) else self.phase.outage.probes
        for call in (*self.watched, *probes):
            self.released(call)

    # The one place where the phase changes

    def _fresh(self, now: float, with_ramp_up: bool) -> Closed:
        ramp = Ramp(now, self.policy.ramp_up) if with_ramp_up and self.policy.ramp_up else None
        return Closed(self.policy.trip.start(now, self.on_fault), now, with_ramp_up, ramp)

    def _move(
        self, new: Phase, now: float, reason: str, cause: Cause = None, **details: Any
    ) -> None:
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
        self.announce(Transition(event, cause, None if isinstance(new, Closed) else new.outage))

    def _enter(self, phase: Phase) -> None:
        self.unwatched, self.at_rest = None, False
        self.phase = phase
        if isinstance(phase, Closed) and not (
            phase.ramp or phase.counter.hears_admissions or self.policy.slow_after
        ):
            self.unwatched = phase

    # Reading

    @property
    def mode(self) -> Mode:
        if isinstance(self.phase, Forced):
            return Mode.FORCED
        return Mode.SHADOW if self.policy.shadow else Mode.NORMAL
