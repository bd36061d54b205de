from dataclasses import astuple
from datetime import timedelta

import pytest

from tripwatch import ConsecutiveFailures, FailureCount, FailureRate, NetFailures, When
from tripwatch.core.counters import Failure


def play(rule, script):
    """Feed a rule F(ailures), L(ate calls), S(uccesses), A(dmissions) and . (a second passes).

    Gives the evidence of the last failure, and the pressure at the end.
    """
    now, evidence = 100.0, None
    counter = rule.start(now, pytest.fail)
    for step in script:
        if step == ".":
            now += 1
        elif step == "A":
            counter.admitted(now)
        elif step == "S":
            counter.succeeded(now, 1)
        else:
            evidence = counter.failed(now, Failure(1, 1, 0, slow=step == "L"))
    return evidence, counter.pressure(now)


def share(failures, calls):
    return f"{failures} of {calls} calls failed", {"failures": failures, "calls": calls}


def test_net_failures_are_worked_off_one_at_a_time_and_never_banked():
    rule = NetFailures(4)
    assert play(rule, "SSSFFFS") == (None, 0.5)
    assert play(rule, "SSSFFFSFF") == (("4 net failures", {"net_failures": 4}), 1)
    assert play(NetFailures(1), "F")[0][0] == "1 net failure"


def test_one_success_ends_a_run_of_failures_however_long():
    rule = ConsecutiveFailures(2)
    assert play(rule, "FF") == (("2 consecutive failures", {"consecutive_failures": 2}), 1)
    assert play(rule, "F" * 200)[1] == 1
    assert play(rule, "F" * 200 + "SF") == (None, 0.5)


def test_a_failure_count_includes_the_edge_of_its_window_and_ignores_successes():
    rule = FailureCount(2, within=timedelta(seconds=2))
    assert play(rule, "FS..F") == (("2 failures within 2 s", {"failures": 2}), 1)
    assert play(rule, "F...F") == (None, 0.5)
    assert play(rule, "FFFF")[1] == 1
    assert play(FailureCount(1, within=2), "F")[0][0] == "1 failure within 2 s"


@pytest.mark.parametrize("window", [{"last": 8}, {"within": 8}])
def test_a_rate_holds_at_its_ratio_once_the_window_has_min_calls(window):
    rule = FailureRate(0.5, min_calls=4, **window)
    assert play(rule, "") == (None, 0)
    assert play(rule, "F") == (None, 0.25)
    assert play(rule, "FFF") == (None, 0.75)
    assert play(rule, "SSSF") == (None, 0.5)
    assert play(rule, "SSFF") == (share(2, 4), 1)
    assert play(rule, "SFFFF") == (share(4, 5), 1)


def test_one_failure_can_fill_a_rate():
    assert play(FailureRate(1, last=1), "F") == (share(1, 1), 1)


def test_a_rate_of_the_last_calls_forgets_the_oldest():
    rule = FailureRate(0.5, last=4)
    assert play(rule, "FFSSSF") == (None, 0.5)
    assert play(rule, "SSSSSSFF") == (share(2, 4), 1)


def test_a_rate_over_time_forgets_what_is_older_than_its_window():
    rule = FailureRate(0.25, within=2, min_calls=1)
    assert play(rule, "FFS..F")[0] == share(3, 4)
    assert play(rule, "FFS.SF..F")[0] == share(2, 3)
    assert play(rule, "F...")[1] == 0


def test_a_rate_over_time_forgets_no_more_than_a_hundredth_early():
    rule = FailureRate(0.5, within=100, min_calls=1)
    assert play(rule, "F.F" + "." * 100 + "F")[0] == share(2, 2)


def test_a_rate_over_time_does_not_grow_with_traffic():
    counter = FailureRate(0.5, within=1).start(5, pytest.fail)
    for step in range(300):
        counter.succeeded(5 + step / 400, step)
    assert len(counter.buckets) <= 76


def test_min_calls_is_ten_or_the_window_if_that_is_smaller():
    windows = {"last": 4}, {"last": 50}, {"within": 4}
    assert [FailureRate(0.5, **window).min_calls for window in windows] == [4, 10, 10]


def test_a_predicate_is_given_the_counts_after_each_failure():
    seen = []
    rule = When(lambda counts: seen.append(astuple(counts)) or counts.calls == 6)
    assert play(rule, "LLSSFF") == (share(4, 6), 4 / 6)
    assert seen == [(1, 0, 1, 1, 1, 0), (2, 0, 2, 2, 2, 0), (5, 2, 3, 2, 1, 0), (6, 2, 4, 2, 2, 0)]
    assert play(rule, "") == (None, 0)


def test_a_predicates_counts_clear_at_the_first_use_after_reset_every():
    rule = When(lambda _: True, reset_every=timedelta(seconds=2))
    assert play(rule, "SF..F")[0] == share(2, 3)
    assert play(rule, "SF...F")[0] == share(1, 1)
    assert play(rule, "SF...SF")[0] == share(1, 2)
    assert play(rule, "...A..F.F")[0] == share(1, 1)
    assert play(rule, "F...")[1] == 0


@pytest.mark.parametrize("combine", [lambda rule: rule, lambda rule: rule | rule])
def test_a_predicate_that_raises_is_reported_and_opens_nothing(combine):
    faults = []
    assert (
        combine(When(lambda _: 1 / 0)).start(0, faults.append).failed(0, Failure(1, 1, 0, False))
        is None
    )
    assert {type(fault) for fault in faults} == {ZeroDivisionError}


def test_either_rule_opens_with_or_and_both_must_with_and():
    two, four = ConsecutiveFailures(2), NetFailures(4)
    assert play(two | four, "F") == (None, 0.5)
    assert play(two | four, "FF") == (("2 consecutive failures", {"consecutive_failures": 2}), 1)
    assert play(two & four, "FF") == (None, 0.5)
    assert play(two & four, "FFFF")[0] == (
        "4 consecutive failures and 4 net failures",
        {"consecutive_failures": 4, "net_failures": 4},
    )
    assert repr(two & four) == "(ConsecutiveFailures(n=2) & NetFailures(n=4))"
    assert repr(two | four) == "(ConsecutiveFailures(n=2) | NetFailures(n=4))"


def test_every_part_of_a_combination_hears_everything():
    timed = When(lambda counts: counts.slow, reset_every=2)
    for rule in (timed | NetFailures(9), NetFailures(9) | timed):
        assert play(rule, "...A..SL.SL") == (share(1, 2), 0.5)
        assert rule.start(0, pytest.fail).counts_admissions
    assert not (When(bool) | NetFailures(9)).start(0, pytest.fail).counts_admissions


def test_rules_combine_only_with_rules_and_only_by_operator():
    rule = NetFailures(1)
    for combine in (lambda: rule | 1, lambda: rule & 1):
        with pytest.raises(TypeError, match="unsupported operand"):
            combine()
    with pytest.raises(TypeError, match=r"^`or` and `and` would drop .* with \| and &$"):
        bool(rule)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: NetFailures(0), "n=0 is too small"),
        (lambda: ConsecutiveFailures(0), "n=0 is too small"),
        (lambda: FailureCount(0, within=1), "n=0 is too small"),
        (lambda: FailureCount(1, within=0), "within=0 is out of range"),
        (lambda: FailureRate(50, last=9), "ratio=50 is out of range"),
        (lambda: FailureRate(1, last=0), "last=0 is too small"),
        (lambda: FailureRate(1, within=0), "within=0 is out of range"),
        (lambda: FailureRate(1, last=9, min_calls=0), "min_calls=0 is too small"),
        (lambda: FailureRate(1, last=9, min_calls=10), "min_calls=10 is more than last=9"),
        (lambda: FailureRate(1), "last=None and within=None .*; give either .* within=seconds$"),
        (lambda: FailureRate(1, last=1, within=2), "last=1 and within=2 do not make one window"),
        (lambda: When(3), "predicate=3 cannot be called"),
        (lambda: When(bool, reset_every=0), "reset_every=0 is out of range"),
    ],
)
def test_a_bad_setting_is_refused_by_name(make, message):
    with pytest.raises((TypeError, ValueError), match=f"^{message}"):
        make()
