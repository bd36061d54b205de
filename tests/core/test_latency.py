import pytest

from tripwatch.core.latency import LatencyAverage


def pace_after(*durations):
    latency = LatencyAverage()
    for took in durations:
        latency.succeeded(0, took)
    return latency


def end_silence(latency, now, length, took):
    latency.last_success = now - length
    latency.ended_silence(now, took)


def test_the_usual_call_is_assumed_until_one_is_measured():
    assert (pace_after().usual, pace_after().unanswered) == (0.2, 0)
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


def test_a_hang_is_two_seconds_or_four_usual_calls_and_a_minute_until_five_are_measured():
    paces = [0.1] * 4, [0.1] * 5, [1] * 5, [20]
    assert [pace_after(*each).hang_time(0) for each in paces] == [60, 2, 4, 80]


def test_twice_the_longest_silence_of_ten_minutes_is_no_hang():
    latency = pace_after(*[0.1] * 5)
    end_silence(latency, 1000, 5, 9)
    end_silence(latency, 1100, 5, 4)
    assert [latency.hang_time(now) for now in (1599, 1600)] == [10, 2]
    end_silence(latency, 1700, 0.5, 1.5)
    assert latency.hang_time(1700) == 2
    for now in (1800, 2000):
        end_silence(latency, now, 3, 3)
    assert latency.hang_time(2599) == 6


def test_a_slow_call_among_slow_calls_is_remembered_however_short_the_silence():
    latency = pace_after(*[8] * 5)
    end_silence(latency, 0, 0.1, 10)
    for _ in range(100):
        latency.succeeded(0, 0.1)
    assert latency.hang_time(0) == 16


def test_a_limit_is_too_short_below_the_usual_call_or_else_50_ms():
    assert [pace_after(1).is_too_short(limit) for limit in (0.9, 1)] == [True, False]
    assert [pace_after().is_too_short(limit) for limit in (0.04, 0.05)] == [True, False]
