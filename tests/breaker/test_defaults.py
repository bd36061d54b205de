"""What a breaker with no settings decides, on the traffic that real services have."""

import asyncio
import heapq
import itertools
import math
import random
import time

import pytest

from tests.support import fail
from tripwatch import CircuitBreaker, CircuitOpenError, NetFailures
from tripwatch.breaker.engine import Engine
from tripwatch.testing import FakeClock

NEVER = math.inf


class Traffic:
    """Overlapping calls on a fake clock."""

    def __init__(self, **options):
        self.clock, self.changes = FakeClock(1000), []
        self.breaker = CircuitBreaker(
            "db", clock=self.clock, on_state_change=self.changes.append, **options
        )
        self.sent = self.rejected = 0
        self.under_way, self._order = [], itertools.count()

    @property
    def trips(self):
        return [change.reason for change in self.changes if change.is_trip]

    def call(self, takes=0.02, succeeds=True):
        try:
            permit = self.breaker.admit()
        except CircuitOpenError:
            self.rejected += 1
            return None
        self.sent += 1
        end = permit.succeed if succeeds else lambda: permit.fail(ConnectionError())
        heapq.heappush(self.under_way, (self.clock() + takes, next(self._order), end))
        return permit

    def wait(self, seconds):
        until = self.clock() + seconds
        while self.under_way and self.under_way[0][0] <= until:
            at, _, end = heapq.heappop(self.under_way)
            self.clock.advance(max(0, at - self.clock()))
            end()
        self.clock.advance(max(0, until - self.clock()))

    def run(self, seconds, rate, takes=0.02, succeeds=True):
        """Gives how many of these calls were sent. `succeeds` may be an iterator."""
        before = self.sent
        for _ in range(round(seconds * rate)):
            self.call(takes, succeeds if isinstance(succeeds, bool) else next(succeeds))
            self.wait(1 / rate)
        return self.sent - before

    def overload(self, seconds, rate=60):
        """A third of the load can be served. Gives how many calls were."""
        tokens = served = 0
        for _ in range(seconds * rate):
            tokens = min(9, tokens + 1)
            if self.call(succeeds=tokens >= 3) and tokens >= 3:
                tokens, served = tokens - 3, served + 1
            self.wait(1 / rate)
        return served


@pytest.fixture
def warm():
    traffic = Traffic()
    traffic.run(5, 10)
    return traffic


# Failures


def test_eight_failures_open_it_again_and_again_on_a_clock_that_barely_moves(clock):
    breaker = CircuitBreaker("db", clock=clock)
    for _ in range(3):
        fail(breaker, 7)
        assert breaker.state == "closed"
        fail(breaker)
        assert breaker.snapshot().reason == "8 of 8 calls failed, last: ConnectionError"
        for _ in range(100):
            with pytest.raises(CircuitOpenError):
                breaker.call(int)
        clock.advance(breaker.snapshot().retry_after)
        for _ in range(20):
            breaker.call(int)


def test_old_slow_successes_hide_no_new_outage():
    traffic = Traffic()
    traffic.run(60, 20, takes=20)
    assert traffic.run(0.45, 20, takes=0.002, succeeds=False) == 8


@pytest.mark.parametrize("workers", [1, 10, 1000])
@pytest.mark.parametrize("errors", [0.01, 0.15, 0.4])
def test_a_batch_with_quick_errors_loses_nothing(workers, errors):
    traffic, rng = Traffic(telemetry=None), random.Random(1)
    for _ in range(3000):
        if len(traffic.under_way) >= workers:
            traffic.wait(traffic.under_way[0][0] - traffic.clock() + 1e-9)
        traffic.call(*((0.002, False) if rng.random() < errors else (0.05, True)))
    assert traffic.rejected == 0


def test_a_reset_of_every_call_in_flight_is_one_event():
    traffic, fates = Traffic(telemetry=None), itertools.cycle([True] * 9 + [False])
    for step in range(3000):
        succeeds = next(fates)
        traffic.call(0.5 if succeeds else 0.002, succeeds)
        traffic.wait(0.002)
        if step == 1500:
            permits = [end.__self__ for *_, end in traffic.under_way if hasattr(end, "__self__")]
            assert len(permits) > 200
            for permit in permits:
                permit.fail(ConnectionResetError())
    assert traffic.rejected == 0


def test_siblings_that_are_cancelled_by_a_failure_do_not_hide_it(warm):
    while not warm.rejected:
        assert warm.clock() < 1040
        permits = [permit for _ in range(10) if (permit := warm.call(NEVER))]
        permits[len(permits) // 2].fail(ConnectionError())
        for permit in permits:
            permit.ignore()
        warm.wait(1)


def test_the_cause_is_the_commonest_error_and_not_the_last(clock):
    breaker = CircuitBreaker("db", clock=clock)
    for error in [ConnectionError()] * 7 + [KeyError()]:
        breaker.admit().fail(error)
    assert breaker.snapshot().cause == "ConnectionError"


# Hangs


def test_calls_that_stop_returning_open_it_within_seconds(warm):
    assert warm.run(3, 10, NEVER) < 26
    assert warm.trips == ["no call was answered for 2.2 s"]
    assert warm.breaker.snapshot().cause == "unanswered"


def test_a_late_answer_closes_it_and_the_next_pause_is_seen_as_soon(warm):
    for pauses in (1, 2):
        ends = warm.clock() + 20
        while warm.clock() < ends - 0.1:
            warm.run(0.1, 10, takes=ends - warm.clock())
        warm.wait(0.2)
        assert warm.breaker.state == "closed"
        assert [reason[:27] for reason in warm.trips] == ["no call was answered for 2."] * pauses
        warm.run(10, 10)


@pytest.mark.parametrize("takes", [20, NEVER])
@pytest.mark.parametrize(("polls", "apart"), [(10, 0), (10, 0.1), (10, 1), (1000, 0)])
def test_idle_streams_and_long_polls_are_no_hang(warm, polls, apart, takes):
    for _ in range(polls):
        warm.call(takes)
        warm.wait(apart)
    warm.wait(5)
    warm.run(60, 0.2)
    assert (warm.rejected, warm.changes) == (0, [])


def test_subscriptions_that_may_be_silent_are_no_hang(warm):
    for _ in range(100):
        warm.call(NEVER).resume(may_be_silent=True)
        warm.wait(1)
    assert not warm.changes


def test_calls_that_wait_on_their_own_side_are_no_hang(warm):
    for _ in range(100):
        warm.call(NEVER).pause()
        warm.wait(0.1)
    assert not warm.changes


@pytest.mark.parametrize("apart", [0.001, 0.05, 30])
@pytest.mark.parametrize("overlapping", [1, 8])
def test_a_healthy_circuit_admits_without_its_lock_at_any_rate(monkeypatch, apart, overlapping):
    traffic = Traffic(telemetry=None)
    monkeypatch.setattr(Engine, "decide", lambda *_: pytest.fail("it took the slow path"))
    assert traffic.run(100 * apart, 1 / apart, takes=0.9 * overlapping * apart) == 100


def test_a_hang_is_seen_though_it_fills_the_clients_pool_at_once(warm):
    for step in range(1500):
        if (permit := warm.call(NEVER)) and step >= 20:
            permit.pause()
        warm.wait(0.002)
    assert warm.trips


def test_spells_of_quick_and_of_slow_calls_surprise_it_only_once(warm):
    for _ in range(3):
        warm.run(30, 10, takes=10)
        warm.run(30, 10)
    assert len(warm.trips) == 1


def test_pollers_whose_queue_runs_empty_are_taken_for_a_hang_once_until_their_first_answer(warm):
    for _ in range(3):
        for _ in range(3):
            warm.run(5, 10, takes=20)
            warm.wait(15)
            assert warm.breaker.state == "closed"
        warm.run(1000, 0.5)
    assert len(warm.trips) == 1


@pytest.mark.parametrize("options", [{}, {"slow_after": 2}, {"slow_after": 2, "open_for": 1}])
@pytest.mark.parametrize("length", [20, 47, 200, 3600])
def test_calls_that_never_return_lock_nothing_out_and_few_probes_pile_up(options, length):
    traffic = Traffic(telemetry=None, **options)
    traffic.run(5, 10)
    while not traffic.trips:
        traffic.run(0.1, 10, NEVER)
        length -= 0.1
    assert traffic.run(length, 2, NEVER) <= 30
    traffic.run(min(length / 2, 300) + 1, 2)
    assert traffic.breaker.state == "closed"


async def test_calls_that_are_answered_while_the_loop_is_blocked_open_nothing():
    breaker = CircuitBreaker("db", slow_after=0.02)
    calls = asyncio.gather(*(breaker.acall(asyncio.sleep, 0.01) for _ in range(8)))
    await asyncio.sleep(0)
    time.sleep(0.05)
    await calls
    assert (breaker.state, breaker.snapshot().calls["slow"]) == ("closed", 8)


def test_an_unrelated_cancellation_is_judged_by_the_first_few_successes():
    traffic = Traffic(trip=NetFailures(8))
    traffic.run(5, 1, takes=1)
    permits = [traffic.call(NEVER) for _ in range(8)]
    traffic.wait(0.45)
    for permit in permits:
        permit.cancelled()
    assert traffic.breaker.state == "closed"


# Streams


@pytest.mark.parametrize("options", [{}, {"trip": NetFailures(8), "open_for": 1}])
def test_streams_that_break_after_one_item_trip_once_and_endless_ones_close_it(options):
    traffic = Traffic(**options)

    def streams(count, lasts):
        for _ in range(count):
            if permit := traffic.call(lasts, succeeds=False):
                permit.first_item()
            traffic.wait(0.1)

    streams(600, lasts=2)
    assert len(traffic.trips) == 1 and traffic.sent < 120
    streams(150, lasts=NEVER)
    assert traffic.breaker.state == "closed"


# Throttling


def test_an_overloaded_dependency_is_throttled_until_it_recovers(warm):
    assert warm.overload(30) >= 0.98 * 30 * 20
    snapshot = warm.breaker.snapshot()
    assert (snapshot.state, snapshot.cause) == ("closed", "ConnectionError")
    assert snapshot.admitted_share == pytest.approx(0.7, abs=0.05)
    assert snapshot.rejected == warm.rejected > 400
    with pytest.raises(CircuitOpenError, match=r"is closed \(throttling: \d+ of \d+ calls failed"):
        for _ in range(5):
            warm.breaker.call(int)
    warm.run(8, 60)
    snapshot = warm.breaker.snapshot()
    assert (snapshot.admitted_share, snapshot.reason, snapshot.since) == (1, None, None)
    assert not warm.changes


@pytest.mark.parametrize("every", [1, 60])
@pytest.mark.parametrize(("size", "limit"), [(100, 3), (600, 200)])
def test_bursts_over_a_limit_get_all_that_can_be_served(size, limit, every):
    traffic = Traffic(telemetry=None)
    for _ in range(8):
        served = 0
        for _ in range(size):
            if served < limit:
                served += bool(traffic.call(0.1))
            else:
                traffic.call(0.002, succeeds=False)
            traffic.wait(0.04 / size)
        assert served == limit
        traffic.wait(every)
    assert traffic.trips


def test_a_throttled_circuit_opens_if_successes_stop(warm):
    warm.overload(10)
    warm.run(3, 60, succeeds=False)
    assert len(warm.trips) == 1


@pytest.mark.parametrize("end", ["reset", "force_closed"])
def test_an_operator_can_end_throttling(warm, end):
    warm.overload(10)
    getattr(warm.breaker, end)()
    assert warm.breaker.snapshot().admitted_share == 1
    assert warm.run(1, 60) == 60


def test_throttling_has_a_start_and_an_end_and_rejections_link_to_the_start(signals):
    traffic = Traffic()
    traffic.overload(3)
    assert traffic.breaker.snapshot().trace_id
    traffic.wait(5)
    assert traffic.breaker.snapshot().reason is None

    records = [each for each in signals.logs if each["event"] == "circuit_breaker.throttle"]
    keys = "log_level", "circuit_breaker.throttling", "circuit_breaker.rejected_calls"
    assert [tuple(map(record.get, keys)) for record in records] == [
        ("warning", True, 0),
        ("info", False, traffic.rejected),
    ]
    start, _ = (span for span in signals.spans if span.name == "circuit_breaker.throttle db")
    linked = [span for span in signals.spans if span.links]
    assert len(linked) == traffic.rejected > 0
    assert {span.links[0].context.span_id for span in linked} == {start.context.span_id}
    assert all(span.attributes["circuit_breaker.reason"].startswith("throttl") for span in linked)


def test_shadow_mode_shows_throttling_and_rejects_nothing():
    traffic = Traffic(shadow=True)
    traffic.overload(20)
    snapshot = traffic.breaker.snapshot()
    assert traffic.rejected == 0 and snapshot.rejected > 100
    assert snapshot.reason.startswith("throttling") and snapshot.admitted_share < 1


# Logs


def test_an_hours_outage_logs_about_a_line_a_minute(signals):
    traffic = Traffic()
    traffic.run(3600, 0.5, succeeds=False)
    traffic.run(20, 0.5)
    lines = [each for each in signals.logs if each["log_level"] != "debug"]
    assert 55 <= len(lines) <= 75
    assert lines[-1]["circuit_breaker.state"] == "closed"
