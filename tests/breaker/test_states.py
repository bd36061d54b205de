import asyncio
import pickle
import time
from contextlib import suppress

import pytest

from tests.support import boom, counts, fail
from tripwatch import (
    CallTimeoutError,
    CircuitBreaker,
    CircuitOpenError,
    ConcurrencyLimitError,
    ConsecutiveFailures,
    FailureRate,
    State,
    When,
)


def test_the_call_that_trips_raises_its_own_error(make_breaker, signals):
    breaker, error = make_breaker(), TimeoutError()
    fail(breaker, 2)
    with pytest.raises(TimeoutError) as raised:
        breaker.call(boom, error)
    assert raised.value is error
    assert counts(breaker) == {"failure": 3}
    assert signals.value("transitions", name="test") == 1


def test_a_rejection_says_why_and_for_how_long(clock):
    breaker = CircuitBreaker("payments", open_for=0.4, clock=clock)
    for _ in range(8):
        with suppress(OSError):
            breaker.call(boom, ConnectionRefusedError())
    with pytest.raises(CircuitOpenError) as rejection:
        breaker.admit()
    assert str(rejection.value) == (
        "circuit 'payments' is open (8 of 8 calls failed, last: ConnectionRefusedError); "
        "next probe in 0.4 s"
    )


@pytest.mark.parametrize(
    "error",
    [
        CircuitOpenError("a", State.OPEN, "why", 1.5),
        CircuitOpenError(name="a", state=State.HALF_OPEN, reason="why"),
        ConcurrencyLimitError("a", 3),
        CallTimeoutError("a", 2.0),
    ],
    ids=repr,
)
def test_errors_pickle(error):
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), copy.name) == (type(error), str(error), "a")


def test_calls_that_fail_after_the_trip_do_not_restart_the_wait(make_breaker, clock):
    changes = []
    breaker = make_breaker(on_state_change=changes.append)
    for permit in [breaker.admit() for _ in range(10)]:
        clock.advance(1)
        permit.fail()
    assert [change.new for change in changes] == ["open"]
    assert breaker.snapshot().retry_after == 3


def test_a_good_call_from_before_the_trip_closes_nothing(make_breaker, clock):
    breaker = make_breaker()
    early, earlier = breaker.admit(), breaker.admit()
    fail(breaker, 3)
    early.succeed()
    assert breaker.state == "open"
    clock.advance(10)
    assert breaker.state == "half_open"
    earlier.succeed()
    assert breaker.state == "half_open"


def test_counts_start_empty_after_recovery(make_ready):
    breaker = make_ready()
    breaker.admit().succeed()
    fail(breaker)
    assert breaker.state == "closed"


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"ignore": KeyError}, KeyError()),
        ({}, asyncio.CancelledError()),
        ({}, KeyboardInterrupt()),
        ({"failure_on": lambda error: isinstance(error, OSError) or 1 / 0}, KeyError()),
        ({"ignore": lambda error: isinstance(error, KeyError) and 1 / 0}, KeyError()),
    ],
)
def test_a_probe_with_no_verdict_gives_its_place_back(make_ready, options, error):
    breaker = make_ready(**options)
    with pytest.raises(type(error)):
        breaker.call(boom, error)
    assert breaker.state == "half_open"
    assert breaker.call(lambda: "in") == "in"


def test_a_probe_whose_failure_if_raises_returns_its_result_and_its_place(make_ready):
    breaker = make_ready(failure_if=lambda result: 1 / result < 0)
    assert breaker.call(lambda: 0) == 0
    breaker.call(lambda: 1)
    assert (breaker.state, counts(breaker)["ignored"]) == ("closed", 1)


def test_a_dropped_permit_gives_its_place_back(make_ready):
    breaker = make_ready()
    breaker.admit()
    breaker.admit().succeed()
    assert counts(breaker) == {"failure": 3, "ignored": 1, "success": 1}


def test_the_first_verdict_wins(make_breaker):
    breaker = make_breaker()
    with breaker.guard() as permit:
        permit.fail()
        permit.ignore()
    assert counts(breaker) == {"failure": 1}


def test_a_probe_that_never_returns_is_replaced(make_ready, clock):
    breaker = make_ready()
    hung = breaker.admit()
    clock.advance(29)
    with pytest.raises(CircuitOpenError, match="half-open") as rejection:
        breaker.admit()
    assert rejection.value.retry_after is None
    clock.advance(1)
    breaker.admit().succeed()
    hung.fail()
    assert breaker.state == "closed"


def test_a_failed_probe_reopens_though_the_window_has_emptied(make_ready):
    breaker = make_ready(trip=FailureRate(0.5, within=5))
    fail(breaker)
    assert breaker.state == "open"


def test_errors_outside_failure_on_close_the_circuit(make_ready):
    breaker = make_ready(failure_on=OSError)
    with pytest.raises(KeyError):
        breaker.call(boom, KeyError())
    assert breaker.state == "closed"


def test_a_probe_may_call_its_own_breaker(make_ready):
    breaker = make_ready()

    def probe():
        fail(breaker, 5)
        breaker.call(lambda: None)
        return breaker.state

    assert breaker.call(probe) == "half_open"
    assert (breaker.state, counts(breaker)) == ("closed", {"failure": 8, "success": 2})


def test_calls_that_never_return_trip_the_circuit(make_breaker, clock):
    breaker = make_breaker(slow_after=1)
    hung = [breaker.admit() for _ in range(3)]
    clock.advance(2)
    with pytest.raises(CircuitOpenError, match="slower than 1 s"):
        breaker.admit()
    hung[0].succeed()
    hung[1].fail()
    assert counts(breaker) == {"rejected": 1, "slow": 1, "failure": 1}


def test_an_overdue_call_counts_once(make_breaker, clock):
    breaker = make_breaker(slow_after=1)
    hung = [breaker.admit() for _ in range(2)]
    clock.advance(2)
    assert breaker.snapshot().pressure == pytest.approx(2 / 3)
    for permit in hung:
        permit.fail()
    assert breaker.snapshot().pressure == pytest.approx(2 / 3)


@pytest.mark.parametrize("jump", [3600, -3600])
def test_the_wall_clock_has_no_effect(monkeypatch, jump):
    breaker = CircuitBreaker("b", trip=ConsecutiveFailures(1), open_for=600)
    fail(breaker)
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now + jump)
    assert 500 < breaker.snapshot().retry_after <= 600


def test_a_listener_may_read_call_and_raise(make_breaker, signals):
    seen = []

    def listener(change):
        seen.append((change.name, change.old, change.new, breaker.state))
        with pytest.raises(CircuitOpenError):
            breaker.call(print)
        raise ZeroDivisionError

    breaker = make_breaker(on_state_change=listener)
    fail(breaker, 3)
    assert seen == [("test", "closed", "open", "open")]
    [fault] = [record for record in signals.logs if record["log_level"] == "error"]
    assert fault["error.type"] == "ZeroDivisionError"


def test_changes_that_a_listener_causes_are_reported_after_its_own(make_breaker):
    seen = []

    def listener(change):
        if change.new == "open":
            breaker.reset()
        seen.append(change.new)

    breaker = make_breaker(on_state_change=listener)
    fail(breaker, 3)
    assert seen == ["open", "closed"]


def test_a_faulty_predicate_spoils_neither_the_call_nor_other_rules(make_breaker, signals):
    breaker = make_breaker(trip=When(lambda counts: 1 / 0) | ConsecutiveFailures(3))
    fail(breaker, 3)
    assert breaker.state == "open"
    assert [record["event"] for record in signals.logs].count("circuit_breaker.fault") == 1


def test_a_forced_open_circuit_rejects_until_its_time_is_up(make_breaker, clock):
    breaker = make_breaker()
    breaker.force_open(60, reason="migration")
    clock.advance(45)
    with pytest.raises(CircuitOpenError, match="forced open: migration") as rejection:
        breaker.admit()
    assert rejection.value.retry_after == 15
    clock.advance(15)
    snapshot = breaker.snapshot()
    assert (snapshot.state, snapshot.mode, snapshot.last_opened) == ("closed", "normal", None)


def test_a_forced_closed_circuit_counts_failures_but_never_trips(make_breaker):
    breaker = make_breaker()
    fail(breaker, 3)
    breaker.force_closed()
    fail(breaker, 10)
    assert (breaker.state, counts(breaker)) == ("closed", {"failure": 13})
    breaker.reset()
    fail(breaker, 3)
    assert breaker.state == "open"


def test_reset_empties_the_counts_and_keeps_the_totals(make_breaker):
    breaker = make_breaker()
    fail(breaker, 2)
    breaker.reset()
    fail(breaker, 2)
    assert (breaker.state, counts(breaker)) == ("closed", {"failure": 4})


def test_a_snapshot_does_not_change(make_breaker):
    breaker = make_breaker()
    snapshot = breaker.snapshot()
    fail(breaker, 3)
    assert (snapshot.state, snapshot.calls["failure"]) == ("closed", 0)
    with pytest.raises(AttributeError):
        snapshot.state = "open"


def test_a_slow_listener_does_not_make_the_probe_slow(make_ready, clock):
    def listener(change):
        if change.new == "half_open":
            clock.advance(5)
            assert breaker.state == "half_open"

    breaker = make_ready(slow_after=1, on_state_change=listener)
    breaker.call(int)
    assert (breaker.state, counts(breaker)["success"]) == ("closed", 1)


def test_a_probe_is_still_watched_after_the_listener(make_ready, clock):
    breaker = make_ready(slow_after=1, on_state_change=lambda change: None)
    with breaker.guard():
        clock.advance(2)
        assert breaker.state == "open"


def test_a_shadow_limit_spares_as_many_calls_as_a_real_one_rejects(make_breaker, signals):
    for breaker in (make_breaker(max_concurrent=10), make_breaker(max_concurrent=10, shadow=True)):
        permits = {}
        for tick in range(1_000):
            if tick - 11 in permits:
                permits.pop(tick - 11).succeed()
            with suppress(ConcurrencyLimitError):
                permits[tick] = breaker.admit()
    assert signals.value("shadow_rejections") == signals.value("calls", outcome="rejected") == 90


def test_forcing_keeps_the_outages_count_of_rejections(make_breaker):
    changes = []
    breaker = make_breaker(on_state_change=changes.append)
    fail(breaker, 3)
    with suppress(CircuitOpenError):
        breaker.admit()
    breaker.force_open(30)
    with pytest.raises(CircuitOpenError, match=r"\(forced open\); ends in 30\.0 s"):
        breaker.admit()
    breaker.reset()
    assert changes[-1].rejected_calls == 2
