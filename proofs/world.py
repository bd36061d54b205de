"""A real machine among a few callers: the steps that can happen next, and what must hold.

The world keeps its own record of who was admitted when, so no check trusts the machine's.
"""

import math
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest.mock import patch

from proofs.scripted import EVIDENCE, OVERLOAD, ScriptedAdaptive, ScriptedThrottle
from tripwatch.core import hangs, machine
from tripwatch.core.backoff import Backoff
from tripwatch.core.latency import SAMPLES
from tripwatch.core.phases import (
    CallRecord,
    Closed,
    Forced,
    HalfOpen,
    Open,
    RemoteOrigin,
    Transition,
)
from tripwatch.core.policy import Policy
from tripwatch.core.probing import LONGEST_HUNG_INTERVAL
from tripwatch.core.states import CLOSED, HALF_OPEN, OPEN, Mode, State

TICK = LONGEST_HUNG_INTERVAL
"""Time moves in these. No policy may tell a call aged two ticks from an older one."""
TICKS_TO_RECOVER = 12

Step = tuple[Any, ...]
"""The name of a method of `World`, and its arguments."""

OUTSIDE_STEPS: list[Step] = [
    ("tick",),
    ("look",),
    ("reset",),
    ("fork",),
    *(("force", state, duration) for state in (OPEN, CLOSED) for duration in (None, TICK)),
    ("fleet_opens", TICK, 0.0),
    ("fleet_opens", 0.0, TICK),
    ("fleet_closes",),
]


class Violation(Exception):
    """An invariant is broken."""


def require(holds: object, invariant: str) -> None:
    if not holds:
        raise Violation(invariant)


class Scenario(NamedTuple):
    name: str
    callers: int
    policies: tuple[Policy, ...]
    """The machine starts with the first, and may be reconfigured to any at any time."""


@dataclass
class Caller:
    ticket: CallRecord
    counts: bool
    """Admitted since the last change, and not yet held against the circuit."""
    probing: bool
    """An unanswered probe of this outage."""
    may_be_overdue: bool
    streaming: bool = False
    on_trial: bool = False
    """A probe that has given its first item, and must still show that it does not break."""
    thought_hung: bool = False
    """It was under way when silence opened the circuit."""
    abandoned: bool = False
    """A probe that timed out, but whose thread runs on."""

    def possible_results(self) -> list[str]:
        if self.abandoned:
            return ["ignore"]
        further = ["leave" if self.streaming else "deliver"] + ["abandon"] * self.probing
        return ["succeed", "fail", "ignore", *further]


class World:
    def __init__(self, policy: Policy) -> None:
        self.now = 0.0
        self.callers: list[Caller] = []
        self.state = CLOSED
        self.passed = 0
        self.served = False
        """Whether a call that is no probe has succeeded since the circuit last opened itself."""
        self.throttling = False
        self.idling_matters = policy.probes_take_turns
        self.machine = machine.Machine("explored", policy, self.now, self.hear, print)
        # Successes can be skipped only once the latency is known.
        self.machine.latency.samples = SAMPLES

    def steps(self, scenario: Scenario) -> list[Step]:
        steps = OUTSIDE_STEPS.copy()
        if len(self.callers) < scenario.callers:
            steps.append(("call",))
        for index, caller in enumerate(self.callers):
            steps += [(result, index) for result in caller.possible_results()]
        if isinstance(self.machine.policy.trip, ScriptedAdaptive):
            steps += self._adaptive_steps()
        others = (policy for policy in scenario.policies if policy != self.machine.policy)
        return steps + [("reconfigure", policy) for policy in others]

    def _adaptive_steps(self) -> Iterator[Step]:
        phase = self.machine.phase
        if isinstance(phase, Closed):
            for index in (n for n, caller in enumerate(self.callers) if caller.counts):
                yield "fail_and_open", index
                if not phase.throttling:
                    yield "fail_and_throttle", index
            if phase.throttling:
                yield ("throttled_call",)
            if any(caller.counts for caller in self.callers):
                yield ("find_hang",)

    def take(self, step: Step) -> None:
        getattr(self, step[0])(*step[1:])
        phase: Any = self.machine.phase
        throttles = isinstance(phase, Closed) and phase.throttling is not None
        require(self.throttling == throttles, "the start and end of throttling are announced")
        require(self.state is self.machine.phase.state, "every change is announced")
        waiting = {caller.ticket for caller in self.callers if not caller.streaming}
        require(all(map(waiting.issuperset, self._holders())), "an answered call holds nothing")
        # Callers are interchangeable, so worlds that differ only in their order are one.
        self.callers.sort(key=self._describe)

    def hear(self, change: Transition) -> None:
        event = change.event
        require(event.old is self.state, "changes are announced in order")
        if change.is_throttling:
            require(
                self.throttling == (change.outage is None), "throttling starts and ends in turn"
            )
            self.throttling = not self.throttling
            return
        require(not self.throttling, "throttling ends before the state changes")
        if event.reason.endswith(("probe passed", "probes passed")):
            enough = self.passed >= self.machine.policy.probes_to_pass
            require(enough, "closing takes enough probes")
        if event.reason.startswith("a burst"):
            is_probing = any(caller.probing for caller in self.callers)
            require(self.served and not is_probing, "only a served burst needs no probes")
        if event.is_trip or event.reason.startswith("a probe failed"):
            self.served = False
        is_for_silence = event.is_trip and change.outage and change.outage.cause == "unanswered"
        self.state, self.passed = event.new, 0
        for caller in self.callers:
            is_same_outage = event.new is not CLOSED and event.mode is not Mode.FORCED
            caller.thought_hung &= is_same_outage
            caller.thought_hung |= bool(is_for_silence) and caller.counts
            caller.counts = caller.may_be_overdue = caller.on_trial = False
            caller.probing &= is_same_outage

    # Time

    def tick(self) -> None:
        self.now += TICK

    def look(self) -> None:
        for caller in self.callers:
            if caller.may_be_overdue and self.machine.is_slow(caller.ticket, self.now):
                caller.counts = caller.may_be_overdue = False
            if caller.on_trial and self.now - caller.ticket.started >= self._min_stream_time():
                caller.on_trial, self.passed = False, self.passed + 1
        self.machine.advance(self.now)
        overdue = any(self.machine.is_slow(call, self.now) for call in self.machine.watched)
        require(not overdue, "an overdue call is counted at the next use")

    def _min_stream_time(self) -> float:
        phase = self.machine.phase
        return phase.outage.min_stream_time if isinstance(phase, Open | HalfOpen) else 0.0

    # Calls

    def call(self) -> bool:
        ticket = CallRecord()
        ticket.started, ticket.phase, ticket.first_item_after = self.now, None, None
        ticket.waiting_since, ticket.may_be_silent = self.now, False
        unrestricted = self.now < self.machine.next_due and self.machine.unrestricted
        before = unrestricted and self._circuit()
        self.look()
        admitted = self.machine.admit(ticket, self.now) is None
        if unrestricted:
            has_slow_after = self.machine.policy.slow_after is not None
            idle = (
                ticket.phase is unrestricted and (ticket in self.machine.watched) == has_slow_after
            )
            require(idle and before == self._circuit(), "a skipped admission does nothing")
        if not admitted:
            return False
        require(self.state is not OPEN, "an open circuit admits nothing")
        if self.state is HALF_OPEN:
            self._check_room_for_a_probe()
        counts = self.machine.mode is not Mode.FORCED
        timed = counts and self.machine.policy.slow_after is not None
        self.callers.append(Caller(ticket, counts, self.state is HALF_OPEN, timed))
        return True

    def _check_room_for_a_probe(self) -> None:
        policy = self.machine.policy
        ages = [(self.now - c.ticket.started, c.counts) for c in self.callers if c.probing]
        holding = sum(counts and age < policy.probe_timeout for age, counts in ages)
        holding += sum(caller.on_trial for caller in self.callers)
        require(self.passed + holding < policy.probes_to_pass, "probes stay within their limit")
        if len(ages) >= policy.probes_to_pass * (1 if policy.probes_take_turns else 2):
            require(min(ages)[0] > 0, "hung probes do not pile up")

    def succeed(self, index: int) -> None:
        if self.machine.is_slow(self.callers[index].ticket, self.now):
            return self.fail(index)
        caller, ignores_successes, was = (
            self.callers.pop(index),
            self.machine.ignores_successes,
            self.state,
        )
        self.passed += (caller.counts and caller.probing) or caller.on_trial
        unmoved = self._answer(caller, self.machine.succeeded)
        require(unmoved or not ignores_successes, "a skipped success does nothing")
        return require(self.state in (was, CLOSED), "a success never opens a circuit")

    def fail(self, index: int) -> None:
        caller, was = self.callers.pop(index), self.state
        self._settle(caller, self.machine.failed, self.now, "Boom")
        if caller.counts and was is HALF_OPEN:
            require(self.state is OPEN, "a failed probe reopens the circuit")

    def fail_and_open(self, index: int) -> None:
        phase: Any = self.machine.phase
        (phase.throttling.throttle if phase.throttling else phase.counter).verdict = EVIDENCE
        self.fail(index)
        require(self.state is OPEN, "a verdict opens the circuit")

    def fail_and_throttle(self, index: int) -> None:
        phase: Any = self.machine.phase
        phase.counter.verdict = OVERLOAD
        self.fail(index)
        require(self.throttling and self.state is CLOSED, "overload leaves the circuit closed")
        phase.throttling = phase.throttling._replace(throttle=ScriptedThrottle(self.now))

    def throttled_call(self) -> None:
        self.look()
        phase: Any = self.machine.phase
        if self.throttling:
            phase.throttling.throttle.rejects = True
            require(not self.call(), "no call gets past the throttle")
            phase.throttling.throttle.rejects = False

    def find_hang(self) -> None:
        phase: Any = self.machine.phase
        phase.next_hang_check, self.machine.latency.unanswered = self.now, hangs.WAITING_CALLS
        with patch.object(hangs, "find_hang", lambda *_: (self.now, self.now)):
            self.look()
        require(self.state is OPEN, "silence opens the circuit")

    def abandon(self, index: int) -> None:
        ticket = self.callers[index].ticket
        self.fail(index)
        self.machine.mark_still_running(ticket)
        self.callers.append(
            Caller(ticket, counts=False, probing=True, may_be_overdue=False, abandoned=True)
        )

    def ignore(self, index: int) -> None:
        caller = self.callers.pop(index)
        self.passed += (on_trial := caller.on_trial)
        unmoved = self._settle(caller, self.machine.ignored, self.now)
        require(unmoved or on_trial, "an ignored call moves nothing")

    def leave(self, index: int) -> None:
        caller, was = self.callers.pop(index), self.state
        self.passed += caller.on_trial
        self._settle(caller, self.machine.left, self.now)
        require(self.state in (was, CLOSED), "leaving a stream never opens a circuit")

    def deliver(self, index: int) -> None:
        caller = self.callers[index]
        late = self.machine.is_slow(caller.ticket, self.now)
        if late:
            self._settle(caller, self.machine.first_item, self.now)
            caller.counts = caller.thought_hung = False
        else:
            is_probe = caller.counts and caller.probing
            caller.on_trial = is_probe and self._min_stream_time() > 0
            self.passed += is_probe and not caller.on_trial
            self._answer(caller, self.machine.first_item)
        caller.streaming, caller.probing, caller.may_be_overdue = True, False, False

    def _answer(self, caller: Caller, tell: Any) -> bool:
        self.served |= not caller.probing
        if not caller.thought_hung:
            return self._settle(caller, tell, self.now)
        tell(caller.ticket, self.now)
        require(self.state is CLOSED, "a late answer withdraws a trip for silence")
        return False

    def _settle(self, caller: Caller, tell: Any, *arguments: object) -> bool:
        """Tell the machine, and say whether the circuit and the other calls are as they were."""
        counted, phase = caller.counts, self.machine.phase
        before = self._circuit(), [held - {caller.ticket} for held in self._held()]
        tell(caller.ticket, *arguments)
        unmoved = phase is self.machine.phase and before == (self._circuit(), self._held())
        require(counted or unmoved, "a stale result moves nothing")
        return unmoved

    # Operators, the fleet and the operating system

    def force(self, state: State, duration: float | None) -> None:
        self.look()
        # The fleet's orders always expire.
        self.machine.force(self.now, state, duration, "", RemoteOrigin() if duration else None)

    def reset(self) -> None:
        self.look()
        self.machine.close(self.now, "reset")
        for caller in self.callers:
            caller.counts = False

    def fleet_opens(self, wait: float, probe_delay: float) -> None:
        self.look()
        phase = self.machine.phase
        self.machine.hold_open(self.now, wait, "down elsewhere", RemoteOrigin(), probe_delay)
        stands = self.machine.phase is phase if type(phase) is Forced else self.state is OPEN
        require(stands, "news of an outage opens any circuit that is not forced")

    def fleet_closes(self) -> None:
        self.look()
        if isinstance(self.machine.phase, Open | HalfOpen):
            self.machine.close(self.now, "up elsewhere", RemoteOrigin(), with_ramp_up=True)

    def reconfigure(self, policy: Policy) -> None:
        self.look()
        self.machine.in_flight = [caller.ticket for caller in self.callers]
        self.machine.reconfigure(self.now, policy)
        self.machine.in_flight = ()
        for caller in self.callers:
            waiting = caller.may_be_overdue or (caller.counts and not caller.streaming)
            caller.may_be_overdue = waiting and policy.slow_after is not None

    def fork(self) -> None:
        self.machine.forget_calls()
        self.callers.clear()

    def recover(self) -> int:
        """The ticks until the circuit is closed for good, if every new call succeeds.

        Calls under way never answer. Their answers are steps, so they are explored too.
        """
        if isinstance(phase := self.machine.phase, Forced) and phase.until is None:
            self.reset()
        for ticks in range(TICKS_TO_RECOVER):
            for _ in range(self.machine.policy.probes_to_pass):
                if self.call():
                    self.succeed(-1)
            phase = self.machine.phase
            if isinstance(phase, Closed) and not (
                phase.ramp or self.throttling or self.machine.watched
            ):
                return ticks
            self.tick()
        raise Violation("a healthy dependency leads back to closed")

    # Telling worlds apart. Times are relative and capped, so there are finitely many.

    def fingerprint(self) -> Hashable:
        phase, burst = self.machine.phase, None
        if isinstance(phase, Open | HalfOpen) and self.idling_matters and phase.outage.may_be_burst:
            burst = phase.outage.was_served
        return self._circuit(), burst, self.state, self.passed, *map(self._describe, self.callers)

    def _circuit(self) -> tuple[object, ...]:
        real, now = self.machine, self.now
        phase, policy = real.phase, real.policy
        # One failed round takes the explored backoff to its limit.
        backoff = policy.open_for if isinstance(policy.open_for, Backoff) else None
        own: Hashable
        match phase:
            case Closed():
                ramp = phase.ramp and (round(phase.ramp.credit, 6), now > phase.ramp.start)
                closed_for = now - phase.since
                relapse = backoff and phase.after_outage and closed_for <= 2 * backoff.limit
                throttle = phase.throttling and (phase.throttling.throttle.is_over(now),)
                own = phase.counter.pressure(now), ramp, throttle, closed_for if relapse else None
            case Open():
                left = phase.until + phase.probe_delay - now
                own = (
                    math.ceil(max(0, left) / TICK),
                    self.idling_matters and left % TICK == 0 <= left,
                )
            case HalfOpen():
                own = phase.passed, self.idling_matters and phase.idle_for > 0
            case Forced():
                own = phase.state, phase.until and max(0, phase.until - now)
        rounds = backoff and min(real.failed_rounds, 1)
        trial = math.ceil(self._min_stream_time() / TICK)
        return (
            type(phase),
            own,
            policy,
            rounds,
            trial,
            real.ignores_successes,
            real.unrestricted is phase,
        )

    def _held(self) -> list[set[CallRecord]]:
        return [set(calls) for calls in self._holders()]

    def _holders(self) -> tuple[Collection[CallRecord], ...]:
        phase = self.machine.phase
        slots = phase.probe_slots if type(phase) is HalfOpen else ()
        return self.machine.watched, slots, () if type(phase) is Closed else phase.outage.probes

    def _describe(self, caller: Caller) -> tuple[float, ...]:
        ticket, (watched, slots, probes) = caller.ticket, self._holders()
        current = ticket.phase is self.machine.phase
        # A stale call's age could only turn its success into a failure, which is explored anyway.
        timed = current or caller.counts or caller.probing or caller.may_be_overdue
        waited = min(ticket.waited(self.now), 2 * TICK) if timed else 0
        record = caller.counts, caller.probing, caller.may_be_overdue, caller.streaming
        # A stream's age matters only when it breaks, and then only up to `probe_timeout`.
        age = min(self.now - ticket.started, self.machine.policy.probe_timeout)
        return (
            waited,
            age if caller.streaming and current else 0,
            current,
            *record,
            caller.abandoned,
            caller.on_trial,
            caller.thought_hung,
            ticket in watched,
            ticket in slots,
            ticket in probes,
        )
