from tripwatch.core.states import CLOSED, FAILURE, OPEN, Mode, Outcome
from tripwatch.core.tally import Tally

TRIP = CLOSED, OPEN, Mode.NORMAL


def totals(tally):
    return tally.calls[FAILURE], tally.transitions, tally.shadow_rejections, tally.last_opened


def busy(times, last_opened):
    tally = Tally()
    for _ in range(times):
        tally.calls[FAILURE] += 1
        tally.count_transition(TRIP)
        tally.shadow_rejections += 1
    tally.last_opened = last_opened
    return tally


def test_every_outcome_is_counted_from_zero():
    tally = busy(2, 50)
    assert totals(tally) == (2, {TRIP: 2}, 2, 50)
    tally.clear()
    assert tally.calls == dict.fromkeys(Outcome, 0)
    assert totals(tally) == (0, {}, 0, 0)


def test_absorbing_adds_the_counts_and_keeps_the_latest_trip():
    tally = Tally()
    for other in (busy(2, 50), busy(3, 40)):
        tally.absorb(other)
    assert totals(tally) == (5, {TRIP: 5}, 5, 50)
