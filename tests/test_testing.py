from datetime import timedelta

import pytest

from tripwatch.testing import capture_telemetry


def test_the_fake_clock_only_moves_forward(clock):
    clock.advance(1.5)
    clock.advance(timedelta(minutes=1))
    with pytest.raises(ValueError, match="seconds=-1"):
        clock.advance(-1)
    assert clock() == 61.5


def test_a_capture_sees_only_what_happens_inside_it(make_breaker):
    breaker = make_breaker("module-level")
    breaker.call(int)
    with capture_telemetry() as first:
        breaker.call(int)
    with capture_telemetry() as second:
        breaker.call(int), breaker.call(int)
    breaker.call(int)
    for captured, calls in ((first, 1), (second, 2)):
        assert len(captured.spans) == len(captured.logs) == calls
        assert captured.value("calls", name="module-level") == calls
        assert captured.value("call.duration", name="module-level") == calls


def test_a_misspelt_instrument_is_an_error_and_an_unused_one_is_zero(signals):
    assert signals.value("fallbacks") == signals.value("call.duration") == 0
    with pytest.raises(ValueError, match="no instrument 'cals'"):
        signals.value("cals")
