import gc
import traceback
import tracemalloc
import weakref
from contextlib import suppress

import pytest

import tripwatch
from tests.support import counts, fail
from tripwatch import CircuitBreaker, CircuitOpenError


class Large:
    pass


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def failing(seen):
    local = Large()
    seen.append(weakref.ref(local))
    raise OSError


@pytest.mark.parametrize("options", [{}, {"timeout": 60}])
def test_no_exception_or_frame_is_kept(make_breaker, signals, no_collector, options):
    breaker, seen = make_breaker(**options), []
    for _ in range(3):
        with suppress(OSError):
            breaker.call(failing, seen)
    assert breaker.state == "open"
    assert [ref() for ref in seen] == [None] * 3


def test_the_function_that_tripped_the_circuit_is_not_kept(make_breaker, no_collector):
    breaker, closed_over = make_breaker(), Large()
    seen = weakref.ref(closed_over)
    for _ in range(3):
        with suppress(TypeError):
            breaker.call(lambda kept=closed_over: kept + 1)
    del closed_over
    assert (breaker.state, seen()) == ("open", None)


def test_ten_thousand_rejections_are_fresh_quiet_and_counted(make_breaker, signals):
    breaker, errors = make_breaker(), []
    fail(breaker, 3)
    logged = len(signals.logs)
    for _ in range(10_000):
        try:
            breaker.call(int)
        except CircuitOpenError as error:
            errors.append(error)
    assert len(set(map(id, errors))) == counts(breaker)["rejected"] == 10_000
    assert len({len(list(traceback.walk_tb(error.__traceback__))) for error in errors}) == 1
    assert {record["log_level"] for record in signals.logs[logged:]} == {"debug"}


def test_dropped_breakers_are_freed_at_once(no_collector):
    for number in range(10_000):
        breaker = CircuitBreaker(f"dropped-{number}")
        breaker.call(int)
    assert [each for each in tripwatch.breakers() if each.name.startswith("dropped-")] == [breaker]


def test_a_breaker_lives_as_long_as_what_it_decorates():
    guarded = CircuitBreaker("anonymous")(int)
    gc.collect()
    assert guarded.circuit_breaker in tripwatch.breakers()


def test_a_default_breaker_takes_at_most_four_kibibytes():
    CircuitBreaker("warm").call(int)
    tracemalloc.start()
    try:
        kept = [CircuitBreaker(f"sized-{number}") for number in range(1_000)]
        for breaker in kept:
            breaker.call(int)
        size, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert size / len(kept) <= 4096


def test_an_open_shadow_breaker_keeps_no_finished_call(make_breaker, no_collector):
    breaker = make_breaker(shadow=True, max_concurrent=5)
    fail(breaker, 3)

    def work(): ...

    seen = weakref.ref(work)
    breaker.call(work)
    del work
    assert seen() is None
