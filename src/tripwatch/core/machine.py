"""Every transition of a circuit.

    closed    -> open       the trip rule holds after a failure
    open      -> half-open  the wait has passed, seen at the next use: there are no timers
    half-open -> closed     `probes` probes pass
    half-open -> open       one probe fails or is overdue
    any       -> any        an operator or the fleet says so

Invariants:

1. A result moves only the phase that admitted it, and does so once.
2. A success never opens a circuit.
3. A probe is admitted only while those that passed or hold a place are fewer than `probes`.
4. No place is held past `probe_timeout`, so a healthy dependency always leads back to closed.
5. Each change replaces `phase` and is announced once, in order.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from tripwatch.core.backoff import Backoff
from tripwatch.core.counters import OnFault
from tripwatch.core.phases import Change, Closed, Forced, HalfOpen, Open, Outage, Phase, Ticket
from tripwatch.core.policy import Policy
from tripwatch.core.ramp import Ramp
from tripwatch.core.states import CLOSED, Mode, State, StateChange

LONGEST_EXTRA_WAIT = 60.0
HUNG_PROBE_INTERVAL = 300.0


class News(NamedTuple):
    """Marks a change as learned from the fleet."""

    origin: object = None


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
    """The phase, while `admit` would do no more than put it on the ticket."""
    at_rest: bool
    """Whether `succeeded` would change nothing."""

    def __init__(
        self,
        name: str,
        policy: Policy,
        now: float,
        announce: Callable[[Change], None],
        on_fault: OnFault,
    ) -> None:
        self.name, self.policy = name, policy
        self.announce, self.on_fault = announce, on_fault
        self.failed_rounds = 0
        # Calls that may yet become overdue, oldest first.
        self.watched: OrderedDict[Ticket, None] = OrderedDict()
        self._enter(Closed(policy.trip.start(now, on_fault), now))

    # What time does

    def advance(self, now: float, cause: Ticket | None = None) -> None:
        while self.watched and self.is_slow(oldest := next(iter(self.watched)), now):
            self._count_against(oldest, now, self._slowness())
        phase = self.phase
        if isinstance(phase, Open):
            if now >= phase.until + phase.standby:
                self._move(HalfOpen(phase.outage), now, "the wait has passed", cause)
        elif isinstance(phase, Closed):
            if phase.ramp and phase.ramp.is_over(now):
                phase.ramp = None
                self._enter(phase)
        elif isinstance(phase, Forced) and phase.until is not None and now >= phase.until:
            self.close(now, "the forced state expired", cause, gently=phase.state is State.OPEN)

    # What calls do

    def admit(self, ticket: Ticket, now: float) -> str | None:
        """Let the call in, or say why not. Call `advance` first."""
        phase = self.phase
        if type(phase) is Closed:
            if phase.ramp and not phase.ramp.admits(now):
                return f"ramping up, admitting {phase.ramp.share(now):.0%} of calls"
            phase.counter.admitted(now)
        elif type(phase) is HalfOpen and self._has_place(phase, now):
            phase.places[ticket] = phase.outage.probes[ticket] = None
            phase.outage.probed += 1
        elif phase.state is CLOSED:
            return None
        else:
            phase.outage.rejected += 1
            return phase.outage.reason
        ticket.phase = phase
        if self.policy.slow_after is not None:
            self.watched[ticket] = None
        return None

    def pause(self, ticket: Ticket) -> None:
        """The call has yet to begin, so it cannot be overdue."""
        self.watched.pop(ticket, None)

    def restart(self, ticket: Ticket, now: float) -> None:
        ticket.started = now
        if ticket.phase is self.phase and self.policy.slow_after is not None:
            self.watched[ticket] = None

    def _has_place(self, phase: HalfOpen, now: float) -> bool:
        policy = self.policy
        while phase.places:
            oldest = next(iter(phase.places))
            if now - oldest.started < policy.probe_timeout:
                break
            del phase.places[oldest]
        if phase.passed + len(phase.places) >= policy.probes:
            return False
        unanswered = phase.outage.probes
        if len(unanswered) < 2 * policy.probes:
            return True
        return now - max(probe.started for probe in unanswered) >= HUNG_PROBE_INTERVAL

    def succeeded(self, ticket: Ticket, now: float) -> None:
        phase = ticket.phase
        self.released(ticket)
        if phase is not self.phase:
            return
        if isinstance(phase, Closed):
            phase.counter.succeeded(now)
            self.at_rest = phase is self.unwatched and phase.counter.is_at_rest()
        elif ticket.first_item_after is None:
            self._pass_probe(ticket, now)

    def delivered(self, ticket: Ticket, now: float) -> None:
        """A stream's first item came. That passes a probe, but feeds no rule."""
        ticket.first_item_after = now - ticket.started
        if self.is_slow(ticket, now):
            self.failed(ticket, now)
            return
        self.released(ticket)
        if ticket.phase is self.phase:
            self._pass_probe(ticket, now)

    def _pass_probe(self, ticket: Ticket, now: float) -> None:
        phase = self.phase
        if isinstance(phase, HalfOpen):
            phase.passed += 1
            if phase.passed >= self.policy.probes:
                self._recover(phase, now, ticket)

    def _recover(self, phase: HalfOpen, now: float, cause: Ticket | None) -> None:
        reason = f"{phase.passed} probe{'s' * (phase.passed > 1)} passed"
        self._move(self._fresh(now, gently=True), now, reason, cause)

    def failed(
        self, ticket: Ticket, now: float, error_type: str | None = None, pushback: float = 0.0
    ) -> None:
        """The call failed, or with no `error_type`, was slow."""
        self.released(ticket)
        self._count_against(ticket, now, error_type or self._slowness(), pushback)

    def _count_against(self, ticket: Ticket, now: float, last: str, pushback: float = 0.0) -> None:
        self.watched.pop(ticket, None)
        phase, ticket.phase = ticket.phase, None
        if phase is not self.phase:
            return
        if isinstance(phase, HalfOpen):
            self.failed_rounds += 1
            wait = self._wait(pushback, self.waited(ticket, now), phase.outage.call_gap(now))
            self._move(Open(phase.outage, now + wait), now, f"a probe failed: {last}", ticket)
        elif isinstance(phase, Closed):
            self.at_rest = False
            evidence = phase.counter.failed(now, self.is_slow(ticket, now))
            # A `When` predicate may have used the breaker meanwhile.
            if evidence and phase is self.phase:
                self._note_trip(phase, now)
                outage = Outage(f"{evidence[0]}, last: {last}", now)
                opened = Open(outage, now + self._wait(pushback))
                self._move(opened, now, outage.reason, ticket, numbers=evidence[1])

    def released(self, ticket: Ticket) -> None:
        """The call was answered, or counts as neither: it holds no place and is not overdue."""
        self.watched.pop(ticket, None)
        phase = self.phase
        if isinstance(phase, HalfOpen):
            phase.places.pop(ticket, None)
        if not isinstance(phase, Closed):
            phase.outage.probes.pop(ticket, None)

    def still_hangs(self, probe: Ticket) -> None:
        """A probe that was given up on runs on. It stays unanswered until it is `released`."""
        if not isinstance(self.phase, Closed):
            self.phase.outage.probes[probe] = None

    def waited(self, ticket: Ticket, now: float) -> float:
        return now - ticket.started if ticket.first_item_after is None else ticket.first_item_after

    def is_slow(self, ticket: Ticket, now: float) -> bool:
        slow_after = self.policy.slow_after
        return slow_after is not None and self.waited(ticket, now) > slow_after

    def _slowness(self) -> str:
        return f"slower than {self.policy.slow_after:g} s"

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
        news: News | None = None,
    ) -> None:
        self.failed_rounds = 0
        until = None if duration is None else now + duration
        words = f"forced {state}: {reason}" if reason else f"forced {state}"
        rejected = 0 if isinstance(self.phase, Closed) else self.phase.outage.rejected
        self._move(Forced(state, Outage(words, now, rejected), until), now, words, news=news)

    def close(
        self,
        now: float,
        reason: str,
        cause: Ticket | None = None,
        news: News | None = None,
        *,
        gently: bool = False,
    ) -> None:
        """Close with empty counts, ending any forced state. `gently` is as after an outage."""
        if isinstance(self.phase, Closed):
            self._enter(self._fresh(now, gently=False))
        else:
            self._move(self._fresh(now, gently), now, reason, cause, news=news)

    def hold_open(
        self, now: float, wait: float, reason: str, news: News, standby: float = 0.0
    ) -> None:
        """The fleet says not to probe for `wait` seconds. A forced state stands."""
        phase = self.phase
        if isinstance(phase, Open):
            phase.until, phase.standby = now + wait, standby
        elif isinstance(phase, HalfOpen):
            self._move(Open(phase.outage, now + wait, standby), now, reason, news=news)
        elif isinstance(phase, Closed):
            self._note_trip(phase, now)
            self._move(Open(Outage(reason, now), now + wait, standby), now, reason, news=news)

    def reconfigure(self, now: float, policy: Policy, under_way: Iterable[Ticket] = ()) -> None:
        old, self.policy = self.policy, policy
        phase = self.phase
        if policy.slow_after is None:
            self.watched.clear()
        elif old.slow_after is None:
            for ticket in sorted(under_way, key=lambda ticket: ticket.started):
                if ticket.phase is phase and ticket.first_item_after is None:
                    self.watched[ticket] = None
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
        for ticket in (*self.watched, *probes):
            self.released(ticket)

    # The one place where the phase changes

    def _fresh(self, now: float, gently: bool) -> Closed:
        ramp = Ramp(now, self.policy.ramp_up) if gently and self.policy.ramp_up else None
        return Closed(self.policy.trip.start(now, self.on_fault), now, gently, ramp)

    def _move(
        self,
        new: Phase,
        now: float,
        reason: str,
        cause: Ticket | None = None,
        news: News | None = None,
        **details: Any,
    ) -> None:
        old = self.phase
        if isinstance(new, Closed) and not isinstance(old, Closed):
            new.last_outage = old.outage
        self._enter(new)
        self.watched.clear()
        until = new.until if isinstance(new, Open | Forced) else None
        event = StateChange(
            self.name,
            old.state,
            new.state,
            reason,
            mode=Mode.FORCED if isinstance(old, Forced) else self.mode,
            source="fleet" if news else "local",
            wait=None if until is None else until - now,
            rejected_calls=0 if isinstance(old, Closed) else old.outage.rejected,
            **details,
        )
        change = Change(event, cause, news.origin if news else None)
        if not isinstance(new, Closed) and new.outage.opening is None:
            new.outage.opening = change
        self.announce(change)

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
