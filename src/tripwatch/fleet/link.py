"""One breaker's side of the fleet: what it reports, and how it follows the fleet's record.

A circuit that is held open is always given the time of its own turn. So it probes by itself if the
probing process or Redis goes away.
"""

import math
import time

from tripwatch.breaker.sharing import SharedCircuit
from tripwatch.control.overrides import OverrideTracker
from tripwatch.core.backoff import jitter_source
from tripwatch.core.states import HALF_OPEN
from tripwatch.fleet.records import Record, Report, SharedOutage, milliseconds, write_trace
from tripwatch.telemetry.changes import TracedOrigin

TURN_TIMEOUT = 0.25
"""How long a turn may go unused before more processes are offered one."""
MAX_WAITING_PROCESSES = 15
CLOSING_JITTER = 0.1
LONGEST_PROBE = 10.0
"""How long one process's probes keep the others waiting, in one turn."""
RENEW_EVERY = 0.5
WATCH_EVERY = 0.05
STALE_AFTER = 30.0
IDLE_AFTER = 5.0
KEEPS_TURN_IF_IDLE_FOR = 2.0
"""With no call for this long, the first in line keeps a turn that it has not used."""
REPEAT_WITHIN = 30.0
"""A shared outage that begins this soon after the last one ended is a repeat."""


class CircuitSync:
    """Used by one thread at a time: the one that attaches it, and then the store's.

    It reads the circuit's state, and not its state changes, which may be delivered late.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.made = self.last_call = time.monotonic()
        self.outage: SharedOutage | None = None
        """The shared outage that the circuit is open for."""
        self._overrides = OverrideTracker(TracedOrigin())
        self._last_progress: object = None
        self._held_for: tuple[object, int] | None = None
        """The outage's version and this process's place in line, when the circuit was last held."""
        self._lease: tuple[object, float] = None, 0.0
        """The last turn in which it probed, and when that began."""
        self._close_at = self.check_at = math.inf
        self._last_outage: tuple[str, int] = "", 0
        """The id of the latest shared outage, and the circuit's successes when it began."""
        self._recovered_at = -math.inf
        """When probes ended that outage. An override that ends one does not count."""
        self._ignores_outage = False
        """Whether the circuit goes by its own rule and wait, until one of its own probes fails."""
        self.reset()

    def reset(self) -> None:
        self.is_dirty = True
        """Set by any thread, to have the store's thread check the circuit."""
        self.unsent: Report | None = None
        self._stale_at = self._renew_at = -math.inf
        self._calls = 0

    def count_calls(self, circuit: SharedCircuit, now: float) -> None:
        calls, under_way = circuit.calls
        if calls != self._calls or under_way:
            self._calls, self.last_call = calls, now

    # Reporting to the fleet

    def _notice_own_change(self, circuit: SharedCircuit, now: float) -> None:
        if _progress(circuit) != self._last_progress:
            self.unsent, self._held_for = self._new_report(self.outage), None
            self._stale_at = now + STALE_AFTER
            if circuit.outage:
                self.unsent["kind"] = "failed"
            else:
                self.unsent |= {"kind": "closed", "recovered": circuit.has_recovered}
                self.outage = None
        # Settings in shadow mode are on trial, so the breaker follows the fleet but does not vote.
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
        trace = write_trace(circuit.trip_span())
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
        return {**self._new_report(self.outage), "kind": "probing"}

    def ask_for_turn(
        self, circuit: SharedCircuit, record: Record, process: str, now: float
    ) -> Report | None:
        """While it is open for a shared outage and has calls to make, ask for a place in line."""
        outage, _ = record.at(now)
        if (
            outage is None
            or outage.over
            or process in outage.line
            or len(outage.line) >= MAX_WAITING_PROCESSES
        ):
            return None
        if circuit.is_shadow or self._ignores_outage or now - self.last_call > IDLE_AFTER:
            return None
        return {**self._new_report(outage), "kind": "waiting"}

    def _new_report(self, outage: SharedOutage | None) -> Report:
        return {"name": self.name} | ({"outage": outage.id, "turn": outage.turn} if outage else {})

    # Following the fleet

    def follow(self, circuit: SharedCircuit, record: Record, process: str) -> None:
        """Bring the circuit into line with the fleet. With an empty record it decides alone."""
        with circuit.locked():
            now = time.monotonic()
            self._notice_own_change(circuit, now)
            outage, override = record.at(now)
            if override and self._overrides.apply(circuit, override, now):
                self.outage = self.unsent = None
            if outage is None:
                self._held_for, self._recovered_at = None, -math.inf
                circuit.cancel_probe_delay()
            elif outage.over:
                self._recovered_at = min(self._recovered_at, now)
                self._end(circuit, outage, now)
            elif self.unsent is None:
                self._hold(circuit, outage, process, now)
            self._last_progress = _progress(circuit)
            if self.outage is None or outage is None or not outage.over:
                self._close_at = math.inf
            self.check_at = self._close_at
            # A probe can start without a change of state, so a half-open circuit is watched.
            if outage and self.outage and circuit.state is HALF_OPEN:
                self.check_at = min(self.check_at, now + WATCH_EVERY)

    def _hold(self, circuit: SharedCircuit, outage: SharedOutage, process: str, now: float) -> None:
        if self._should_ignore(circuit, outage, now) or circuit.force_token:
            self._held_for = None
            return
        self.outage = outage
        # Turns that go unused are offered to 1, 2, 4 and 7 more processes, and then to all.
        place = outage.line.index(process) if process in outage.line else MAX_WAITING_PROCESSES + 1
        held_for = (outage.id, outage.turn, outage.busy), place
        if held_for == self._held_for or self._keeps_its_turn(circuit, now):
            return
        self._held_for = held_for
        my_turn = max(outage.probe_at, outage.busy_until) + TURN_TIMEOUT * place.bit_length()
        # A probe that has begun is left to finish, or a slow one might never close the circuit.
        has_begun = circuit.probing_since is not None or circuit.probes_passed
        if not (circuit.state is HALF_OPEN and (has_begun or my_turn <= now)):
            wait = max(0.0, outage.probe_at - now)
            probe_delay = max(0.0, my_turn - now - wait)
            reason = f"the fleet saw {outage.reason}"
            circuit.hold_open(wait, probe_delay, reason, TracedOrigin(span_context=outage.origin))
        circuit.adopt_failed_rounds(outage.rounds)

    def _should_ignore(self, circuit: SharedCircuit, outage: SharedOutage, now: float) -> bool:
        """A few unhealthy hosts start outage after outage, which must not stop the healthy ones."""
        last_id, successes = self._last_outage
        if outage.id != last_id:
            is_repeat = now - self._recovered_at < REPEAT_WITHIN
            self._ignores_outage = is_repeat and circuit.successes > successes
            self._last_outage, self._recovered_at = (outage.id, circuit.successes), math.inf
        if circuit.outage and circuit.outage.failed:
            self._ignores_outage = False
        return self._ignores_outage

    def _keeps_its_turn(self, circuit: SharedCircuit, now: float) -> bool:
        """Otherwise an unhealthy, busy process would take every turn before this one had a call."""
        was_first = self._held_for is not None and self._held_for[1] == 0
        return was_first and now - self.last_call > KEEPS_TURN_IF_IDLE_FOR and circuit.may_probe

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


def _progress(circuit: SharedCircuit) -> object:
    """Differs after a trip, a failed probe or a closing, but not when a wait merely ends."""
    return circuit.outage and (circuit.outage, circuit.failed_rounds)
