"""The machine under the default rule, wait and probes."""

from math import inf

import pytest

from tests.core.rig import Rig
from tripwatch import Adaptive, Backoff, ConsecutiveFailures, State, StateChange
from tripwatch.core import hangs
from tripwatch.core.adaptive import AdaptiveCounter, Recovery
from tripwatch.core.backoff import jitter_source
from tripwatch.core.phases import RemoteOrigin, Transition, admitted_share, outage_of, pressure

OVERLOADED = "throttling: 11 of 14 calls failed, last: Boom"


@pytest.fixture(autouse=True)
def _no_jitter(monkeypatch):
    monkeypatch.setattr(jitter_source, "random", lambda: 0)


def default(**options):
    """It has measured calls of 0.25 s, the last of them a second ago."""
    rig = Rig(**{"trip": Adaptive(), "open_for": None, "probes": None} | options)
    for _ in range(5):
        rig.machine.latency.succeeded(rig.now - 1, 0.25)
    return rig


def throttled(**options):
    rig = default(**options)
    rig.machine.phase.admitted = 100
    for step in "FFSFFSFFSFFFFF":
        rig.last = rig.start()
        (rig.fail if step == "F" else rig.succeed)(rig.last)
    rig.throttle = rig.machine.phase.throttling.throttle
    return rig


def hung(**options):
    """Calls begin a quarter of a second apart, and none is answered."""
    rig = default(**options)
    rig.calls = []
    for _ in range(12):
        rig.calls.append(rig.wait(0.25).start())
    return rig


def admitted(rig):
    return next(call for call, refusal in iter(rig.ask, None) if refusal is None)


# Throttling


def test_throttling_has_a_start_and_an_end_and_the_circuit_stays_closed():
    rig = throttled(shadow=True)
    phase, numbers = rig.machine.phase, {"failures": 11, "calls": 14}
    start = StateChange("db", State.CLOSED, State.CLOSED, OVERLOADED, "shadow", numbers=numbers)
    assert rig.changes == [Transition(start, rig.last, outage_of(phase), 1000, True)]
    assert (outage_of(phase).cause, outage_of(phase).since) == ("Boom", 1000)
    assert pressure(phase, rig.now) == 1
    assert admitted_share(phase, rig.now) == pytest.approx(7.6 / 14)
    assert rig.machine.unrestricted is None
    assert [rig.refusal() for _ in range(3)] == [OVERLOADED, OVERLOADED, None]

    call, _ = rig.wait(5).ask()
    words = "no call needs rejecting"
    end = StateChange("db", State.CLOSED, State.CLOSED, words, "shadow", rejected_calls=2)
    assert rig.changes[1:] == [Transition(end, call, None, 1005, True)]
    assert rig.machine.phase is rig.machine.unrestricted is phase
    assert (pressure(phase, rig.now), admitted_share(phase, rig.now)) == (0, 1)
    assert outage_of(phase) is None


def test_the_throttle_hears_how_calls_end():
    rig = throttled()
    rig.throttle.fails_sooner = False
    rig.succeed(admitted(rig))
    assert rig.throttle.served == 4
    call, asked = admitted(rig), rig.throttle.offered
    rig.machine.ignored(call, rig.now)
    assert rig.throttle.offered < asked


@pytest.mark.parametrize("shadow", [False, True])
def test_a_call_that_only_shadow_mode_let_in_shows_what_can_be_served(shadow):
    rig = throttled(shadow=shadow)
    rig.succeed(rig.ask()[0])
    assert rig.throttle.served == 3 + shadow


def test_a_throttled_circuit_opens_if_successes_stop():
    rig = throttled()
    while rig.wait(0.125).state == "closed":
        rig.fail(last := admitted(rig))
    end, trip = rig.changes[1:3]
    assert end.is_throttling and trip.event.is_trip
    assert (end.event.reason, end.cause, end.at) == (trip.event.reason, last, trip.at)


def test_a_reset_or_a_new_rule_ends_throttling_but_other_settings_do_not():
    rig = throttled()
    rig.machine.close(rig.now, "reset", rig.last)
    assert rig.changes[1][1:] == (rig.last, None, 1000, True) and rig.event.reason == "reset"
    rig = throttled()
    rig.reconfigure(slow_after=5)
    assert len(rig.changes) == 1
    rig.reconfigure(trip=ConsecutiveFailures(2))
    assert (rig.event.reason, rig.changes[1].at) == ("the trip rule was changed", 1000)


def test_a_ramp_and_a_throttle_both_hold_calls_back():
    rig = default(ramp_up=10, probes=1).recovered()
    rig.machine.phase.throttling = throttled().machine.phase.throttling
    assert admitted_share(rig.machine.phase, rig.now) == pytest.approx(0.05 * 7.6 / 14)


def test_rejections_are_counted_afresh_after_a_fork_or_a_switch_of_shadow():
    rig = default().trip()
    outage = rig.machine.phase.outage
    rig.refusal(), rig.refusal(), rig.reconfigure(slow_after=9)
    assert outage.rejected == 2
    rig.reconfigure(shadow=True), rig.refusal()
    assert (outage.rejected, outage.call_gap(rig.now + 6)) == (1, 2)
    rig.machine.forget_calls()
    assert (outage.rejected, outage.call_gap(rig.now + 6)) == (0, 2)


# Counting


def test_ignored_calls_are_not_taken_for_successes():
    rig = default()
    for _ in range(8):
        rig.machine.ignored(rig.start(), rig.now)
        rig.fail()
    assert rig.state == "open"


def test_the_rule_is_told_how_long_failures_take():
    rig = default()
    call = rig.start()
    rig.wait(8).fail(call)
    assert rig.machine.phase.counter.failure_duration == 2


def test_the_cause_is_the_commonest_error_since_the_pressure_was_last_zero():
    rig = Rig(trip=ConsecutiveFailures(4), slow_after=1)
    for error in ("Old", "Old", "Old", None, "New", "New", "New", "Last"):
        rig.machine.failed(rig.start(), rig.now, error) if error else rig.succeed()
    assert rig.machine.phase.outage.cause == "New"
    rig = Rig(slow_after=1)
    rig.start(), rig.start()
    assert rig.wait(2).state == "open" and rig.machine.phase.outage.cause == "slow"


@pytest.mark.parametrize(("script", "did_well"), [("SS", 1), ("FSS", 1), ("FFSS", 0), ("SFFSS", 1)])
def test_the_rule_is_told_how_the_last_outage_went(script, did_well):
    rig, failed_for = default().trip(), float("-inf")
    rig.refusal()
    for step in script:
        (rig.wait(6).fail if step == "F" else rig.wait(6).succeed)()
        failed_for = rig.now - 1000 if step == "F" else failed_for
    assert rig.machine.phase.counter.recovery == Recovery(rig.now, failed_for, 1, did_well, 0.25)


# Hangs


def test_silence_opens_the_circuit_and_a_late_answer_closes_it():
    rig = hung(ramp_up=10)
    assert rig.wait(0.75).state == "closed"
    call, reason = rig.wait(0.25).ask()
    assert (reason, rig.event.numbers) == (
        "no call was answered for 3.8 s",
        {"unanswered_for": 3.8},
    )
    _, cause, outage, *_ = rig.changes[-1]
    assert (cause, outage.cause, outage.since) == (call, "unanswered", rig.now)
    rig.fail(rig.calls[0])
    rig.succeed(rig.calls[0])
    assert rig.state == "open"
    rig.succeed(rig.calls[1])
    assert (rig.state, rig.event.reason) == ("closed", "a late answer came")
    assert rig.changes[-1].cause is rig.calls[1] and rig.machine.phase.ramp


def test_a_late_answer_withdraws_no_trip_for_failures():
    rig = default()
    call = rig.start()
    rig.trip().succeed(call)
    assert rig.state == "open"


@pytest.mark.parametrize(
    "answer",
    [
        lambda rig, call: rig.succeed(call),
        lambda rig, call: rig.deliver(call),
        lambda rig, call: rig.fail(call),
        lambda rig, call: rig.ignore(call),
        lambda rig, call: rig.pause(call),
        lambda rig, call: setattr(call, "may_be_silent", True),
        lambda rig, call: (rig.in_flight.clear(), rig.machine.forget_calls()),
        lambda rig, call: rig.reconfigure(trip=ConsecutiveFailures(9)),
    ],
)
def test_what_is_no_silence(answer):
    rig = hung()
    answer(rig, rig.calls[-1])
    assert rig.wait(60).state == "closed"


def test_a_resumed_call_waits_again():
    rig = hung()
    rig.pause(rig.calls[-1])
    rig.resume(rig.calls[-1])
    assert rig.wait(1).state == "open"


def test_only_the_default_rule_hears_silence_and_never_before_slow_after():
    assert hung(trip=ConsecutiveFailures(2)).wait(60).state == "closed"
    rig = hung(slow_after=30).wait(15)
    for _ in range(3):
        rig.wait(0.25).start()
    assert rig.wait(14.75).state == "closed"
    assert rig.wait(0.25).state == "open" and rig.machine.phase.outage.cause == "unanswered"


@pytest.mark.parametrize(("calls", "state"), [(13, "closed"), (14, "open")])
def test_recent_errors_raise_the_number_of_calls_that_must_wait(calls, state):
    rig = default()
    rig.fail(), rig.wait(1).succeed()
    for _ in range(calls):
        rig.wait(0.25).start()
    assert rig.wait(60).state == state


def test_calls_in_flight_are_looked_at_only_in_a_silence_and_then_once_a_second(monkeypatch):
    rig, looks = default(), []
    monkeypatch.setattr(hangs, "find_hang", lambda *_: looks.append(rig.now) or (inf, inf))
    for _ in range(20):
        rig.wait(5).start(), rig.succeed()
    began = rig.now
    for _ in range(24):
        rig.wait(0.25).start()
    assert [at - began for at in looks] == [3.25, 4.25, 5.25]


def test_a_silence_that_ended_well_is_normal_unless_its_call_is_stale():
    for is_stale, hang_time in ((False, 10), (True, 2)):
        rig = default()
        call = rig.start()
        if is_stale:
            rig.machine.close(rig.now, "reset"), rig.start()
        rig.wait(5).succeed(call)
        assert rig.machine.latency.hang_time(rig.now) == hang_time


@pytest.mark.parametrize(("begins_after", "hang_time"), [(1.75, 40), (2, 2)])
def test_a_call_that_waits_long_just_after_a_hang_is_a_long_poll_for_good(begins_after, hang_time):
    rig = hung().wait(1)
    assert rig.state == "open"
    rig.succeed(rig.calls[0])
    poll, shorter = rig.wait(begins_after).start(), rig.start()
    rig.wait(20).succeed(poll)
    shorter.waiting_since += 5
    rig.succeed(shorter)
    assert rig.machine.latency.hang_time(rig.now + 10**6) == hang_time


def test_a_long_wait_for_a_first_item_is_normal_too():
    rig = default()
    stream = rig.start()
    rig.wait(8).deliver(stream)
    assert rig.machine.latency.hang_time(rig.now) == 16


def test_calls_that_timed_out_count_among_those_that_wait():
    rig = hung().wait(0.5)
    rig.fail(rig.calls[0])
    assert rig.wait(60).state == "open"


def test_a_long_wait_after_any_other_outage_is_forgotten():
    rig = default(probes=1).recovered()
    call = rig.start()
    rig.wait(20).succeed(call)
    assert rig.machine.latency.hang_time(rig.now + 601) == 2


# Bursts


def after_burst(is_served=True, **options):
    """The circuit opened at 1000, rejected two calls, and its wait ends at 1000.25."""
    rig = default(**options)
    rig.calls = rig.start(), rig.start()
    rig.trip().machine.phase.until = 1000.25
    rig.refusal(), rig.refusal()
    if is_served:
        rig.succeed(rig.calls[0])
    return rig.wait(0.25)


def test_a_burst_that_was_partly_served_needs_no_probes_once_it_has_ended():
    rig = after_burst()
    assert rig.wait(0.375).state == "half_open"
    call = rig.wait(0.125).start()
    assert (rig.state, rig.event.reason) == (
        "closed",
        "a burst has ended, and part of it was served",
    )
    assert rig.changes[-1][1::2] == (call, rig.now)
    assert rig.machine.phase.counter.recovery.probes_did_well
    rig = after_burst()
    call = rig.wait(60).start()
    assert call.phase.state == "closed" and rig.changes[-1].cause is call


@pytest.mark.parametrize(
    "options", [{"is_served": False}, {"open_for": 0.25}, {"trip": ConsecutiveFailures(2)}]
)
def test_without_a_later_success_or_with_settings_it_is_probed(options):
    assert after_burst(**options).wait(60).state == "half_open"


@pytest.mark.parametrize("is_served_later", [False, True])
def test_after_a_failed_probe_a_call_must_succeed_again(is_served_later):
    rig = after_burst()
    rig.fail()
    if is_served_later:
        rig.succeed(rig.calls[1])
    assert (rig.wait(60).state == "closed") == is_served_later


def test_a_pause_that_is_usual_for_the_traffic_ends_no_burst():
    rig = after_burst()
    rig.machine.phase.until = 1002
    assert [rig.wait(pause).state for pause in (5.5, 0.25)] == ["half_open", "closed"]


def test_a_probe_under_way_broken_streams_and_the_fleets_failed_probes_keep_it_half_open():
    (rig := after_burst()).start()
    assert rig.wait(60).state == "half_open"
    rig = after_burst()
    rig.machine.phase.outage.min_stream_time = 2
    assert rig.wait(60).state == "half_open"
    for rounds, state in ((0, "closed"), (1, "half_open")):
        rig = after_burst()
        rig.machine.adopt_failed_rounds(rounds)
        assert rig.wait(60).state == state


# The default wait and probes


def test_the_wait_follows_the_traffic_and_carries_on_after_a_quick_relapse():
    rig = default().trip()
    assert rig.retry_after == pytest.approx(0.1)
    rig.refusal(), rig.wait(1).fail()
    assert rig.retry_after == 1
    for healthy_for, rounds in ((3, 2), (3.5, 0)):
        rig.wait(5).succeed(), rig.succeed()
        rig.wait(healthy_for).machine.phase.counter.recovery = None
        assert rig.trip().machine.failed_rounds == rounds


def test_probes_take_turns_but_not_behind_one_that_hangs():
    rig = default().trip().wait(0.5)
    first = rig.start()
    assert rig.wait(1.5).refusal()
    rig.wait(0.5).succeed()
    rig.succeed()
    assert rig.state == "closed" and first.phase.passed == 2


@pytest.mark.parametrize(
    ("options", "idle"), [({"open_for": 0.5}, 0.5), ({"probes": 2}, 0.5), ({}, 1.125)]
)
def test_two_go_at_once_after_idle_time_or_with_settings(options, idle):
    rig = default(**options).trip().wait(idle)
    assert [bool(rig.refusal()) for _ in range(3)] == [False, False, True]
    assert bool(rig.wait(2).refusal()) == bool(options)


@pytest.mark.parametrize(
    ("others", "probes", "rest"), [(0, None, 20), (1, None, 5), (3, 2, 5), (0, 2, 20), (2, 2, 10)]
)
def test_slow_probes_leave_two_callers_in_three_free(others, probes, rest):
    rig = default(probes=probes)
    rig.in_flight += [None] * others
    probe = rig.trip().wait(0.5).start()
    rig.wait(10).fail(probe)
    assert rig.retry_after == rest


def test_that_interval_also_holds_behind_a_probe_that_hangs_but_only_for_the_default_wait():
    rig = default()
    probe = rig.trip().wait(0.5).start()
    rig.wait(10).fail(probe)
    rig.wait(20).start()
    assert rig.wait(29).refusal()
    rig.wait(1).start()
    rig = default(open_for=Backoff(), probes=1, probe_timeout=2)
    probe = rig.trip().wait(0.5).start()
    rig.wait(10).fail(probe)
    for pause in (20, 2, 2):
        rig.wait(pause).start()


def test_probes_that_are_known_to_time_out_are_not_spaced_ever_further():
    rig = default()
    rig.in_flight += [None] * 100
    probe = rig.trip().wait(0.5).start()
    rig.wait(30).fail(probe)
    rig.wait(5).start()
    for _ in range(18):
        rig.wait(2).start()
    assert rig.wait(2).refusal()


# Streams


def on_trial(lasted=3, **options):
    """The circuit was opened by a stream that broke, and one probe has given an item."""
    rig = Rig(trip=ConsecutiveFailures(1), **options)
    rig.deliver(broken := rig.start())
    rig.wait(lasted).fail(broken)
    rig.probe = rig.wait(10).start()
    rig.deliver(rig.probe)
    return rig


@pytest.mark.parametrize(("lasted", "trial"), [(3, 6), (0.25, 2), (20, 30)])
def test_after_streams_broke_one_must_last_twice_as_long_to_pass(lasted, trial):
    rig = on_trial(lasted)
    assert rig.wait(trial - 0.25).refusal()
    assert rig.wait(0.25).state == "closed" and rig.changes[-1].cause is rig.probe
    assert rig.changes[-1].at == rig.now


def test_a_stream_on_trial_passes_once_when_it_ends_well_or_is_left():
    for end in ("succeeded", "left", "ignored"):
        rig = on_trial()
        getattr(rig.machine, end)(rig.probe, rig.now)
        assert rig.state == "closed" and rig.changes[-1][1::2] == (rig.probe, rig.now)
    rig = on_trial(probes=2)
    assert rig.wait(6).state == rig.wait(1).state == "half_open"
    rig.succeed(rig.probe)
    assert rig.state == "half_open"


def test_a_stream_on_trial_that_is_gone_frees_its_slot():
    for forget in (lambda rig: rig.machine.released(rig.probe), lambda r: r.machine.forget_calls()):
        forget(rig := on_trial())
        assert (rig.refusal(), rig.wait(20).state) == (None, "half_open")


def test_the_trial_follows_the_last_failure():
    rig = on_trial()
    rig.wait(5).fail(rig.probe)
    assert rig.machine.phase.outage.min_stream_time == 10
    rig.wait(10).fail()
    rig.deliver(rig.wait(10).start())
    assert rig.state == "closed"


def test_a_late_first_item_is_no_break():
    rig = Rig(trip=ConsecutiveFailures(1), slow_after=1)
    call = rig.start()
    rig.wait(2).deliver(call)
    assert rig.machine.phase.outage.min_stream_time == 0


def test_an_ignored_probe_that_gave_no_item_passes_nothing():
    rig = Rig().ready()
    rig.machine.ignored(rig.start(), rig.now)
    assert rig.state == "half_open"


# Other details


@pytest.mark.parametrize("method", ["pause", "unwatch"])
def test_a_call_that_is_not_watched_keeps_no_other_from_being_overdue(method):
    rig = Rig(slow_after=1, trip=ConsecutiveFailures(1))
    (rig.pause if method == "pause" else rig.machine.unwatch)(call := rig.start())
    assert rig.wait(5).state == "closed"
    assert call.waited(rig.now) == (0 if method == "pause" else 5)
    rig.start()
    assert rig.wait(2).state == "open"


def test_a_trip_for_silence_has_the_usual_first_wait():
    rig = hung().wait(1)
    assert (rig.state, rig.retry_after) == ("open", pytest.approx(0.1))


def test_a_second_of_idle_time_is_enough_for_two_probes_at_once():
    rig = default().trip()
    rig.now = rig.machine.phase.until = 1001
    assert not any(rig.wait(pause).refusal() for pause in (1, 0))


def test_a_half_open_circuit_knows_when_it_was_last_used_and_changes_know_their_time():
    rig = Rig().trip().wait(15)
    assert (rig.state, rig.machine.phase.last_call, rig.changes[-1].at) == ("half_open", 1010, 1015)
    rig.start()
    assert rig.machine.phase.last_call == 1015
    rig.machine.close(rig.now, "reset")
    assert rig.changes[-1].at == 1015


def test_a_fixed_wait_carries_no_rounds_into_the_next_outage():
    assert Rig().recovered().trip().machine.failed_rounds == 0


def test_overrides_and_the_fleet_are_causes_too():
    rig = Rig()
    rig.machine.hold_open(rig.now, 1, "down", RemoteOrigin(), probe_delay=50)
    assert rig.machine.phase.outage.cause == "fleet"
    rig.machine.adopt_failed_rounds(7), rig.machine.cancel_probe_delay()
    assert (rig.machine.failed_rounds, rig.wait(1).state) == (7, "half_open")
    rig.machine.force(rig.now, State.OPEN, None, "")
    assert rig.machine.phase.outage.cause == "forced"


def test_a_lower_slow_after_makes_calls_overdue_at_once():
    rig = Rig(slow_after=10, trip=ConsecutiveFailures(1))
    rig.start()
    rig.wait(5).reconfigure(slow_after=1)
    assert rig.state == "open"


def test_the_rule_is_told_of_other_calls_and_of_the_usual_latency(monkeypatch):
    heard = []
    monkeypatch.setattr(AdaptiveCounter, "failed", lambda _, now, failure: heard.append(failure))
    for rig in (default(), Rig(trip=Adaptive())):
        rig.in_flight += [None] * 3
        rig.fail()
    assert [failure[-2:] for failure in heard] == [(3, 0.25), (3, float("inf"))]
