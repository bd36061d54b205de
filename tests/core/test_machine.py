"""What calls and time do to a circuit."""

import math

import pytest

from tests.core.rig import Rig
from tripwatch import Backoff, ConsecutiveFailures, FailureCount, FailureRate, StateChange, When

DOUBLING = Backoff(1, factor=2, limit=8, jitter=0)
TRIPPED = "2 consecutive failures, last: Boom"


def test_a_trip_is_announced_with_its_cause_numbers_and_wait():
    rig = Rig()
    rig.fail()
    assert (rig.state, rig.changes) == ("closed", [])
    rig.fail(last := rig.start())
    [change] = rig.changes
    numbers = {"consecutive_failures": 2}
    assert change.event == StateChange("db", "closed", "open", TRIPPED, wait=10, numbers=numbers)
    assert (change.cause, change.outage.cause) == (last, "Boom")
    assert change.event.is_trip


def test_an_open_circuit_rejects_until_the_moment_its_wait_ends():
    rig = Rig().trip()
    assert [rig.refusal(), rig.wait(9.5).refusal()] == [TRIPPED, TRIPPED]
    probe = rig.wait(0.5).start()
    assert rig.event == StateChange(
        "db", "open", "half_open", "the wait has passed", rejected_calls=2
    )
    assert rig.changes[-1].cause is probe


@pytest.mark.parametrize(("probes", "reason"), [(1, "1 probe passed"), (2, "2 probes passed")])
def test_as_many_successes_as_probes_close_it(probes, reason):
    rig = Rig(probes=probes).ready()
    tickets = [rig.start() for _ in range(probes)]
    for ticket in tickets:
        assert (rig.state, rig.refusal()) == ("half_open", TRIPPED)
        rig.succeed(ticket)
    assert rig.event == StateChange("db", "half_open", "closed", reason, rejected_calls=probes)
    assert rig.changes[-1].cause is tickets[-1]


def test_one_failed_probe_reopens_within_the_same_outage():
    rig = Rig(probes=2).ready()
    rig.succeed()
    rig.fail(probe := rig.start())
    assert rig.event == StateChange("db", "half_open", "open", "a probe failed: Boom", wait=10)
    assert rig.changes[-1].cause is probe
    assert not rig.event.is_trip
    assert rig.changes[-1].outage is rig.changes[0].outage
    assert rig.refusal() == TRIPPED


def test_an_ignored_probe_gives_its_place_back():
    rig = Rig().ready()
    for _ in range(5):
        rig.machine.released(rig.start())
    assert rig.state == "half_open"


def test_counts_start_empty_on_closing():
    rig = Rig().recovered()
    rig.fail()
    assert rig.state == "closed"


def test_a_success_reaches_the_rule_with_its_time():
    rig = Rig(trip=FailureRate(0.5, within=5, min_calls=2))
    rig.succeed()
    rig.fail()
    assert rig.event.numbers == {"failures": 1, "calls": 2}


def test_results_from_before_a_change_move_nothing():
    rig = Rig()
    old = [rig.start() for _ in range(6)]
    rig.ready()
    rig.succeed(old.pop())
    rig.deliver(old.pop())
    rig.fail(old.pop())
    assert rig.state == "half_open"
    rig.succeed()
    for ticket in old:
        rig.fail(ticket)
    assert [change.event.new for change in rig.changes] == ["open", "half_open", "closed"]


def test_probes_of_an_earlier_round_move_nothing():
    rig = Rig(probes=3).ready()
    late_success, late_failure = rig.start(), rig.start()
    rig.fail()
    rig.wait(10).succeed()
    rig.succeed()
    rig.succeed(late_success)
    rig.fail(late_failure)
    assert rig.state == "half_open"


def test_an_unanswered_probe_loses_its_place_but_its_result_still_counts():
    rig = Rig().ready()
    hung = rig.start()
    assert rig.wait(29.5).refusal()
    rig.wait(0.5).start()
    rig.succeed(hung)
    assert rig.state == "closed"


def test_past_twice_the_probes_hung_each_next_one_waits_longer_up_to_five_minutes():
    rig = Rig(probes=3).ready()
    for _ in range(2):
        for _ in range(3):
            rig.start()
        rig.wait(30)
    covered = 60
    rig.start()
    for _ in range(9):
        pause = min(0.45 * covered, 300)
        assert rig.wait(pause - 0.01).refusal()
        rig.wait(0.02).start()
        covered += pause + 0.01
    assert pause == 300


def test_hung_probes_are_counted_across_rounds_until_they_answer():
    rig = Rig(slow_after=1, open_for=0.25).ready()
    hung = []
    for _ in range(2):
        hung.append(rig.start())
        assert rig.wait(1.25).state == "open"
        rig.wait(0.25)
    assert (rig.state, rig.refusal()) == ("half_open", TRIPPED)
    rig.fail(hung[0])
    assert rig.refusal() is None


def test_a_probe_that_was_given_up_on_counts_as_hung_until_it_is_released():
    rig = Rig(open_for=1).ready()
    for _ in range(2):
        rig.fail(probe := rig.start())
        rig.machine.mark_still_running(probe)
        rig.wait(1)
    assert rig.refusal()
    rig.machine.released(probe)
    rig.succeed()
    rig.machine.mark_still_running(probe)
    assert rig.state == "closed"


def test_the_interval_runs_from_the_newest_hung_probe_whichever_was_given_up_on_last():
    rig = Rig().ready()
    older = rig.start()
    rig.wait(100).start()
    rig.fail(older)
    rig.machine.mark_still_running(older)
    assert rig.wait(44).refusal()
    rig.wait(1).start()


def test_a_paused_call_is_timed_from_its_restart():
    rig = Rig(slow_after=1).ready()
    rig.pause(probe := rig.start())
    assert rig.wait(5).state == "half_open"
    rig.resume(probe)
    assert (rig.wait(1).state, rig.wait(0.5).state) == ("half_open", "open")


def test_a_call_that_waits_anew_is_the_last_to_become_overdue_and_an_ignored_one_never():
    rig = Rig(slow_after=1)
    first, second = rig.start(), rig.start()
    rig.resume(first)
    assert list(rig.machine.watched) == [second, first]
    rig.ignore(second)
    assert list(rig.machine.watched) == [first]


@pytest.mark.parametrize(("waited", "is_paused"), [(0.5, False), (1, False), (5, True)])
def test_a_first_item_in_time_is_a_success_after_that_wait(waited, is_paused):
    rig = Rig(slow_after=1, trip=ConsecutiveFailures(1))
    stream = rig.start()
    if is_paused:
        rig.pause(stream)
    rig.wait(waited).deliver(stream)
    latency = rig.machine.latency
    assert stream.first_item_after == latency.average == (0 if is_paused else waited)
    assert (rig.state, latency.last_success) == ("closed", rig.now)


def test_a_quick_first_item_frees_its_probes_slot():
    rig = Rig(probes=2).ready()
    rig.deliver(rig.start())
    assert not rig.machine.phase.probe_slots


def test_a_restart_watches_no_call_that_cannot_become_overdue():
    untimed, moved_on = Rig(), Rig(slow_after=1)
    tickets = untimed.start(), moved_on.start()
    for rig, ticket in zip((untimed, moved_on.trip()), tickets, strict=True):
        rig.pause(ticket)
        rig.resume(ticket)
        assert not rig.machine.watched


def test_a_call_counts_as_soon_as_it_is_overdue_and_only_once():
    rig = Rig(slow_after=1.5)
    first = rig.start()
    second = rig.wait(1).start()
    assert rig.wait(1.5).state == "closed"
    rig.fail(first)
    assert rig.state == "closed"
    assert rig.wait(0.25).state == "open"
    assert rig.event.reason == "2 consecutive failures, last: slower than 1.5 s"
    assert rig.changes[-1].cause is second


def test_an_answered_call_never_becomes_overdue():
    rig = Rig(slow_after=1, trip=ConsecutiveFailures(1))
    rig.succeed()
    rig.machine.released(rig.start())
    rig.deliver(rig.start())
    assert not rig.machine.watched
    assert rig.wait(5).state == "closed"


def test_a_change_stops_the_watch_on_older_calls():
    rig = Rig(slow_after=1)
    rig.start()
    assert not rig.trip().machine.watched


def test_a_rule_is_told_which_failures_were_slow():
    seen = []
    rig = Rig(slow_after=1, trip=When(lambda counts: seen.append(counts.slow)))
    rig.fail()
    late = rig.start()
    rig.wait(2).fail(late)
    assert seen == [0, 1]


def test_a_streams_first_item_passes_a_probe_and_its_end_does_not_pass_another():
    rig = Rig(probes=2).ready()
    rig.deliver(stream := rig.start())
    rig.succeed(stream)
    assert rig.state == "half_open"
    rig.deliver(second := rig.start())
    assert rig.state == "closed"
    assert (rig.changes[-1].cause, rig.machine.phase.since) == (second, rig.now)


def test_a_streams_first_item_feeds_no_rule_and_its_length_is_not_slowness():
    rig = Rig(slow_after=1)
    rig.fail()
    rig.deliver(stream := rig.start())
    assert not rig.machine.is_slow(stream, rig.wait(60).now)
    rig.fail(stream)
    assert rig.event.reason == TRIPPED


@pytest.mark.parametrize(("ending", "state"), [("left", "closed"), ("ignored", "open")])
def test_a_stream_that_delivered_is_a_success_to_the_rule_if_it_is_left(ending, state):
    rig = Rig()
    rig.fail()
    rig.deliver(stream := rig.start())
    getattr(rig.machine, ending)(rig.end(stream), rig.now)
    rig.fail()
    assert rig.state == state


def test_a_late_first_item_fails_a_probe():
    rig = Rig(slow_after=1).ready()
    stream = rig.start()
    rig.wait(2).deliver(stream)
    assert rig.event.reason == "a probe failed: slower than 1 s"


def test_a_predicate_that_moves_the_circuit_itself_is_not_overruled():
    rig = Rig(trip=When(lambda _: rig.machine.close(rig.now, "reset") or True))
    rig.fail()
    assert (rig.state, rig.changes) == ("closed", [])


@pytest.mark.parametrize("renew", ["never", "by closing", "by reconfiguring"])
def test_each_new_count_knows_its_start_and_where_to_report_faults(renew):
    rule = When(lambda counts: counts.calls > 1 and 1 / 0, reset_every=5)
    rig = Rig() if renew == "by reconfiguring" else Rig(trip=rule)
    if renew == "by closing":
        rig.machine.close(rig.wait(3).now, "reset")
    rig.reconfigure(trip=rule)
    rig.fail()
    rig.wait(5).fail()
    assert [type(fault) for fault in rig.faults] == [ZeroDivisionError]


# How long it waits


def test_a_backoff_grows_with_each_failed_round_and_a_plain_wait_does_not():
    for open_for, expected in ((DOUBLING, [2, 4, 8, 8]), (3, [3, 3, 3, 3])):
        rig, waits = Rig(open_for=open_for), []
        for _ in expected:
            rig.trip().wait(rig.retry_after).fail()
            waits.append(rig.event.wait)
        assert waits == expected


def test_a_backoff_grows_with_each_trip_within_twice_its_limit_of_closing():
    rig = Rig(open_for=DOUBLING)
    assert rig.trip().event.wait == 1
    waits = [rig.recovered().wait(pause).trip().event.wait for pause in (0, 16, 16.5)]
    assert waits == [2, 4, 1]


def test_a_new_circuit_has_no_failed_rounds_to_tell_the_fleet_of():
    assert Rig().machine.failed_rounds == 0


def test_a_plain_wait_is_the_same_after_a_relapse():
    assert Rig().recovered().trip().event.wait == 10


@pytest.mark.parametrize(
    ("open_for", "took", "wait"), [(DOUBLING, 7, 14), (DOUBLING, 31, 60), (3, 7, 3)]
)
def test_a_backoff_rests_twice_as_long_as_the_failed_probe_took(open_for, took, wait):
    rig = Rig(open_for=open_for).ready()
    probe = rig.start()
    rig.wait(took).fail(probe)
    assert rig.event.wait == wait


def test_a_backoff_stretches_by_the_gap_between_the_calls_of_this_outage():
    rig = Rig(open_for=Backoff(1, factor=1, jitter=0, stretch_to=100)).trip()
    assert rig.refusal()
    rig.machine.released(rig.wait(6).start())
    rig.fail()
    assert rig.event.wait == 3 * (6 / 3)


def test_a_relapse_is_not_stretched_since_its_outage_has_seen_no_calls():
    rig = Rig(open_for=Backoff(1, factor=1, jitter=0, stretch_to=100))
    assert rig.recovered().trip().event.wait == 1


@pytest.mark.parametrize(
    ("retry_after_hint", "wait"), [(0.25, 0.5), (25, 25), (99, 60), (math.nan, 0.5)]
)
def test_a_servers_pushback_lengthens_the_wait_up_to_a_minute(retry_after_hint, wait):
    rig = Rig(trip=ConsecutiveFailures(1), open_for=0.5)
    rig.fail(retry_after_hint=retry_after_hint)
    rig.wait(60).fail(retry_after_hint=retry_after_hint)
    assert [change.event.wait for change in rig.changes] == [wait, None, wait]


def test_nothing_lengthens_a_short_wait_unasked():
    rig = Rig(trip=ConsecutiveFailures(1), open_for=Backoff(0.25, factor=1, jitter=0), slow_after=1)
    assert rig.trip().event.wait == 0.25
    rig.recovered().wait(10).start()
    assert (rig.wait(2).state, rig.event.wait) == ("open", 0.25)


# Ramping up


def test_closing_ends_the_outage_that_the_trip_announced():
    rig = Rig().recovered()
    assert (rig.changes[0].outage.reason, rig.changes[-1].outage) == (TRIPPED, None)


def test_after_an_outage_a_growing_share_is_admitted():
    rig = Rig(ramp_up=10)
    assert [rig.refusal() for _ in range(3)] == [None] * 3
    rig.recovered().start()
    assert rig.refusal() == "ramping up, admitting 5% of calls"
    rig.wait(10)
    assert [rig.refusal() for _ in range(3)] == [None] * 3


# What lets a breaker skip work


def test_admission_is_not_skipped_once_a_call_may_be_overdue():
    rig = Rig(slow_after=10)
    rig.start()
    rig.wait(4).start()
    assert rig.machine.next_due == 1010
    rig.wait(7).start()
    assert rig.machine.next_due == 1014
    rig.reconfigure(slow_after=1)
    assert rig.machine.next_due == rig.now


def test_admission_is_never_skipped_where_it_does_something():
    rig = Rig(trip=When(bool, reset_every=1))
    rig.machine.latency.samples = 10
    rig.succeed()
    assert rig.machine.unrestricted is None
    assert not rig.machine.ignores_successes


def test_admission_may_be_skipped_only_while_closed_and_not_ramping():
    rig = Rig(ramp_up=10)
    assert rig.machine.unrestricted is rig.machine.phase
    assert rig.trip().machine.unrestricted is None
    assert rig.recovered().machine.unrestricted is None
    assert rig.wait(10).state == "closed"
    assert rig.machine.unrestricted is rig.machine.phase


def test_a_success_may_be_skipped_only_while_it_would_change_nothing():
    rig = Rig()
    assert rig.machine.ignores_successes is False
    for _ in range(10):  # Until then, each success has more weight in the latency average.
        rig.succeed()
        assert rig.machine.ignores_successes is False
        rig.machine.latency.succeeded(rig.now, 0.1)
    rig.succeed()
    assert rig.machine.ignores_successes is True
    rig.fail()
    assert rig.machine.ignores_successes is False
    rig.reconfigure(trip=FailureRate(0.5, last=4))
    rig.succeed()
    assert rig.machine.ignores_successes is False


def test_an_admission_clears_stale_counts():
    seen = []
    rig = Rig(trip=When(lambda counts: seen.append(counts.calls), reset_every=5))
    first, second = rig.wait(6).start(), rig.start()
    rig.wait(4).fail(first)
    rig.wait(2).fail(second)
    assert seen == [1, 1]


def test_a_failure_reaches_the_rule_with_its_time():
    rig = Rig(trip=FailureCount(2, within=5))
    rig.fail()
    rig.wait(6).fail()
    assert rig.state == "closed"


def test_a_forked_child_holds_none_of_the_parents_calls():
    closed, probing = Rig(slow_after=1), Rig().ready()
    for rig in (closed, closed, probing):
        rig.start()
    closed.machine.forget_calls()
    probing.machine.forget_calls()
    assert closed.wait(2).state == "closed"
    assert probing.refusal() is None
