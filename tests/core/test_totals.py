from tripwatch.core.states import CLOSED, FAILURE, OPEN, Mode, Outcome
from tripwatch.core.totals import Totals

TRIP = CLOSED, OPEN, Mode.NORMAL


def figures(totals):
    return totals.calls[FAILURE], totals.transitions, totals.shadow_rejections, totals.last_opened


def busy(times, last_opened):
    totals = Totals()
    for _ in range(times):
        totals.calls[FAILURE] += 1
        totals.count_transition(TRIP)
        totals.shadow_rejections += 1
    totals.last_opened = last_opened
    return totals


def test_every_outcome_is_counted_from_zero():
    totals = busy(2, 50)
    assert figures(totals) == (2, {TRIP: 2}, 2, 50)
    totals.clear()
    assert totals.calls == dict.fromkeys(Outcome, 0)
    assert figures(totals) == (0, {}, 0, 0)


def test_new_totals_are_not_in_shadow_and_share_no_counts():
    Totals().count_transition("any")
    assert Totals().transitions == {}
    assert Totals().in_shadow is False
