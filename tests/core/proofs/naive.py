"""The documented behaviour of a breaker, in the plainest way: keep every result and recount.

It shares no code with the product. Rules are tuples, such as ("net", 3) or ("|", left, right).
"""

import math
from collections import Counter
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple


class Event(NamedTuple):
    time: float
    kind: str  # start, admission, success, failure or slow


def failures(events):
    return sum(event.kind in ("failure", "slow") for event in events)


def run_of_failures(results):
    return max(n for n in range(len(results) + 1) if failures(results[len(results) - n :]) == n)


def results_of(events):
    return [event for event in events if event.kind not in ("start", "admission")]


def since_cleared(events, reset_every):
    first = 0
    for index, event in enumerate(events):
        if event.time - events[first].time > (reset_every or math.inf):
            first = index
    return events[first:]


def holds(rule, events):
    """Whether the rule opens a circuit with this history, which ends in a failure."""
    results, now = results_of(events), events[-1].time
    match rule:
        case "|", left, right:
            return holds(left, events) or holds(right, events)
        case "&", left, right:
            return holds(left, events) and holds(right, events)
        case "net", n:
            # A score that never falls below 0 is the greatest excess of failures in any tail.
            tails = (results[start:] for start in range(len(results)))
            return any(2 * failures(tail) - len(tail) >= n for tail in tails)
        case "consecutive", n:
            return run_of_failures(results) >= n
        case "count", n, within:
            return failures(each for each in results if now - each.time <= within) >= n
        case "rate of last", ratio, last, min_calls:
            return rate_holds(results[-last:], ratio, min_calls)
        case "rate within", ratio, within, min_calls:
            window = [each for each in results if now - each.time <= within]
            return rate_holds(window, ratio, min_calls)
        case "when", predicate, reset_every:
            return predicate(counts_of(results_of(since_cleared(events, reset_every))))
    raise ValueError(rule)


def rate_holds(window, ratio, min_calls):
    return len(window) >= min_calls and failures(window) / len(window) >= ratio


def counts_of(results):
    return SimpleNamespace(
        calls=len(results),
        successes=len(results) - failures(results),
        failures=failures(results),
        slow=sum(each.kind == "slow" for each in results),
        consecutive_failures=run_of_failures(results),
        consecutive_successes=0,
    )


class Growing(NamedTuple):
    initial: float
    factor: float
    limit: float


@dataclass(eq=False)
class Call:
    started: float
    spell: int | None
    """The spell of the circuit that it may move, if any."""
    probe_of: int | None
    """The outage, while it is an unanswered probe."""
    spared: bool
    """Let in only by shadow mode, so it holds no `max_concurrent` place."""
    has_place: bool = True
    first_item: float | None = None
    on_trial: bool = False


class NaiveBreaker:
    def __init__(self, clock, **options):
        self.clock, self.options = clock, SimpleNamespace(**options)
        self.state, self.forced, self.until = "closed", False, None
        self.spell = self.outage = self.rounds = self.passed = self.trial = 0
        self.recovered_at = self.ramp_ends = self.last_success = -math.inf
        self.events = [Event(clock(), "start")]
        self.active, self.changes, self.good_calls, self.totals = [], [], [], Counter()

    def change(self, state, wait=None, forced=False):
        if state != self.state:
            self.changes.append((self.state, state, wait))
        self.state, self.forced = state, forced
        self.until = None if wait is None else self.clock() + wait
        self.outage += forced or state == "closed"
        self.begin_spell()

    def begin_spell(self):
        self.spell, self.passed = self.spell + 1, 0
        self.recovered_at = self.ramp_ends = -math.inf
        self.events = [Event(self.clock(), "start")]

    def recover(self):
        self.change("closed")
        self.recovered_at = self.clock()
        self.ramp_ends = self.clock() + (self.options.ramp_up or 0)

    def open(self, failed, probe_took=0):
        lasted = max(2, 2 * (self.clock() - failed.started))
        broke = failed.first_item is not None and not self.is_slow(failed)
        self.trial = min(lasted, self.options.probe_timeout) if broke else 0
        wait = self.options.open_for
        if isinstance(wait, Growing):
            grown = min(wait.initial * wait.factor**self.rounds, wait.limit)
            wait = max(grown, min(2 * probe_took, 60))
        self.change("open", wait)

    def look(self):
        for call in self.active:
            if call.first_item is None and self.is_slow(call):
                self.count_against(call)
        for call in self.probing_streams():
            if self.clock() - call.started >= self.trial:
                self.pass_probe(call)
        if self.until is None or self.clock() < self.until:
            return
        if not self.forced:
            self.change("half_open")
        elif self.state == "open":
            self.recover()
        else:
            self.change("closed")

    def waited(self, call):
        return (self.clock() if call.first_item is None else call.first_item) - call.started

    def is_slow(self, call):
        return self.waited(call) > (self.options.slow_after or math.inf)

    def is_ramping(self):
        return self.clock() < self.ramp_ends

    def refusal(self, within=None):
        """The name of the error that a call would get now, leaving a ramp aside."""
        self.look()
        if self.state == "open":
            return "CircuitOpenError"
        if sum(not call.spared for call in self.active) >= (
            self.options.max_concurrent or math.inf
        ):
            return "ConcurrencyLimitError"
        if self.state == "half_open" and not self.is_probe(within) and not self.has_room():
            return "CircuitOpenError"
        return None

    def is_probe(self, call):
        return call is not None and self.state == "half_open" and call.spell == self.spell

    def probing_streams(self):
        streams = [call for call in self.active if call.on_trial and self.is_probe(call)]
        return sorted(streams, key=lambda call: call.first_item)

    def has_room(self):
        now, options = self.clock(), self.options
        unanswered = [call for call in self.active if call.probe_of == self.outage]
        for call in unanswered:
            call.has_place &= (
                call.spell == self.spell and now - call.started < options.probe_timeout
            )
        holding = sum(call.has_place for call in unanswered) + len(self.probing_streams())
        if self.passed + holding >= options.probes:
            return False
        if len(unanswered) < 2 * options.probes:
            return True
        oldest, newest = unanswered[0].started, unanswered[-1].started
        return now - newest >= min(max(2, 0.45 * (newest - oldest)), 300)

    def admit(self, refused, within=None):
        if refused and not self.options.shadow:
            self.totals["rejected"] += 1
            return None
        counts = not (refused or self.forced or self.is_probe(within))
        if counts:
            self.events.append(Event(self.clock(), "admission"))
        probe_of = self.outage if counts and self.state == "half_open" else None
        spared = bool(refused)
        self.active.append(Call(self.clock(), self.spell if counts else None, probe_of, spared))
        return self.active[-1]

    def deliver(self, call):
        call.first_item, call.probe_of = self.clock(), None
        if self.is_slow(call):
            self.count_against(call)
        else:
            self.answered_well(call)

    def answered_well(self, call):
        self.last_success = self.clock()
        self.good_calls.append(self.waited(call))
        if self.is_probe(call) and call.first_item is not None and self.trial:
            call.on_trial = True
        else:
            self.pass_probe(call)

    def pass_probe(self, call):
        call.on_trial = False
        if self.is_probe(call):
            self.passed += 1
            if self.passed >= self.options.probes:
                self.recover()

    def end(self, call, outcome, is_closed=False):
        self.active.remove(call)
        # A stream is judged by its first item, so leaving it early does not excuse a late one.
        answered = outcome == "success" or (outcome == "ignored" and call.first_item is not None)
        if answered and self.is_slow(call):
            outcome = "slow"
        self.totals[outcome] += 1
        if call.on_trial and outcome in ("success", "ignored"):
            self.pass_probe(call)
        is_good = outcome == "success" or (outcome == "ignored" and is_closed)
        if is_good and call.spell == self.spell:
            self.events.append(Event(self.clock(), "success"))
        if outcome == "success":
            self.last_success = self.clock()
            if call.first_item is None:
                self.answered_well(call)
        elif outcome != "ignored":
            self.count_against(call)

    def count_against(self, call):
        spell, call.spell = call.spell, None
        if spell != self.spell:
            return
        if self.state == "half_open":
            self.rounds += 1
            self.open(call, self.waited(call))
            return
        self.events.append(Event(self.clock(), "slow" if self.is_slow(call) else "failure"))
        if holds(self.options.trip, self.events):
            wait, healthy_for = self.options.open_for, self.clock() - self.recovered_at
            relapse = isinstance(wait, Growing) and healthy_for <= 2 * wait.limit
            self.rounds = self.rounds + 1 if relapse else 0
            self.open(call)

    def meanings_of_cancelling(self, call):
        """Both, where it depends on how the moving average is weighted."""
        if call.first_item is not None:
            return {"ignored"}
        if self.options.slow_after is not None:
            return {"timeout" if self.is_slow(call) else "ignored"}
        if self.last_success > call.started:
            return {"ignored"}
        usual = self.good_calls or [0.2]
        ran = self.waited(call)
        return {"timeout" if ran >= max(0.05, 2 * took) else "ignored" for took in usual}

    def force(self, state, duration):
        self.look()
        self.change(state, duration, forced=True)
        self.rounds = 0

    def reset(self):
        self.look()
        if self.forced or self.state != "closed":
            self.change("closed")
        else:
            self.begin_spell()

    def reconfigure(self, **options):
        self.look()
        if options.get("trip", self.options.trip) != self.options.trip:
            self.events = [Event(self.clock(), "start")]
        vars(self.options).update(options)
        if self.options.ramp_up is None:
            self.ramp_ends = -math.inf
        if self.state == "half_open" and self.passed >= self.options.probes:
            self.recover()

    def retry_after(self):
        return self.until - self.clock() if self.state == "open" and self.until else None
