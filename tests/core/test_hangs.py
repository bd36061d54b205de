from math import inf
from types import SimpleNamespace

import pytest

from tests.core.rig import Rig
from tripwatch import Adaptive
from tripwatch.core.hangs import find_hang, note_failure
from tripwatch.core.phases import NOT_WAITING, Silence

HANG_TIME = 4


def calls(waiting=12, new=(102, 102.25, 102.5)):
    """Some calls wait from 100, and the new ones follow them."""
    starts = [100] * waiting + list(new)
    return [SimpleNamespace(started=at, waiting_since=at, may_be_silent=False) for at in starts]


def proved_at(in_flight, silence=None):
    return find_hang(silence or Silence(99, 0, []), in_flight, 200, HANG_TIME)[1]


def after_failures(failures, since=99, error_percent=0):
    """The silence, once each call has failed at its time."""
    machine = Rig(trip=Adaptive(), slow_after=HANG_TIME).machine
    phase, latency = machine.phase, machine.latency
    phase.since, phase.counter.error_percent, latency.samples = since, error_percent, 10
    for call, now in failures:
        note_failure(phase, latency, machine.policy, call, now)
    return phase.silence


def test_twelve_calls_must_wait_and_three_new_ones_for_half_the_hang_time():
    assert proved_at(calls()) == proved_at(calls(waiting=9)) == 104.5
    assert proved_at(calls(waiting=8)) == inf
    assert [proved_at(calls(), Silence(99, errors, [])) for errors in (3, 4)] == [104.5, inf]


@pytest.mark.parametrize("new", [(102, 103), (101.5, 102, 103), (102, 103, 103.05)])
def test_new_calls_must_begin_well_into_the_silence_and_apart(new):
    assert proved_at(calls(new=new)) == inf


def test_the_twelfth_call_must_have_waited_too():
    assert proved_at(calls(8, (102, 102.25, 102.5, 110))) == 112


def test_it_lasts_from_the_oldest_call_that_began_after_the_last_success():
    in_flight = calls(1, range(102, 120))
    began = [find_hang(Silence(since, 0, []), in_flight, 200, HANG_TIME)[0] for since in (99, 100)]
    assert began == [100, 102]


def test_new_calls_are_timed_from_the_first_call_that_waits():
    assert proved_at(calls(1, (*[101] * 8, 102, 102.25, 102.5))) == 104.5


def test_no_call_is_looked_at_until_the_next_check_could_be_too_late():
    assert find_hang(Silence(99, 0, []), None, 101.5, HANG_TIME) == (inf, inf)
    assert find_hang(Silence(99, 0, []), calls(), 102, HANG_TIME) == (100, 104.5)


def test_a_paused_call_shows_demand_but_does_not_wait():
    for waiting, index, field, value, expected in (
        (10, -1, "waiting_since", NOT_WAITING, 104.5),
        (10, -1, "may_be_silent", True, inf),
        (9, 0, "waiting_since", NOT_WAITING, inf),
    ):
        in_flight = calls(waiting)
        setattr(in_flight[index], field, value)
        found = find_hang(Silence(99, 0, []), in_flight, 200, HANG_TIME)
        assert found == (inf if expected == inf else 100, expected)


@pytest.mark.parametrize("index", [0, -1])
def test_a_quick_failure_was_an_answer_and_a_timeout_was_not(index):
    for took, expected in ((1.9, inf), (2, 104.5)):
        in_flight = calls(waiting=9)
        call = in_flight.pop(index)
        assert proved_at(in_flight, after_failures([(call, call.started + took)])) == expected


def test_it_keeps_only_the_timeouts_that_it_needs():
    failed = calls(0, [101, 100, *range(102, 200)])
    failed[0].may_be_silent = True
    silence = after_failures([(call, 300) for call in failed], since=100, error_percent=2)
    assert silence.timed_out == list(range(102, 119))
