"""A fleet inside the test's own process: each store counts as one member."""

import json
import secrets
from contextlib import ExitStack

import pytest

from tests.redis_server import RedisServer
from tests.support import eventually
from tripwatch import CircuitBreaker, ConsecutiveFailures
from tripwatch.control.overrides import Override
from tripwatch.fleet import RedisStore, thread
from tripwatch.fleet.service import FleetService
from tripwatch.testing import FakeClock


class Fleet:
    """Breakers open at 3 failures, for 1,000 s of their own fake clocks, and need 1 probe."""

    def __init__(self, redis_server, stack):
        self.redis, self.namespace, self._stack = redis_server, secrets.token_hex(4), stack
        self.service = FleetService(redis_server.url, self.namespace)
        self.client = self.service.client
        stack.callback(self.service.close)
        self.changes, self.stores = {}, {}

    def store(self, host="a", url=None, namespace=None, **options):
        place = url or self.redis.url, namespace or self.namespace
        return self._stack.enter_context(RedisStore(*place, host=host, join_timeout=20, **options))

    def join(self, host="a", name="api", store=None, **options):
        store, changes = store or self.store(host), []
        usual = {"trip": ConsecutiveFailures(3), "open_for": 1000, "probes": 1}
        # Each clock starts somewhere else, as on different hosts.
        usual |= {"clock": FakeClock(secrets.randbelow(10**6)), "on_state_change": changes.append}
        breaker = CircuitBreaker(name, store=store, **(usual | options))
        self.changes[breaker], self.stores[breaker] = changes, store
        return breaker

    def join_all(self, hosts, **options):
        breakers = [self.join(host, **options) for host in hosts]
        self.settle()
        return breakers

    def settle(self):
        """Wait until Redis has heard all that has happened, and the members all that it said."""
        for _ in range(4):  # In each of two rounds, the first exchange may have begun before now.
            threads = [store._thread for store in self.stores.values() if store.connected]
            beats = {each: each._last_heartbeat for each in threads}
            for each in threads:
                each._wants_heartbeat = True
                each._inbox.put(None)
            eventually(lambda beats=beats: all(t._last_heartbeat > at for t, at in beats.items()))

    def order(self, action, duration=600, reason="", name="api"):
        self.service.override(name, Override.new(action, duration, reason, "ops@desk"))

    def circuit(self, name="api"):
        return next((each for each in self.service.circuits() if each.name == name), None)

    def record(self, name="api"):
        return json.loads(self.redis.client.hget(f"{self.client.prefix}circuits", name) or "{}")

    def line(self):
        """The breakers in the order of their turns."""
        by_id = {store._thread.process_id: breaker for breaker, store in self.stores.items()}
        return [by_id[each] for each in self.record()["outage"]["line"]]

    def advance(self, seconds):
        for breaker in self.stores:
            breaker._engine.clock.advance(seconds)


def states(breakers):
    return [str(breaker.state) for breaker in breakers]


def all_become(breakers, state):
    eventually(lambda: set(states(breakers)) == {state})


@pytest.fixture
def redis_server():
    with RedisServer() as server:
        yield server


@pytest.fixture
def fleet(redis_server, monkeypatch):
    # test_processes.py and test_release.py keep the real intervals.
    for name, seconds in {"HEARTBEAT": 0.2, "HEARTBEAT_GAP": 0.002, "VOTE_DELAY": 1.0}.items():
        monkeypatch.setattr(thread, name, seconds)
    with ExitStack() as stack:
        yield Fleet(redis_server, stack)
