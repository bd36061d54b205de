"""Telling a bad stored call from an outage, under the default rule and under a classic one."""

import signal
import sys
import threading
from collections import Counter
from contextlib import suppress

import httpx
import pytest

from tests.support import boom, counts, eventually, fail
from tripwatch import CircuitBreaker, ConsecutiveFailures, fallback
from tripwatch.fallbacks import Defer, Depth, Receipt, Replayed

RULES = {"default": {}, "classic": {"trip": ConsecutiveFailures(3), "open_for": 30, "probes": 1}}
EACH_ONCE = [
    ("sqlite", "default"),
    ("sqlite", "classic"),
    ("rabbitmq3", "classic"),
    ("rabbitmq4", "default"),
]
on_sqlite = pytest.mark.parametrize("kind", ["sqlite"])


class Service:
    """Has a dependency that refuses every negative number, and everything while it is down."""

    def __init__(self, queue, wall, rule):
        self.queue, self.wall = queue, wall
        self.breaker = CircuitBreaker("mail", clock=wall, **rule)
        self.is_down, self.runs, self.sent = False, Counter(), []
        self.send = fallback(Defer(queue, name="mail"))(self.breaker(self._send))

    def _send(self, number):
        self.runs[number] += 1
        if self.is_down or number < 0:
            boom()
        self.sent.append(number)

    def defer(self, numbers):
        self.breaker.force_open()
        for number in numbers:
            self.send(number), self.wall.advance(0.001)
        self.breaker.reset()

    def trip(self):
        while self.breaker.state == "closed":
            with suppress(Exception):
                self.breaker.call(boom)
            self.wall.advance(0.001)

    def tick(self, seconds=1):
        self.wall.advance(seconds)
        return self.queue.replay(rate=None)


@pytest.fixture(params=RULES)
def rule(request):
    return RULES[request.param]


@pytest.fixture
def service(queue, wall, rule):
    return Service(queue, wall, rule)


@pytest.mark.parametrize(("kind", "rule"), EACH_ONCE, indirect=["rule"])
def test_good_calls_run_bad_ones_are_set_aside_and_live_ones_are_not_shut_out(service, queue):
    bad = range(-20, 0)
    service.defer([*bad, *range(100)])
    service.tick()
    assert service.sent == list(range(100))
    for live in range(100, 160):
        assert not isinstance(service.send(live), Receipt)
        service.tick(5)
    assert sorted(call.args[0] for call in queue.set_aside()) == list(bad)
    assert {service.runs[each] for each in bad} == {5}
    assert (queue.depth().waiting, service.breaker.state) == (0, "closed")


@on_sqlite
def test_bad_calls_alone_hold_no_circuit_open_and_are_set_aside_only_by_age(service, queue):
    service.defer([-1, -2])
    service.trip()
    for _ in range(3600):
        assert service.tick().set_aside == 0
    assert 10 < service.runs[-1] < 100 and 10 < service.runs[-2] < 100
    assert [service.send(live) for live in range(5)] == [None] * 5
    assert service.tick(86_400) == Replayed(set_aside=2)


@on_sqlite
def test_bad_calls_that_probe_a_recovered_circuit_give_way_to_good_ones(service):
    service.defer([*range(-20, 0), *range(100)])
    service.trip()
    for _ in range(90):
        service.tick()
    assert (service.sent, service.breaker.state) == (list(range(100)), "closed")


@pytest.mark.parametrize(("kind", "rule"), EACH_ONCE, indirect=["rule"])
@pytest.mark.parametrize("has_live_calls", [False, True])
def test_a_real_outage_sets_nothing_aside_and_keeps_the_order(
    make_queue, wall, rule, has_live_calls
):
    service = Service(queue := make_queue(max_failures=1), wall, rule)
    service.defer(range(10))
    queue.replay(2, rate=None)
    service.is_down = True
    for _ in range(20):
        service.tick(40)
        for _ in range(10 * has_live_calls):
            with suppress(Exception):
                service.breaker.call(boom)
    service.is_down = False
    for _ in range(5):
        service.tick(60)
    assert (sorted(service.sent), queue.depth().set_aside) == (list(range(10)), 0)
    del service.sent[2]  # The call that found the dependency working again.
    assert service.sent == sorted(service.sent)


@on_sqlite
def test_an_outage_that_only_replay_sees_is_not_hammered(service):
    service.defer(range(200))
    service.is_down = True
    assert [service.tick().failed for _ in range(4)] == [32, 1, 1, 1]


@on_sqlite
def test_replays_in_new_processes_get_past_many_bad_calls(make_queue, wall):
    Service(make_queue(), wall, {}).defer([*range(-70, 0), 1])
    sent = []
    for _ in range(3):
        service = Service(make_queue(), wall, {})
        service.tick(3600)
        sent += service.sent
    assert sent == [1]


@on_sqlite
def test_a_rate_limit_is_used_well_and_sets_nothing_aside(queue, wall, rule):
    breaker, used = CircuitBreaker("quota", clock=wall, **rule), Counter()

    @fallback(Defer(queue))
    @breaker
    def send():
        wall.advance(0.02)
        used[int(wall())] += 1
        if used[int(wall())] > 5:
            boom()

    breaker.force_open(), [send() for _ in range(200)], breaker.reset()
    for _ in range(45):
        queue.replay(rate=None), wall.advance(1)
    assert (queue.depth().waiting, queue.depth().set_aside) == (0, 0)
    assert used.total() < 2 * 200


@on_sqlite
def test_replays_failures_do_not_trip_the_breaker_of_a_client_inside(queue, make_breaker):
    own, client = make_breaker("own"), make_breaker("client")
    work = fallback(Defer(queue, name="work"))(own(lambda: client.call(boom)))
    own.force_open(), [work() for _ in range(10)], own.reset()
    assert queue.replay(rate=None) == Replayed(failed=10)
    assert (client.state, counts(client)) == ("closed", {"failure": 10})
    fail(client, 3)
    assert client.state == "open"


def test_a_call_that_exits_is_set_aside_and_the_worker_goes_on(make_queue, make_breaker, wall):
    queue, breaker, runs = make_queue(max_failures=3), make_breaker(), []

    @fallback(Defer(queue))
    @breaker
    def work(exits):
        runs.append(exits)
        wall.advance(100)
        if exits:
            sys.exit(1)

    breaker.force_open(), work(True), work(False), breaker.reset()
    with queue.worker(interval=0.01):
        eventually(lambda: wall.advance(100) or (queue.depth().set_aside and False in runs))
    assert runs.count(True) == 3
    assert queue.set_aside()[0].reason == "failed 3 times, last: SystemExit"


@on_sqlite
def test_an_exit_from_the_programs_signal_handler_is_not_swallowed(queue, make_breaker):
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("signal handlers need the main thread")
    breaker = make_breaker()
    work = fallback(Defer(queue, name="work"))(breaker(lambda: signal.raise_signal(signal.SIGTERM)))
    breaker.force_open(), work(), breaker.reset()
    before = signal.signal(signal.SIGTERM, lambda *args: sys.exit(0))
    try:
        with pytest.raises(SystemExit):
            queue.replay()
    finally:
        signal.signal(signal.SIGTERM, before)
    assert queue.depth().waiting == 1


def test_rejected_and_interrupted_attempts_are_not_taken_for_crashes(make_queue, make_breaker):
    queue, breaker = make_queue(max_failures=1), make_breaker(max_concurrent=1)
    steps = iter([lambda: boom(KeyboardInterrupt()), int])
    work = fallback(Defer(queue, name="work"))(breaker(lambda: next(steps)()))
    with breaker.guard():
        work()
        assert queue.replay() == Replayed()
    with pytest.raises(KeyboardInterrupt):
        queue.replay()
    assert queue.replay() == Replayed(done=1)


@on_sqlite
def test_replay_waits_as_long_as_the_server_asks(queue, make_breaker, wall):
    breaker, request = make_breaker(), httpx.Request("GET", "http://127.0.0.1/")
    busy = httpx.Response(429, headers={"Retry-After": "20"}, request=request)
    work = fallback(Defer(queue, name="work"))(breaker(lambda: busy.raise_for_status()))
    breaker.force_open(), work(), work(), breaker.reset()
    failed = [wall.advance(wait) or queue.replay(rate=None).failed for wait in (0, 19, 1)]
    assert failed == [1, 0, 1]


@on_sqlite
def test_a_call_for_one_dead_host_neither_blocks_the_rest_nor_is_blamed(queue, make_breaker, wall):
    own, hosts, sent = make_breaker("own"), {"dead": make_breaker(), "live": make_breaker()}, []
    send = fallback(Defer(queue, name="send"))(
        own(lambda host: hosts[host].call(sent.append, host))
    )
    own.force_open(), send("dead"), [send("live") for _ in range(50)], own.reset()
    hosts["dead"].force_open()
    for _ in range(20):
        own.call(int), wall.advance(60), queue.replay(rate=None)
    assert (sent, queue.depth().set_aside) == (["live"] * 50, 0)
    hosts["dead"].reset(), wall.advance(60)
    assert queue.replay() == Replayed(done=1)


@on_sqlite
def test_calls_that_a_closed_circuit_throttles_are_deferred_and_run_once(queue, wall):
    breaker, used, sent = CircuitBreaker("quota", clock=wall), Counter(), []

    @fallback(Defer(queue))
    @breaker
    def send(number):
        used[int(wall())] += 1
        if used[int(wall())] > 10:
            boom()
        sent.append(number)

    throttled = []
    for number in range(450):
        wall.advance(1 / 30)
        with suppress(ConnectionError):
            if send(number) and breaker.state == "closed":
                throttled.append(number)
        if number % 30 == 0:
            queue.replay(rate=None)
    for _ in range(60):
        wall.advance(1), queue.replay(rate=None)
    assert throttled and set(throttled) <= set(sent)
    assert (len(sent), queue.depth()) == (len(set(sent)), Depth(0, 0, 0))


@on_sqlite
def test_a_refusal_that_is_returned_is_set_aside_and_not_thrown_away(make_queue, make_breaker):
    queue, breaker = make_queue(max_failures=1), make_breaker()
    post = fallback(Defer(queue, name="post"))(breaker(lambda status: httpx.Response(status)))
    breaker.force_open(), post(401), post(201), breaker.reset()
    assert queue.replay(rate=None) == Replayed(done=1, set_aside=1)
    assert queue.set_aside()[0].args == [401]


@on_sqlite
def test_live_calls_that_return_a_503_are_no_proof_that_an_outage_is_over(
    queue, make_breaker, wall
):
    breaker = make_breaker()
    post = fallback(Defer(queue, name="post"))(breaker(lambda: httpx.Response(503)))
    breaker.force_open(), post(), breaker.reset()
    for _ in range(20):
        post(), wall.advance(60), queue.replay(rate=None)
    assert (queue.depth().waiting, queue.depth().set_aside) == (1, 0)
