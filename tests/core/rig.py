"""A bare machine with a clock, driven as a breaker drives it."""

from tripwatch.core.machine import Machine
from tripwatch.core.phases import NOT_WAITING, CallRecord, retry_after
from tripwatch.core.policy import Policy
from tripwatch.core.rules import ConsecutiveFailures

USUAL = {
    "trip": ConsecutiveFailures(2),
    "open_for": 10,
    "probes": 1,
    "probe_timeout": 30,
    "slow_after": None,
    "ramp_up": None,
    "shadow": False,
}


class Rig:
    def __init__(self, **options):
        # Far from 0, where adding a time and subtracting it would look alike.
        self.now = 1000.0
        self.options = USUAL | options
        self.changes, self.faults = [], []
        policy = Policy(**self.options)
        self.in_flight = []
        self.machine = Machine(
            "db", policy, self.now, self.changes.append, self.faults.append, self.in_flight
        )

    @property
    def state(self):
        self.machine.advance(self.now)
        return self.machine.phase.state

    @property
    def event(self):
        return self.changes[-1].event

    @property
    def retry_after(self):
        return retry_after(self.machine.phase, self.now)

    def wait(self, seconds):
        self.now += seconds
        return self

    def ask(self):
        ticket = CallRecord()
        ticket.started, ticket.phase, ticket.first_item_after = self.now, None, None
        ticket.waiting_since, ticket.may_be_silent = self.now, False
        self.machine.advance(self.now, ticket)
        if (refusal := self.machine.admit(ticket, self.now)) is None:
            self.in_flight.append(ticket)
        return ticket, refusal

    def refusal(self):
        return self.ask()[1]

    def start(self):
        ticket, refusal = self.ask()
        assert refusal is None
        return ticket

    def end(self, ticket=None):
        if (ticket := ticket or self.start()) in self.in_flight:
            self.in_flight.remove(ticket)
        return ticket

    def succeed(self, ticket=None):
        self.machine.succeeded(self.end(ticket), self.now)
        self.machine.latency.succeeded(self.now, -1)

    def fail(self, ticket=None, **details):
        self.machine.failed(self.end(ticket), self.now, "Boom", **details)

    def ignore(self, ticket=None):
        self.machine.ignored(self.end(ticket), self.now)

    def deliver(self, ticket):
        self.machine.first_item(ticket, self.now)

    def pause(self, ticket):
        ticket.waiting_since = NOT_WAITING
        self.machine.unwatch(ticket)

    def resume(self, ticket):
        ticket.waiting_since = self.now
        self.machine.watch(ticket)

    def trip(self):
        for _ in range(10):
            if self.state == "open":
                return self
            self.fail()
        raise AssertionError("the circuit did not open")

    def ready(self):
        """Trip, and let the wait pass."""
        self.now = self.trip().machine.phase.until
        assert self.state == "half_open"
        return self

    def recovered(self):
        self.ready().succeed()
        assert self.state == "closed"
        return self

    def reconfigure(self, **options):
        self.options |= options
        self.machine.reconfigure(self.now, Policy(**self.options))
