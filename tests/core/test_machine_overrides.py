"""What operators and the fleet do to a circuit."""

import pytest

from tests.core.rig import Rig
from tripwatch import Backoff, ConsecutiveFailures, FailureCount, State, StateChange
from tripwatch.core.phases import RemoteOrigin, admitted_share, pressure

REMOTE = RemoteOrigin()
DOUBLING = Backoff(1, factor=2, limit=8, jitter=0)


def forced(state, duration=None, reason="", **options):
    rig = Rig(**options)
    rig.machine.force(rig.now, state, duration, reason)
    return rig


def readings(rig):
    phase = rig.machine.phase
    return rig.retry_after, pressure(phase, rig.now), admitted_share(phase, rig.now)


def test_forced_open_rejects_for_as_long_as_it_stands_and_is_no_trip():
    rig = forced(State.OPEN, reason="upgrade")
    assert rig.event == StateChange("db", "closed", "open", "forced open: upgrade", mode="forced")
    assert not rig.event.is_trip
    assert rig.wait(1e6).refusal() == "forced open: upgrade"
    assert (rig.machine.mode, rig.machine.phase.outage.since) == ("forced", 1000)


def test_forced_closed_never_trips():
    rig = forced(State.CLOSED, slow_after=1)
    for _ in range(5):
        rig.fail()
        rig.start()
    assert rig.wait(5).state == "closed"
    assert [change.event.reason for change in rig.changes] == ["forced closed"]


@pytest.mark.parametrize(("state", "share"), [(State.OPEN, 0.05), (State.CLOSED, 1)])
def test_a_forced_state_expires_to_closed_and_ramps_up_only_from_open(state, share):
    rig = forced(state, 5, ramp_up=10)
    assert rig.event.wait == 5
    assert (rig.wait(4.5).state, rig.machine.mode) == (state, "forced")
    ticket = rig.wait(0.5).start()
    assert rig.event == StateChange("db", state, "closed", "the forced state expired", "forced")
    assert rig.changes[-1].cause is ticket
    assert (rig.machine.mode, readings(rig)[2]) == ("normal", share)


def test_a_forced_state_forgets_the_failed_rounds_before_it():
    rig = Rig(open_for=DOUBLING)
    for _ in range(3):
        rig.ready().fail()
    rig.machine.force(rig.now, State.OPEN, 5, "")
    assert rig.wait(5).trip().event.wait == 2


def test_forcing_keeps_the_count_of_calls_rejected_since_the_circuit_was_closed():
    rig = Rig().trip()
    assert rig.refusal()
    rig.machine.force(rig.now, State.OPEN, None, "")
    assert rig.refusal()
    rig.machine.close(rig.now, "reset")
    assert rig.event.rejected_calls == 2


def test_a_shadow_circuit_says_so():
    assert Rig(shadow=True).trip().event.mode == "shadow"


def test_a_reset_closes_at_once_and_starts_the_backoff_afresh():
    rig = Rig(open_for=DOUBLING, ramp_up=10).trip()
    rig.machine.close(rig.now, "reset")
    assert rig.event == StateChange("db", "open", "closed", "reset")
    assert rig.trip().event.wait == 1


def test_a_reset_while_closed_silently_forgets_counts_calls_and_the_ramp():
    rig = Rig(ramp_up=10).recovered()
    rig.wait(9).fail()
    old = rig.start()
    rig.changes.clear()
    rig.machine.close(rig.now, "reset")
    assert readings(rig) == (None, 0, 1)
    rig.fail(old)
    rig.fail()
    assert (rig.state, rig.changes) == ("closed", [])


@pytest.mark.parametrize(
    "tell",
    [
        lambda rig: rig.machine.force(rig.now, State.OPEN, 5, "", REMOTE),
        lambda rig: rig.machine.close(rig.now, "recovered", REMOTE),
        lambda rig: rig.machine.hold_open(rig.now, 5, "down", REMOTE),
    ],
)
def test_news_from_the_fleet_is_marked_with_its_origin(tell):
    tell(rig := Rig().ready())
    assert (rig.event.source, rig.changes[-1].cause) == ("fleet", REMOTE)


def test_the_fleet_opens_a_closed_circuit_as_a_trip():
    rig = Rig()
    rig.machine.hold_open(rig.now, 4, "down", REMOTE)
    assert rig.event == StateChange("db", "closed", "open", "down", source="fleet", wait=4)
    assert (rig.refusal(), rig.machine.phase.outage.since) == ("down", rig.now)
    assert rig.wait(4).state == "half_open"


def test_a_relapse_heard_from_the_fleet_grows_the_backoff():
    rig = Rig(open_for=DOUBLING).recovered()
    rig.machine.hold_open(rig.now, 4, "down", REMOTE)
    rig.wait(4).fail()
    assert rig.event.wait == 4


@pytest.mark.parametrize(
    ("prepare", "reasons"), [(lambda rig: rig, ["down"]), (Rig.trip, []), (Rig.ready, ["down"])]
)
def test_the_fleet_sets_the_wait_and_a_standby_delays_the_probe(prepare, reasons):
    rig = prepare(Rig())
    rig.changes.clear()
    rig.machine.hold_open(rig.now, 4, "down", REMOTE, probe_delay=2)
    assert [change.event.reason for change in rig.changes] == reasons
    assert rig.retry_after == 4
    assert (rig.wait(4).retry_after, rig.wait(1.5).state) == (None, "open")
    assert rig.wait(0.5).state == "half_open"


def test_a_forced_state_stands_against_news_of_an_outage():
    rig = forced(State.CLOSED)
    rig.machine.hold_open(rig.now, 4, "down", REMOTE)
    assert rig.state == "closed"


def test_reconfiguring_keeps_the_counts_unless_the_rule_changes():
    rig = Rig()
    rig.fail()
    rig.reconfigure(trip=ConsecutiveFailures(2), probes=3)
    assert readings(rig)[1] == 0.5
    rig.reconfigure(trip=ConsecutiveFailures(4))
    assert readings(rig)[1] == 0
    rig.fail()
    assert readings(rig)[1] == 0.25


def test_calls_stay_watched_until_slow_after_is_removed():
    kept, removed = Rig(slow_after=5), Rig(slow_after=5)
    for rig, slow_after in ((kept, 1), (removed, None)):
        rig.start()
        rig.start()
        rig.reconfigure(slow_after=slow_after)
    assert (kept.wait(2).state, removed.wait(9).state) == ("open", "closed")
    assert not removed.machine.watched
    assert removed.machine.unrestricted is removed.machine.phase


def test_switching_slow_after_on_watches_the_calls_still_waiting_oldest_first():
    rig = Rig()
    stale = rig.start()
    rig.machine.close(rig.now, "reset")
    rig.deliver(stream := rig.start())
    older, newer = rig.start(), rig.wait(1).start()
    rig.in_flight[:] = newer, stream, stale, older
    rig.reconfigure(slow_after=5)
    assert list(rig.machine.watched) == [older, newer]
    assert rig.wait(6).state == "open"


def test_a_ramp_goes_on_until_ramp_up_is_removed():
    rig = Rig(ramp_up=10).recovered()
    rig.reconfigure(probes=2)
    assert readings(rig)[2] == 0.05
    rig.reconfigure(ramp_up=None)
    assert readings(rig)[2] == 1


def test_lowering_probes_to_those_that_passed_closes_the_circuit():
    rig = Rig(probes=3).ready()
    rig.succeed()
    rig.reconfigure(probes=2)
    assert rig.state == "half_open"
    rig.reconfigure(probes=1)
    assert (rig.event.reason, rig.machine.phase.since) == ("1 probe passed", rig.now)


def test_each_phase_gives_its_wait_pressure_and_admitted_share():
    assert readings(Rig()) == (None, 0, 1)
    assert readings(Rig().trip().wait(3)) == (7, 1, 0)
    assert readings(Rig().ready()) == (None, 1, 0)
    assert readings(forced(State.OPEN)) == (None, 0, 0)
    assert readings(forced(State.OPEN, 5).wait(2)) == (3, 0, 0)
    assert readings(forced(State.CLOSED, 5)) == (None, 0, 1)


def test_the_gap_between_calls_is_the_whole_outage_until_one_is_seen():
    rig = Rig().trip().wait(4)
    assert rig.machine.phase.outage.call_gap(rig.now) == 4


def test_pressure_is_read_at_the_time_given():
    rig = Rig(trip=FailureCount(2, within=5))
    rig.fail()
    assert [readings(rig)[1], readings(rig.wait(6))[1]] == [0.5, 0]
