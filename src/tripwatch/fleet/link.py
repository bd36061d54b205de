"""One breaker's side of the fleet: what it has to report, and what it does about the news.

Nothing here needs renewing. A held circuit knows when its own turn comes if it hears no more,
so it probes by itself when the prober or Redis goes away.
"""

import math
import time

from tripwatch.breaker.sharing import SharedCircuit
from tripwatch.core.backoff import jitter_source
from tripwatch.core.states import HALF_OPEN
from tripwatch.fleet.orders import Orders
from tripwatch.fleet.records import Record, Report, SharedOutage, milliseconds, write_trace
from tripwatch.telemetry.changes import TracedOrigin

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

    def count_calls(self, circuit: SharedCircuit, now: float) -> None:
        calls, under_way = circuit.calls
        if calls != self._calls or under_way:
            self._calls, self.last_call = calls, now

    # Speaking

    def _notice_own_change(self, circuit: SharedCircuit, now: float) -> None:
        if _progress(circuit) != self._seen:
            self.unsent, self._terms = self._about(self.outage), None
            self._stale_at = now + STALE_AFTER
            if circuit.outage:
                self.unsent["kind"] = "failed"
            else:
                self.unsent |= {"kind": "closed", "recovered": circuit.has_recovered}
                self.outage = None
        # A shadow's settings are on trial, so it follows the fleet and has no say in it.
        if circuit.is_shadow:
            self.unsent = None
        # A failure is evidence for a while. A recovery is true until the next change.
        if self.unsent and self.unsent["kind"] == "failed" and now > self._stale_at:
            self.unsent = None

    def report(self, circuit: SharedCircuit, now: float, may_vote: bool) -> Report | None:
        """What cannot wait for the next heartbeat. Call `follow` first."""
        if self.unsent is None:
            return self._probing(circuit, now)
        if self.unsent["kind"] != "failed":
            return self.unsent
        with circuit.locked():
            own, rounds, wait = circuit.outage, circuit.failed_rounds, circuit.wait
        if not may_vote or own is None:
            return None
        trace = write_trace(span) if (span := circuit.trip_span()) else ""
        numbers = {"wait": milliseconds(wait), "rounds": rounds}
        return {**self.unsent, **numbers, "reason": own.reason, "trace": trace}

    def _probing(self, circuit: SharedCircuit, now: float) -> Report | None:
        if self.outage is None or now < self._renew_at or circuit.is_shadow:
            return None
        with circuit.locked():
            if (probing_since := circuit.probing_since) is None:
                return None
            # Timed from the turn's first probe, since ignored ones can follow each other for ever.
            if (turn := (self.outage.id, self.outage.turn)) != self._lease[0]:
                self._lease = turn, probing_since
            if circuit.now() - self._lease[1] > LONGEST_PROBE:
                return None
        self._renew_at = now + RENEW_EVERY
        return {**self._about(self.outage), "kind": "probing"}

    def volunteer(
        self, circuit: SharedCircuit, record: Record, me: str, now: float
    ) -> Report | None:
        """Ask for a place in the line of probers, which is for processes with calls to make."""
        outage = record.at(now).outage
        if outage is None or outage.over or me in outage.line or len(outage.line) >= LONGEST_LINE:
            return None
        if self.outage is None or circuit.is_shadow or now - self.last_call > IDLE_AFTER:
            return None
        return {**self._about(outage), "kind": "waiting"}

    def _about(self, outage: SharedOutage | None) -> Report:
        return {"name": self.name} | ({"outage": outage.id, "turn": outage.turn} if outage else {})

    # Listening

    def follow(self, circuit: SharedCircuit, record: Record, me: str) -> None:
        """Bring the circuit into line with the fleet. An empty record sets it free."""
        with circuit.locked():
            now = time.monotonic()
            self._notice_own_change(circuit, now)
            outage, order = record.at(now)
            if order and self._orders.obey(circuit, order, now):
                self.outage = self.unsent = None
            if outage is None:
                self._set_free(circuit)
            elif outage.over:
                self._end(circuit, outage, now)
            elif self.unsent is None:
                self._hold(circuit, outage, me, now)
            self._seen = _progress(circuit)
            if self.outage is None or outage is None or not outage.over:
                self._close_at = math.inf
            self.look_at = self._close_at
            # A probe can start without a change of state, so a half-open circuit is watched.
            if outage and self.outage and circuit.state is HALF_OPEN:
                self.look_at = min(self.look_at, now + WATCH_EVERY)

    def _hold(self, circuit: SharedCircuit, outage: SharedOutage, me: str, now: float) -> None:
        if circuit.forcing:
            self._terms = None
            return
        self.outage = outage
        # Turns that go unused are offered to 1, 2, 4 and 7 more processes, and then to all.
        place = outage.line.index(me) if me in outage.line else LONGEST_LINE + 1
        if (terms := (outage.stamp, place)) == self._terms or self._keeps_its_turn(circuit, now):
            return
        self._terms = terms
        my_turn = max(outage.probe_at, outage.busy_until) + TURN * place.bit_length()
        # A probe that has begun is left to finish, or a slow one might never close the circuit.
        has_begun = circuit.probing_since is not None or circuit.probes_passed
        if not (circuit.state is HALF_OPEN and (has_begun or my_turn <= now)):
            wait = max(0.0, outage.probe_at - now)
            standby = max(0.0, my_turn - now - wait)
            reason = f"the fleet saw {outage.reason}"
            circuit.hold_open(wait, standby, reason, TracedOrigin(span_context=outage.origin))
        circuit.adopt_failed_rounds(outage.rounds)

    def _keeps_its_turn(self, circuit: SharedCircuit, now: float) -> bool:
        """Or a sick and busy process would take every turn before this one had a call."""
        was_first = self._terms is not None and self._terms[1] == 0
        return was_first and now - self.last_call > SPARSE_AFTER and circuit.may_probe

    def _end(self, circuit: SharedCircuit, outage: SharedOutage, now: float) -> None:
        if self.outage is None or self.outage.id != outage.id:
            return
        if self._close_at == math.inf:
            self._close_at = now + CLOSING_JITTER * jitter_source.random()
        if now >= self._close_at:
            self.outage = self.unsent = None
            if circuit.outage:
                origin = TracedOrigin(span_context=outage.origin)
                circuit.close("the fleet's probes passed", origin, with_ramp_up=True)

    def _set_free(self, circuit: SharedCircuit) -> None:
        self._terms = None
        circuit.end_standby()


def _progress(circuit: SharedCircuit) -> object:
    """Differs after a trip, a failed probe or a closing, but not when a wait merely ends."""
    return circuit.outage and (circuit.outage, circuit.failed_rounds)
