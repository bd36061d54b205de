import math

import pytest

from tripwatch.core.counters import Overload, share_failed
from tripwatch.core.throttle import Throttle


def throttle(calls=100, successes=20, *, failure_duration=1.0, success_duration=1.0):
    overload = Overload(share_failed(0, 0), calls, successes, failure_duration)
    return Throttle(100.0, overload, success_duration, admitted=7)


def test_it_admits_a_little_over_twice_what_was_served_and_one_call_more():
    assert [throttle(100, served).share() for served in (0, 20, 50)] == [0.01, 0.45, 1]


def test_admitted_calls_are_spaced_evenly():
    spaced = throttle(10**6, 120_000)
    assert [spaced.admits(100) for _ in range(12)] == [0, 0, 0, 1] * 3
    whole = throttle(1, 1)
    assert whole.admits(100) and whole.admits(100) and whole.credit == 0


@pytest.mark.parametrize(
    ("success_duration", "pause", "kept"),
    [(1, 0.03, math.exp(-0.01)), (5, 0.1, math.exp(-0.01)), (1, 60, 0.975), (1, -9999, 1)],
)
def test_counts_fade_with_time_but_last_about_forty_calls(success_duration, pause, kept):
    fading = throttle(success_duration=success_duration)
    fading.failures = 10
    assert not fading.admits(100 + pause)
    assert (fading.offered, fading.served) == pytest.approx((100 * kept + 1, 20 * kept))
    assert fading.failures == pytest.approx(10 * kept)
    assert fading.last_call == 100 + pause


def test_it_is_over_five_seconds_after_it_last_held_calls_back():
    limiting, idle = throttle(), throttle(100, 90)
    for each in (limiting, idle):
        each.admits(102)
    assert [limiting.is_over(now) for now in (106.5, 107)] == [False, True]
    assert [idle.is_over(now) for now in (104.5, 105)] == [False, True]
    assert [throttle(success_duration=10).is_over(now) for now in (119, 120)] == [False, True]


@pytest.mark.parametrize(
    ("failure_duration", "served"), [(0.5, [91, 91, 90, 89, 90]), (1, [90, 91, 91, 91, 92])]
)
def test_a_call_is_served_from_admission_only_if_failures_come_back_sooner(
    failure_duration, served
):
    counting, seen = throttle(100, 90, failure_duration=failure_duration), []
    for step in (
        lambda: counting.admits(100),
        counting.succeeded,
        lambda: counting.failed(100, 8),
        counting.ignored,
        counting.succeeded_in_shadow,
    ):
        step()
        seen.append(counting.served)
    assert seen == served


def test_an_ignored_call_takes_its_share_of_rejections_with_it():
    ignoring = throttle(90, 20)
    ignoring.ignored()
    assert ignoring.offered == 88
    empty = throttle(1, 0, failure_duration=0)
    empty.ignored()
    assert (empty.offered, empty.served) == (1, 0)
    empty.failed(100, 8)
    assert empty.served == 0


@pytest.mark.parametrize(("served", "failures"), [(0, 8), (8, 21), (27, 70)])
def test_it_gives_up_when_under_28_percent_of_admitted_calls_succeed(served, failures):
    failing = throttle(1000, served)
    assert not any(failing.failed(101.5, 8) for _ in range(failures - 1))
    assert failing.failed(101.5, 8) == share_failed(failures, failures + served)


def test_it_is_not_judged_at_once_or_by_calls_from_before_it():
    failing = throttle(100, 0)
    assert not any(failing.failed(101.4, 8) for _ in range(20))
    assert failing.failed(200, 7) is None
    assert failing.failed(101.5, 8) == share_failed(21, 21)
    assert throttle(100, 90).judged_from == 103
