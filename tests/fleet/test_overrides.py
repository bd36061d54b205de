import pytest

from tests.fleet.fixtures import all_become, states
from tests.support import eventually, fail
from tripwatch import CircuitOpenError


def test_an_override_reaches_all_and_says_who_and_why(fleet, signals):
    breakers = fleet.join_all("ab")
    fleet.order("open", reason="migration")
    all_become(breakers, "open")
    with pytest.raises(CircuitOpenError) as caught:
        breakers[0].call(int)
    words = "forced open: migration (by ops@desk)"
    assert caught.value.reason == words
    assert 540 < caught.value.retry_after <= 600
    fleet.settle()
    logs = [log for log in signals.logs if log["event"] == "circuit_breaker.state_change"]
    spans = [span.attributes for span in signals.spans if "state_change" in span.name]
    assert [
        tuple(fields[f"circuit_breaker.{key}"] for key in ("reason", "source", "mode"))
        for fields in logs + spans
    ] == [(words, "fleet", "forced")] * 4


def test_an_override_outlives_every_process_and_binds_the_first_call_of_a_new_one(fleet):
    (old,) = fleet.join_all("a")
    fleet.stores[old].close()
    fleet.order("open")
    with pytest.raises(CircuitOpenError):
        fleet.join("b").call(int)


def test_an_override_expires_by_itself(fleet):
    (breaker,) = fleet.join_all("a")
    fleet.order("open")
    all_become([breaker], "open")
    fleet.advance(600)
    fleet.settle()
    assert breaker.state == "closed"
    fleet.order("open", duration=0.05)
    eventually(lambda: fleet.circuit().override is None)
    assert fleet.join("b").state == "closed"


def test_close_ends_an_outage_and_keeps_circuits_from_tripping_until_reset(fleet):
    breakers = fleet.join_all("aaa")
    fail(breakers[0], 3)
    fail(breakers[1], 3)
    all_become(breakers, "open")
    fleet.order("close")
    all_become(breakers, "closed")
    for breaker in breakers:
        fail(breaker, 5)
    assert states(breakers) == ["closed"] * 3
    fleet.order("reset")
    eventually(lambda: all(each.snapshot().mode == "normal" for each in breakers))
    fail(breakers[0], 3)
    fail(breakers[1], 3)
    all_become(breakers, "open")


def test_reset_closes_a_lone_open_circuit_once(fleet):
    (breaker,) = fleet.join_all("a")
    fail(breaker, 3)
    fleet.order("reset", reason="fixed")
    all_become([breaker], "closed")
    fail(breaker, 3)
    fleet.settle()
    assert [change.reason for change in fleet.changes[breaker]][1:] == [
        "reset: fixed (by ops@desk)",
        "3 consecutive failures, last: ConnectionError",
    ]


@pytest.mark.parametrize("mishap", ["empty", "restart"])
def test_processes_put_back_an_override_that_redis_lost(fleet, mishap):
    (breaker,) = fleet.join_all("a")
    fleet.order("open", reason="migration")
    all_become([breaker], "open")
    getattr(fleet.redis, mishap)()
    order = eventually(lambda: fleet.record().get("order"))
    assert order["reason"] == "migration"
    assert 540_000 < order["expires"] - order["at"] < 601_000
    assert fleet.join("b").state == "open"
    assert len(fleet.changes[breaker]) == 1
    fleet.order("reset")
    all_become([breaker], "closed")


def test_an_old_snapshot_does_not_bring_back_an_override_that_was_reset(fleet):
    (breaker,) = fleet.join_all("a")
    fleet.order("open")
    all_become([breaker], "open")
    fleet.settle()
    fleet.redis.client.save()
    fleet.order("reset")
    all_become([breaker], "closed")
    fleet.redis.restart()
    eventually(lambda: fleet.record()["order"]["action"] == "reset")
    assert [change.new for change in fleet.changes[breaker]] == ["open", "closed"]


def test_an_override_resumes_after_a_force_or_a_reset_in_code(fleet):
    (breaker,) = fleet.join_all("a")
    fleet.order("open", reason="migration")
    all_become([breaker], "open")
    breaker.force_closed(5)
    fleet.settle()
    assert breaker.state == "closed"
    fleet.advance(5)
    all_become([breaker], "open")
    breaker.reset()
    all_become([breaker], "open")
    assert breaker.snapshot().reason == "forced open: migration (by ops@desk)"
    assert 500 < breaker.snapshot().retry_after <= 600


def test_a_reset_from_before_a_breaker_was_made_leaves_its_own_force_alone(fleet):
    fleet.join_all("a")
    fleet.order("reset")
    fleet.redis.client.save()
    fleet.redis.kill()
    late = fleet.join("b")
    late.force_open()
    fleet.redis.restart()
    eventually(lambda: fleet.stores[late].connected)
    fleet.settle()
    assert late.state == "open"
    fleet.order("reset")
    all_become([late], "closed")
