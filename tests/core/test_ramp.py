import pytest

from tripwatch.core.ramp import Ramp


def test_the_share_grows_evenly_from_a_twentieth_to_all():
    ramp = Ramp(100, 10)
    assert [ramp.share(now) for now in (100, 105, 110, 200)] == pytest.approx([0.05, 0.525, 1, 1])
    assert [ramp.is_over(now) for now in (109.5, 110)] == [False, True]


def test_the_first_call_is_admitted_and_the_rest_are_evenly_spaced():
    ramp = Ramp(0, 19)
    assert ramp.share(4) == 0.25
    assert "".join("x" if ramp.admits(4) else "." for _ in range(12)) == "x..x...x...x"
