import math

import pytest

from tripwatch import Adaptive, NetFailures
from tripwatch.core.adaptive import Recovery
from tripwatch.core.counters import Failure, Overload, share_failed
from tripwatch.core.majority import CommonestError


class Calls:
    """Feeds the rule's counter, numbering calls as a closed phase does."""

    def __init__(self, recovery=None, served=100):
        self.now, self.newest = 100.0, 0 if recovery else served
        self.counter = Adaptive().start(self.now, pytest.fail)
        if recovery:
            self.counter.recovery = recovery

    def begin(self, calls=1):
        self.newest += calls
        return list(range(self.newest - calls + 1, self.newest + 1))

    def fail(self, numbers, took=0.0):
        """Gives the last verdict, and checks that there was none before it."""
        *earlier, last = (
            self.counter.failed(self.now, Failure(number, self.newest, took, False))
            for number in numbers
        )
        assert not any(earlier)
        return last

    def play(self, script, took=0.0):
        """F(ailure), S(uccess), I(gnored) and W(aiting) are calls in turn; . is a second."""
        verdict = None
        for step in script:
            assert verdict is None
            if step == ".":
                self.now += 1
                continue
            [number] = self.begin()
            if step == "F":
                verdict = self.fail([number], took)
            elif step == "S":
                self.counter.succeeded(self.now, number)
            elif step == "I":
                self.counter.ignored(number, self.newest)
        return verdict

    @property
    def pressure(self):
        return self.counter.pressure(self.now)


@pytest.mark.parametrize("before", ["", "S" * 100, "F" + "S" * 40, "FFFFF" + "S" * 200])
def test_eight_failures_in_a_row_open_it_where_errors_are_rare(before):
    assert Calls().play(before + "F" * 8) == share_failed(8, 8)


@pytest.mark.parametrize(
    ("before", "limit"), [("FS", 9), ("FSSSSSSSSS" * 30, 17), ("FSS" * 100, 40)]
)
def test_recent_errors_raise_the_limit(before, limit):
    calls = _after(before + "F" * (limit - 1))
    assert calls.counter.limit == limit
    assert calls.play("F") == share_failed(limit, limit)


@pytest.mark.parametrize(("served", "failures"), [(0, 25), (19, 25), (20, 9)])
def test_among_the_first_calls_a_count_with_a_success_in_it_needs_a_score_of_24(served, failures):
    verdict = Calls(served=served).play("FFS" + "F" * (failures - 2))
    assert verdict == share_failed(failures, failures + 1)
    assert Calls(served=served).play("F" * 8) == share_failed(8, 8)


def test_the_limit_is_never_above_64():
    calls = Calls(served=0)
    calls.counter.error_percent = 100
    assert calls.play("F" * 64) == share_failed(64, 64)


def test_it_throttles_unless_five_calls_fail_for_each_success():
    assert Calls().play("FFSFFFFSFFFF") == share_failed(10, 12)
    overload = Overload(share_failed(11, 14), calls=14, successes=3, failure_duration=0)
    assert Calls().play("FFSFFSFFSFFFFF") == overload


def test_calls_that_began_before_the_alarm_say_nothing_new():
    calls = Calls()
    assert calls.fail(calls.begin(500)) is None
    assert calls.play("FFFF") == share_failed(8, 8)


def test_successes_that_began_before_the_alarm_say_nothing_either():
    calls = Calls()
    old = calls.begin(20)
    calls.play("FFFF")
    for number in old:
        calls.counter.succeeded(calls.now, number)
    assert calls.counter.successes_since_alarm == 0
    assert calls.play("FFFF") == share_failed(8, 8)


def test_the_order_in_which_failures_end_does_not_matter():
    calls = Calls()
    calls.play("FFFF")
    assert calls.fail(reversed(calls.begin(4))) == share_failed(8, 8)


def test_a_failure_from_before_the_count_adds_only_itself():
    calls = Calls()
    first, _, third = calls.begin(3)
    calls.fail([third, first])
    assert calls.pressure == 2 / 8


def test_rare_failures_that_end_out_of_order_do_not_add_up():
    calls = Calls()
    for number in reversed(calls.begin(10)):
        calls.fail([number])
        calls.play("S")
    assert (calls.counter.score, calls.counter.failures) == (1, 1)


def test_a_call_in_flight_counts_as_a_success_for_now():
    calls = Calls()
    assert calls.play("FW" * 50) is None
    assert calls.play("FWW" * 50) is None


def test_slow_failures_are_waited_for_while_quick_successes_come():
    calls = Calls()
    calls.play("FFFF", took=10)
    slow = calls.begin(4)
    calls.play("." * 20 + "S" * 50)
    assert not calls.counter.ignores_successes()
    assert calls.fail(slow, took=10)[:3] == (share_failed(8, 8), 58, 50)


def test_an_alarm_is_over_after_four_times_a_failures_duration_and_enough_successes():
    calls = Calls()
    calls.play("FFFF", took=256)
    assert calls.counter.failure_duration == 175
    calls.play("SSSS" + "." * 699 + "S")
    assert not calls.counter.ignores_successes()
    calls.play(".S")
    assert calls.counter.ignores_successes()

    calls = Calls()
    calls.play("FFFFSSS")
    assert calls.counter.alarm_at == 100
    calls.play("S")
    assert (calls.counter.alarm_at, calls.counter.ignores_successes()) == (None, True)


def test_a_failure_ends_an_old_alarm_only_if_some_call_has_succeeded():
    calls = Calls()
    calls.play("FFFFSWWWF")
    assert (calls.counter.alarm_at, calls.counter.score, calls.counter.failures) == (None, 1, 1)
    for script, took, score in (("FFFFWWWWWWF", 0, -1), ("FFFFSWWWF", 1, 1), ("FFFFSWWF", 0, 2)):
        calls = Calls()
        calls.play(script, took)
        assert (calls.counter.alarm_at, calls.counter.score) == (100, score)


def test_while_calls_may_still_fail_it_takes_twice_the_limit_and_counts_real_successes():
    assert Calls().play("FFFFWWWWWW" + "F" * 18, took=1) == share_failed(22, 22)
    verdict = Calls().play("FFFFSSSSSS" + "F" * 18, took=1)
    assert verdict[:3] == (share_failed(22, 28), 28, 6)
    assert verdict.failure_duration == pytest.approx(1, abs=0.01)


def test_ignored_calls_count_as_neither():
    assert Calls().play("FII" * 7 + "F") == share_failed(8, 8)
    calls = Calls()
    calls.play("FFFF")
    first, second, third = calls.begin(3)
    calls.fail([third])
    assert calls.counter.score == 3
    for number, score in ((first, 4), (first - 1, 4), (second, 5), (third, 5)):
        calls.counter.ignored(number, calls.newest)
        assert calls.counter.score == score
    _, _, sixth = calls.begin(3)
    calls.counter.ignored(third, calls.newest)
    calls.fail([sixth])
    assert calls.counter.score == 4


def test_failures_are_kept_until_a_call_really_succeeds():
    assert [_after(script).counter.failures for script in ("FWF", "FSF", "FSFWF")] == [2, 1, 2]


def _after(script):
    calls = Calls()
    calls.play(script)
    return calls


def test_pressure_rises_with_the_score_and_successes_work_it_off():
    scripts = "", "F", "FFF", "FFFS", "FFFSSS", "FFFSSSS", "F" * 8, "FFFFWWWWWWWWF"
    assert [_after(script).pressure * 8 for script in scripts] == [0, 1, 3, 2, 0, 0, 8, 1]
    assert [_after(script).counter.ignores_successes() for script in ("", "FFS", "FFSS")] == [
        1,
        0,
        1,
    ]
    calls = Calls()
    calls.play("FFFFWWWWWW" + "F" * 12, took=1)
    assert calls.pressure == 1


def relapse(script, failed_for=0.0, probes_did_well=False):
    return Calls(Recovery(99, failed_for, 0, probes_did_well, success_duration=0)).play(script)


def test_a_relapse_throttles_if_the_probes_did_well_or_calls_were_served_after_a_brief_outage():
    eight = share_failed(8, 8)
    assert relapse("F" * 8, 60, probes_did_well=True) == Overload(eight, 8, 0, 0)
    assert relapse("SSSS" + "F" * 8) == Overload(eight, 12, 4, 0)
    assert relapse("SSS" + "F" * 8) == eight
    assert relapse("SSSS" + "F" * 8, failed_for=1) == eight
    assert relapse("...SSSS" + "F" * 8) == eight


def test_a_relapse_after_a_real_outage_opens_though_some_calls_succeed():
    assert relapse("FFSFFSFFSFFFFF", failed_for=60) == share_failed(11, 14)
    assert isinstance(relapse("FFSFFSFFSFFFFF"), Overload)


def test_slow_calls_lengthen_what_is_brief_and_what_is_recent():
    recovery = Recovery(
        at=0, failed_for=10.5, rejected=7, probes_did_well=False, success_duration=10
    )
    assert recovery.was_brief and not recovery._replace(failed_for=11).was_brief
    assert recovery._replace(failed_for=-math.inf).was_brief
    assert [recovery.is_recent(now, 2) for now in (0.05, 0.06, 21, 21.5)] == [0, 1, 1, 0]
    assert [recovery._replace(rejected=8).is_recent(now, 2) for now in (0, 0.001)] == [0, 1]


@pytest.mark.parametrize(
    ("votes", "leader"),
    [("a", "a"), ("ab", "a"), ("abc", "c"), ("aaaaaabbb", "a"), ("aaaaaabbbb", "b")],
)
def test_the_commonest_recent_vote_leads(votes, leader):
    majority = CommonestError()
    for vote in votes:
        majority.add(vote)
    assert majority.leader == leader
    majority.clear()
    majority.add("c")
    assert majority.leader == "c"


def test_it_refuses_to_be_combined():
    for combine in (lambda: Adaptive() | NetFailures(3), lambda: NetFailures(3) & Adaptive()):
        with pytest.raises(TypeError) as refusal:
            combine()
        assert str(refusal.value) == (
            "Adaptive() cannot be combined, since it also throttles; use it alone, or combine "
            "NetFailures(8) in its place"
        )


def test_each_call_that_was_taken_for_a_success_is_given_back_once():
    calls = Calls(served=0)
    calls.play("FFFF")
    first, *_, last = calls.begin(5)
    calls.fail([last, first])
    assert calls.counter.score == 3

    first, *_, last = calls.begin(4)
    calls.counter.ignored(first, calls.newest)
    calls.fail([last])
    assert calls.counter.score == 2

    first, second = calls.begin(2)
    calls.counter.ignored(second, calls.newest)
    calls.fail([first])
    assert calls.counter.score == 4


def test_a_failure_just_before_an_ignored_call_counts_once():
    calls = Calls(served=0)
    first, second = calls.begin(2)
    calls.counter.ignored(second, calls.newest)
    calls.fail([first])
    assert calls.counter.score == 1


@pytest.mark.parametrize(
    ("age", "others", "opens"), [(0.01, 1, 0), (0.01, 0, 1), (0, 1, 1), (0.03, 1, 1)]
)
def test_among_other_calls_an_alarm_must_last_a_moment(age, others, opens):
    calls = _after("F" * 7)
    verdict = calls.counter.failed(100 + age, Failure(108, 108, 0, False, others))
    assert bool(verdict) == opens


@pytest.mark.parametrize(
    ("others", "success_duration", "calls_seen"),
    [("WWWS", 0.75, 13), ("WWWS", 1, 16), ("WWSS", 0.75, 16), ("WWS", 0.75, 12)],
)
def test_calls_in_flight_are_no_successes_once_good_calls_have_had_time(
    others, success_duration, calls_seen
):
    calls = _after("FFFFF" + others + "F" * (len(others) + 2) + "..")
    [last] = calls.begin()
    verdict = calls.counter.failed(calls.now, Failure(last, last, 0, False, 0, success_duration))
    evidence = verdict.evidence if calls_seen == 16 else verdict
    assert evidence == share_failed(8 + len(others), calls_seen)


def test_an_alarm_is_timed_from_the_first_call_after_it_that_fails():
    calls = Calls()
    calls.play("FFFF")
    assert calls.counter.alarm_at == 100
    calls.play("..F.F")
    assert calls.counter.alarm_at == 102
