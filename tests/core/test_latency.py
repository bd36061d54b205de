import pytest

from tripwatch.core.latency import LatencyAverage


def pace_after(*durations):
    latency = LatencyAverage()
    for took in durations:
        latency.succeeded(0, took)
    return latency


def test_the_usual_call_is_assumed_until_one_is_measured():
    assert pace_after().usual == 0.2
    assert pace_after(3).usual == 3
    assert pace_after(*range(1, 11)).usual == 5.5


def test_each_later_call_moves_the_average_a_tenth_of_the_way():
    assert pace_after(*[1] * 30, 11).usual == pytest.approx(2)


def test_with_slow_after_only_a_call_that_ran_past_it_was_hung():
    assert [LatencyAverage().was_hung(5, now, 2) for now in (7, 7.5)] == [False, True]


def test_otherwise_it_must_have_run_twice_the_usual_call_and_50_ms():
    assert [pace_after(*[1] * 10).was_hung(5, now, None) for now in (6.5, 7)] == [False, True]
    assert [pace_after(*[0] * 10).was_hung(0, now, None) for now in (0.04, 0.05)] == [False, True]
    assert LatencyAverage().was_hung(-5, -4, None)


def test_a_success_meanwhile_shows_that_the_dependency_was_not_hung():
    assert not pace_after(0.1).was_hung(-1, 60, None)
