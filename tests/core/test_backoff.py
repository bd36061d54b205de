import math
import random
from datetime import timedelta

import pytest

from tripwatch import Backoff
from tripwatch.core.backoff import jitter_source, paced_wait


def test_the_wait_grows_by_its_factor_up_to_its_limit_however_long_the_outage():
    backoff = Backoff(timedelta(seconds=2), factor=3, limit=60, jitter=0)
    assert [backoff.wait(n) for n in (0, 1, 2, 3, 4, 10**9)] == [2, 6, 18, 54, 60, 60]


def test_the_default_limit_is_thirty_first_waits_and_at_least_three_seconds():
    assert Backoff() == Backoff(0.1, factor=1.2, limit=3, jitter=0.2)
    assert [Backoff(initial).limit for initial in (0.01, 10)] == [3, 300]
    assert Backoff(10, limit=10).limit == 10


def test_jitter_takes_up_to_its_share_off(monkeypatch):
    draws = iter([0, 0.5, 1])
    monkeypatch.setattr(jitter_source, "random", lambda: next(draws))
    assert [Backoff(8, jitter=0.25).wait(0) for _ in range(3)] == [8, 7, 6]


def test_jitter_leaves_the_applications_random_sequence_alone():
    before = random.getstate()
    Backoff().wait(0)
    assert random.getstate() == before


def test_sparse_calls_stretch_the_wait_to_turn_three_away_for_each_round():
    backoff = Backoff(1, factor=1, jitter=0, stretch_to=20)
    assert [backoff.wait(n, call_gap=2) for n in range(5)] == [1, 6, 12, 18, 20]
    assert backoff.wait(4) == 1
    assert Backoff(1, factor=1, jitter=0).wait(4, call_gap=2) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"initial": 0}, "initial=0 is out of range"),
        ({"limit": 0}, "limit=0 is out of range"),
        ({"initial": 2, "limit": 1}, "limit=1 is below initial=2"),
        ({"factor": 0.5}, "factor=0.5 is out of range"),
        ({"factor": math.inf}, "factor=inf is out of range"),
        ({"factor": "2"}, "factor='2' is not a number; give 1 or more$"),
        ({"jitter": 20}, "jitter=20 is out of range"),
        ({"stretch_to": 0}, "stretch_to=0 is out of range"),
    ],
)
def test_a_bad_setting_is_refused_by_name(options, message):
    with pytest.raises((TypeError, ValueError), match=f"^{message}"):
        Backoff(**options)


def test_the_default_wait_rejects_two_more_calls_each_round_within_its_limits(monkeypatch):
    monkeypatch.setattr(jitter_source, "random", lambda: 0)
    assert [paced_wait(rounds, 0.25) for rounds in (0, 1, 3, 11)] == [0.1, 0.5, 1.5, 5]
    assert paced_wait(50, 0) == 0.5
    monkeypatch.setattr(jitter_source, "random", lambda: 0.5)
    assert paced_wait(4, 0.25) == 1.8
