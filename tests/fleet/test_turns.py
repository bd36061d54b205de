"""The members' clocks are fake, so the time that a test takes only shortens their waits."""

import json
from contextlib import suppress

import pytest

from tests.fleet.fixtures import all_become, states
from tests.support import eventually, fail
from tripwatch import Backoff, CircuitOpenError
from tripwatch.fleet import link

TURN_TIMEOUT = 100


@pytest.fixture(autouse=True)
def long_turns(monkeypatch):
    monkeypatch.setattr(link, "TURN_TIMEOUT", TURN_TIMEOUT)
    monkeypatch.setattr(link, "KEEPS_TURN_IF_IDLE_FOR", 1000)


def outage(fleet, hosts, **options):
    breakers = fleet.join_all(hosts, **options)
    fail(breakers[0], 3)
    fail(breakers[-1], 3)
    all_become(breakers, "open")
    line_up(fleet, breakers)
    return fleet.line()


def line_up(fleet, breakers):
    def is_full():
        for breaker in breakers:
            with suppress(CircuitOpenError):
                breaker.admit().ignore()
        fleet.settle()
        return len(fleet.line()) == len(breakers)

    eventually(is_full)


def test_only_the_first_in_line_probes_and_its_success_closes_every_circuit(fleet):
    prober, *others = outage(fleet, "abcd")
    fleet.advance(1000)
    assert states([prober, *others]) == ["half_open", "open", "open", "open"]
    prober.call(int)
    all_become(others, "closed")
    last = fleet.changes[others[0]][-1]
    assert (last.source, last.reason) == ("fleet", "the fleet's probes passed")
    assert fleet.circuit().state == "closed"


def test_the_turn_rotates_between_hosts_and_those_who_wait_do_not_flap(fleet):
    breakers, probers = outage(fleet, "aabb"), []
    for _ in range(6):
        before = {each: len(fleet.changes[each]) for each in breakers}
        fleet.advance(1000)
        (prober,) = [each for each in breakers if each.state == "half_open"]
        fail(prober)
        fleet.settle()
        probers.append(prober)
        assert [each for each in breakers if len(fleet.changes[each]) > before[each]] == [prober]
    assert set(probers) == set(breakers)
    hosts = "".join(fleet.stores[each]._thread.process_id[0] for each in probers)
    assert hosts in ("ababab", "bababa")


def test_an_unused_turn_is_offered_to_more_and_more_processes(fleet):
    line = outage(fleet, "abcde")
    fleet.advance(1000)
    offered = []
    for _ in range(4):
        offered.append(states(line).count("half_open"))
        fleet.advance(TURN_TIMEOUT)
    assert offered == [1, 2, 4, 5]
    line[-1].call(int)
    all_become(line, "closed")


def test_a_probe_in_flight_puts_off_the_next_turn(fleet, monkeypatch):
    monkeypatch.setattr(link, "RENEW_EVERY", 0.05)
    prober, *_ = outage(fleet, "ab")
    fleet.advance(1000)
    permit = prober.admit()
    first = eventually(lambda: fleet.record()["outage"]["busy"])
    eventually(lambda: fleet.record()["outage"]["busy"] > first)
    permit.ignore()


def test_a_lease_delays_those_in_line(fleet, monkeypatch):
    monkeypatch.setattr(link, "TURN_TIMEOUT", 0.01)
    breakers = fleet.join_all("ab", open_for=0.01)
    fail(breakers[0], 3)
    fail(breakers[1], 3)
    eventually(lambda: fleet.record().get("outage"))
    fleet.settle()
    prober, waiting = breakers
    prober._engine.clock.advance(1)
    permit = prober.admit()
    eventually(lambda: waiting._engine.machine.phase.probe_delay > 0.1)
    permit.succeed()
    all_become(breakers, "closed")


def test_a_slow_probe_outlives_a_sick_processs_quick_failure(fleet):
    slow, sick, third = outage(fleet, "abc")
    fleet.advance(1000 + TURN_TIMEOUT)
    with slow._engine.lock:  # Or it might hear of the other's probe before it starts its own.
        sick_permit, slow_permit = sick.admit(), slow.admit()
    sick_permit.fail()
    fleet.settle()
    slow_permit.succeed()
    all_become([sick, third], "closed")


def test_the_backoff_grows_with_the_fleets_rounds_whoever_probes(fleet):
    outage(fleet, "abc", open_for=Backoff(1000, factor=2, limit=64_000, jitter=0))
    for wait in (1000, 2000, 4000):
        assert [each.snapshot().retry_after for each in fleet.line()] == pytest.approx(
            [wait] * 3, abs=60
        )
        fleet.advance(wait)
        fail(fleet.line()[0])
        fleet.settle()


def test_a_process_that_hears_late_waits_only_for_the_rest(fleet):
    outage(fleet, "ab")
    record = fleet.record()
    record["outage"]["at"] -= 900_000
    fleet.redis.client.hset(f"{fleet.client.prefix}circuits", "api", json.dumps(record))
    late = fleet.join("c")
    assert late.state == "open"
    assert 40 < late.snapshot().retry_after <= 100


def test_a_local_reset_does_not_pass_for_a_probe(fleet):
    prober, other = outage(fleet, "ab")
    fleet.advance(1000)
    assert prober.state == "half_open"
    prober.reset()
    fleet.settle()
    assert states([prober, other]) == ["open", "open"]
    assert fleet.circuit().state != "closed"


def test_an_old_recovery_does_not_close_a_new_trip(fleet):
    prober, other = outage(fleet, "ab")
    fleet.advance(1000)
    prober.call(int)
    all_become([other], "closed")
    fail(other, 3)
    fleet.settle()
    assert states([prober, other]) == ["closed", "open"]
    fail(prober, 3)
    eventually(lambda: fleet.circuit().state == "open")


def test_closing_by_the_fleet_ramps_up(fleet):
    prober, other = outage(fleet, "ab", ramp_up=60)
    fleet.advance(1000)
    prober.call(int)
    all_become([other], "closed")
    assert other.snapshot().admitted_share < 0.1


@pytest.mark.parametrize(("sparse_after", "state"), [(-1, "half_open"), (1000, "open")])
def test_only_a_process_with_sparse_calls_keeps_a_turn_that_a_sick_one_took(
    fleet, monkeypatch, sparse_after, state
):
    monkeypatch.setattr(link, "KEEPS_TURN_IF_IDLE_FOR", sparse_after)
    first, sick = outage(fleet, "ab")
    first._engine.clock.advance(1000)
    for _ in range(2):
        sick._engine.clock.advance(1000 + 5 * TURN_TIMEOUT)
        fail(sick)
        fleet.settle()
    assert first.state == state


def test_a_turn_is_not_kept_into_the_next_outage(fleet, monkeypatch):
    monkeypatch.setattr(link, "KEEPS_TURN_IF_IDLE_FOR", -1)
    first, *others = outage(fleet, "abc")
    fleet.order("reset")
    all_become([first, *others], "closed")
    for breaker in others:
        fail(breaker, 3)
    all_become([first], "open")


def test_probes_that_are_all_ignored_do_not_hold_the_others_back_for_ever(fleet, monkeypatch):
    monkeypatch.setattr(link, "RENEW_EVERY", 0.05)
    prober, _ = outage(fleet, "ab")
    fleet.advance(1000)
    permit = prober.admit()
    eventually(lambda: fleet.record()["outage"]["busy"])
    with prober._engine.lock:
        permit.ignore()
        fleet.advance(link.LONGEST_PROBE + 1)
        permit = prober.admit()
    fleet.settle()
    lease = fleet.record()["outage"]["busy"]
    fleet.settle()
    assert fleet.record()["outage"]["busy"] == lease
    permit.ignore()


def test_an_outage_that_ended_while_redis_was_away_does_not_come_back(fleet, monkeypatch):
    breakers = outage(fleet, "ab")
    monkeypatch.setattr(link, "STALE_AFTER", -1)
    fleet.redis.client.save()
    fleet.redis.kill()
    eventually(lambda: not any(store.connected for store in fleet.stores.values()))
    fleet.advance(1000 + 5 * TURN_TIMEOUT)
    for breaker in breakers:
        breaker.call(int)
    fleet.redis.restart()
    eventually(lambda: all(store.connected for store in fleet.stores.values()))
    fleet.settle()
    assert fleet.circuit().state == "closed"
    for breaker in breakers:
        assert [change.new for change in fleet.changes[breaker]] == ["open", "half_open", "closed"]
