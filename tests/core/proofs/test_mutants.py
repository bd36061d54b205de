from proofs.mutants import Survivor, complaints, explained

FIRST, SECOND = (
    Survivor("ramp.Ramp.share", "a  =>  b"),
    Survivor("latency.LatencyAverage.usual", "c  =>  d"),
)


def test_a_run_passes_with_95_percent_killed_and_every_survivor_explained():
    known = explained()
    assert complaints(list(known), 20 * len(known), known) == []


def test_a_run_fails_on_a_new_survivor_and_on_an_explanation_that_is_no_longer_needed():
    assert complaints([FIRST], 100, {SECOND}) == [
        "Kill or explain: ['ramp.Ramp.share', 'a  =>  b']",
        "No longer survives: ['latency.LatencyAverage.usual', 'c  =>  d']",
    ]


def test_a_run_fails_on_a_low_score_and_when_nothing_was_mutated():
    low = ["Fewer than 95% of the mutants were killed."]
    assert complaints([FIRST], 19, {FIRST}) == complaints([], 0, set()) == low
