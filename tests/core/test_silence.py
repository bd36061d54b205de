import pytest

from tripwatch.core.silence import HangDetector


def silence(waiting=12, later=(102, 102.25, 102.5), noise=0):
    """Calls 0, 1, ... wait from 100, and calls "a", "b", ... begin later."""
    heard = HangDetector(hang_time=4, noise=noise)
    for call in range(waiting):
        heard.watch(call, 100)
    for call, now in zip("abcdef", later, strict=False):
        heard.watch(call, now)
    return heard


def test_twelve_calls_must_wait_and_three_later_ones_for_half_the_hang_time():
    assert silence().evidence(104.4) is None
    assert silence().evidence(104.5) == ("no call was answered for 4.5 s", {"unanswered_for": 4.5})
    assert silence().evidence(104.57)[1] == {"unanswered_for": 4.6}
    assert silence(waiting=9).evidence(200)
    assert silence(waiting=8).evidence(200) is None
    assert silence(noise=3).evidence(200) and not silence(noise=4).evidence(200)


@pytest.mark.parametrize("later", [(102, 103), (101.5, 102, 103), (102, 103, 103.05)])
def test_later_calls_must_begin_well_into_the_silence_and_apart(later):
    assert silence(later=later).evidence(200) is None


def test_the_twelfth_call_must_have_waited_too():
    heard = silence(waiting=8)
    heard.watch("last", 110)
    assert [bool(heard.evidence(now)) for now in (111.5, 112)] == [False, True]


def test_it_holds_only_the_calls_that_it_needs():
    heard = silence(waiting=1000, later=range(102, 108))
    assert (len(heard.waiting), len(heard.later)) == (12, 3)


def test_it_lasts_from_the_oldest_call_that_still_waits():
    heard = silence(waiting=1)
    assert heard.length(110) == 10
    heard.forget(0)
    assert heard.length(110) == 8
    assert silence(0, ()).length(110) == 0


def test_a_paused_call_shows_demand_but_does_not_wait():
    for method, call, is_heard in (("pause", "a", 1), ("forget", "a", 0), ("pause", 0, 0)):
        heard = silence()
        getattr(heard, method)(call)
        getattr(heard, method)("unknown")
        assert bool(heard.evidence(200)) == is_heard


@pytest.mark.parametrize(("call", "began"), [(0, 100), ("a", 102)])
def test_a_quick_failure_was_an_answer_and_a_timeout_was_not(call, began):
    for took, is_heard in ((1.9, False), (2, True)):
        heard = silence()
        heard.failed(call, began + took)
        assert bool(heard.evidence(200)) == is_heard
