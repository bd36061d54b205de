"""One breaker's side of the fleet: what it has to report, and what it does about the news.

Nothing here needs renewing. A held circuit knows when its own turn comes if it hears no more,
so it probes by itself when the prober or Redis goes away.
"""

import math
import time

from tripwatch.breaker.engine import Engine
from tripwatch.core.backoff import jitter_source
from tripwatch.core.machine import RemoteOrigin
from tripwatch.core.phases import Closed, Forced, HalfOpen, Open
from tripwatch.fleet.orders import Orders
from tripwatch.fleet.records import Record, Report, SharedOutage, milliseconds, write_trace

TURN = 0.25
"""How long a turn may go unused before more processes are offered one."""
LONGEST_LINE = 15
CLOSING_JITTER = 0.1
LONGEST_PROBE = 10.0
"""How long one process's probes keep the others waiting, in one turn."""
RENEW_EVERY = 0.5
WATCH_EVERY = 0.05
STALE_AFTER = 30.0
IDLE_AFTER = 5.0
SPARSE_AFTER = 2.0
"""With no call for this long, the first in line keeps a turn that it has not used."""


class Link:
    """Used by one thread at a time: the one that attaches it, and then the store's.

    It reads the machine rather than its announcements, which may be still on their way.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.made = self.last_call = time.monotonic()
        self.outage: SharedOutage | None = None
        """The shared outage that the circuit is open for."""
        self._orders = Orders(since=self.made)
        self._seen: object = None
        self._terms: tuple[object, int] | None = None
        """The outage's stamp and this process's place in line, when the circuit was last held."""
        self._lease: tuple[object, float] = None, 0.0
        """The last turn in which it probed, and when that began."""
        self._close_at = self.look_at = math.inf
        self.start_afresh()

    def start_afresh(self) -> None:
        self.is_stirred = True
        """Set by any thread, to have the store's thread look."""
        self.unsent: Report | None = None
        self._stale_at = self._renew_at = -math.inf
        self._calls = 0

    def count_calls(self, engine: Engine, now: float) -> None:
        calls = sum(engine.totals.calls.values())
        if calls != self._calls or engine.in_flight:
            self._calls, self.last_call = calls, now

    # Speaking

    def _notice_own_change(self, engine: Engine, now: float) -> None:
        phase = engine.machine.phase
        if _progress(engine) != self._seen:
            self.unsent, self._terms = self._about(self.outage), None
            self._stale_at = now + STALE_AFTER
            if isinstance(phase, Open | HalfOpen):
                self.unsent["kind"] = "failed"
            else:
                recovered = isinstance(phase, Closed) and phase.after_outage
                self.unsent |= {"kind": "closed", "recovered": recovered}
                self.outage = None
        # A shadow's settings are on trial, so it follows the fleet and has no say in it.
        if engine.settings.shadow:
            self.unsent = None
        # A failure is evidence for a while. A recovery is true until the next change.
        if self.unsent and self.unsent["kind"] == "failed" and now > self._stale_at:
            self.unsent = None

    def report(self, engine: Engine, now: float, may_vote: bool) -> Report | None:
        """What cannot wait for the next heartbeat. Call `follow` first."""
        if self.unsent is None:
            return self._probing(engine, now)
        if self.unsent["kind"] != "failed":
            return self.unsent
        with engine.lock:
            phase, rounds = engine.machine.phase, engine.machine.failed_rounds
            wait = phase.until - engine.clock() if isinstance(phase, Open) else 0.0
        if not may_vote or not isinstance(phase, Open | HalfOpen):
            return None
        trace, trip = "", phase.outage.opening
        if engine.reporter is not None and trip is not None:
            trace = write_trace(engine.reporter.notice(trip).span.get_span_context())
        numbers = {"wait": milliseconds(wait), "rounds": rounds}
        return {**self.unsent, **numbers, "reason": phase.outage.reason, "trace": trace}

    def _probing(self, engine: Engine, now: float) -> Report | None:
        if self.outage is None or now < self._renew_at or engine.settings.shadow:
            return None
        with engine.lock:
            phase = engine.machine.phase
            if not isinstance(phase, HalfOpen) or not phase.probe_slots:
                return None
            # Timed from the turn's first probe, since ignored ones can follow each other for ever.
            if (turn := (self.outage.id, self.outage.turn)) != self._lease[0]:
                self._lease = turn, next(iter(phase.probe_slots)).started
            if engine.clock() - self._lease[1] > LONGEST_PROBE:
                return None
        self._renew_at = now + RENEW_EVERY
        return {**self._about(self.outage), "kind": "probing"}

    def volunteer(self, engine: Engine, record: Record, me: str, now: float) -> Report | None:
        """Ask for a place in the line of probers, which is for processes with calls to make."""
        outage = record.at(now).outage
        if outage is None or outage.over or me in outage.line or len(outage.line) >= LONGEST_LINE:
            return None
        if self.outage is None or engine.settings.shadow or now - self.last_call > IDLE_AFTER:
            return None
        return {**self._about(outage), "kind": "waiting"}

    def _about(self, outage: SharedOutage | None) -> Report:
        return {"name": self.name} | ({"outage": outage.id, "turn": outage.turn} if outage else {})

    # Listening

    def follow(self, engine: Engine, record: Record, me: str) -> None:
        """Bring the circuit into line with the fleet. An empty record sets it free."""
        # Not `up_to_date`: only a call should make a waiting circuit half-open.
        with engine.lock:
            now = time.monotonic()
            self._notice_own_change(engine, now)
            outage, order = record.at(now)
            if order and self._orders.obey(engine, order, now):
                self.outage = self.unsent = None
            if outage is None:
                self._set_free(engine)
            elif outage.over:
                self._end(engine, outage, now)
            elif self.unsent is None:
                self._hold(engine, outage, me, now)
            self._seen = _progress(engine)
            if self.outage is None or outage is None or not outage.over:
                self._close_at = math.inf
            self.look_at = self._close_at
            # A probe can start without a change of state, so a half-open circuit is watched.
            if outage and self.outage and isinstance(engine.machine.phase, HalfOpen):
                self.look_at = min(self.look_at, now + WATCH_EVERY)
        engine.outbox.deliver()

    def _hold(self, engine: Engine, outage: SharedOutage, me: str, now: float) -> None:
        machine = engine.machine
        phase = machine.phase
        if isinstance(phase, Forced):
            self._terms = None
            return
        self.outage = outage
        # Turns that go unused are offered to 1, 2, 4 and 7 more processes, and then to all.
        place = outage.line.index(me) if me in outage.line else LONGEST_LINE + 1
        if (terms := (outage.stamp, place)) == self._terms or self._keeps_its_turn(engine, now):
            return
        self._terms = terms
        my_turn = max(outage.probe_at, outage.busy_until) + TURN * place.bit_length()
        # A probe that has begun is left to finish, or a slow one might never close the circuit.
        if not (
            isinstance(phase, HalfOpen) and (phase.probe_slots or phase.passed or my_turn <= now)
        ):
            wait = max(0.0, outage.probe_at - now)
            standby = max(0.0, my_turn - now - wait)
            reason = f"the fleet saw {outage.reason}"
            machine.hold_open(engine.clock(), wait, reason, RemoteOrigin(outage.origin), standby)
        # The backoff grows with the fleet's failed rounds, whoever probed.
        machine.failed_rounds = outage.rounds

    def _keeps_its_turn(self, engine: Engine, now: float) -> bool:
        """Or a sick and busy process would take every turn before this one had a call."""
        was_first = self._terms is not None and self._terms[1] == 0
        if not was_first or now - self.last_call <= SPARSE_AFTER:
            return False
        phase = engine.machine.phase
        if isinstance(phase, Open):
            return engine.clock() >= phase.until + phase.standby
        return isinstance(phase, HalfOpen)

    def _end(self, engine: Engine, outage: SharedOutage, now: float) -> None:
        if self.outage is None or self.outage.id != outage.id:
            return
        if self._close_at == math.inf:
            self._close_at = now + CLOSING_JITTER * jitter_source.random()
        if now >= self._close_at:
            self.outage = self.unsent = None
            if isinstance(engine.machine.phase, Open | HalfOpen):
                remote = RemoteOrigin(outage.origin)
                engine.machine.close(
                    engine.clock(), "the fleet's probes passed", remote=remote, with_ramp_up=True
                )

    def _set_free(self, engine: Engine) -> None:
        self._terms = None
        if isinstance(phase := engine.machine.phase, Open):
            phase.standby = 0.0


def _progress(engine: Engine) -> object:
    """Differs after a trip, a failed probe or a closing, but not when a wait merely ends."""
    phase = engine.machine.phase
    if isinstance(phase, Open | HalfOpen):
        return phase.outage, engine.machine.failed_rounds
    return None
