from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from tests.support import fail, run_python
from tripwatch import (
    BreakerGroup,
    CircuitOpenError,
    ConcurrencyLimitError,
    ConsecutiveFailures,
    RejectedError,
)


@pytest.fixture
def make_group(clock):
    return lambda name="hosts", **options: BreakerGroup(
        name, trip=ConsecutiveFailures(1), clock=clock, **options
    )


def test_each_key_has_its_own_breaker(make_group):
    group = make_group()
    fail(group["a"])
    assert (group["a"].name, group["a"].state, group["b"].state) == ("hosts/a", "open", "closed")


def test_threads_get_the_same_member(make_group):
    group = make_group()
    with ThreadPoolExecutor(8) as pool:
        members = list(pool.map(lambda number: group[number // 8], range(800)))
    assert len(set(members)) == 100


def test_a_full_group_drops_the_least_recently_used_closed_member(make_group):
    group = make_group(max_size=3)
    fail(group["open"])
    for key in ("used", "idle", "used", "new"):
        group[key]
    assert set(group) == {"open", "used", "new"}


def test_a_group_full_of_open_members_drops_the_oldest(make_group):
    group = make_group(max_size=2)
    for key in "abc":
        fail(group[key])
    assert list(group) == ["b", "c"]


def test_odd_keys_get_safe_and_distinct_names(make_group):
    group = make_group()
    names = {group[key].name for key in ("a\nb", r"a\nb", "x" * 999, "x" * 1000, "\ud800")}
    assert len(names) == 5
    assert all(name.isprintable() and len(name) <= 200 for name in names)


def test_ever_changing_keys_leave_room_for_other_breakers(make_group, make_breaker, signals):
    groups = [make_group(f"group{number}", max_size=8) for number in range(4)]
    for key in range(1_000):
        for group in groups:
            fail(group[key])
        if key % 250 == 0:
            assert signals.metrics
    late = make_breaker("late")
    fail(late)
    assert signals.value("calls", name="late") == signals.value("call.duration", name="late") == 1
    assert signals.value("calls", outcome="failure") == 4_001
    assert signals.value("calls", name="group0/_OTHER") > 0
    assert "otel.metric.overflow" not in repr(signals.metrics)


def test_ever_changing_keys_do_not_grow_memory():
    # Dropped breakers are forgotten in batches, whose size grows with other tests' leftovers.
    run_python("""
        import gc, tracemalloc, tripwatch
        group = tripwatch.BreakerGroup("hosts", max_size=16)

        def churn(keys):
            for key in keys:
                group[key].call(int)
            gc.collect()
            return tracemalloc.get_traced_memory()[0]

        tracemalloc.start()
        assert -churn(range(500)) + churn(range(500, 3_500)) < 50_000
    """)


def test_departed_hosts_do_not_crowd_out_live_ones(make_group, clock):
    group = make_group(max_size=3)
    group["forced"].force_open()
    for key in ("gone", "also gone"):
        fail(group[key])
    clock.advance(301)
    group["a"], group["b"]
    assert set(group) == {"forced", "a", "b"}


def test_a_dead_host_among_more_hosts_than_fit_is_cut_off(clock):
    group, sent = BreakerGroup("hosts", clock=clock, open_for=600), 0
    for _ in range(30):
        for host in range(257):
            clock.advance(0.01)
            with suppress(RejectedError):
                permit = group[host].admit()
                sent += host == 100
                permit.fail() if host == 100 else permit.succeed()
    assert (sent, group[100].state, len(group)) == (8, "open", 256)


def test_reconfiguring_covers_present_and_later_members_or_none(make_group):
    group = make_group(probes=3)
    present = group["present"]
    present.reconfigure(slow_after=5, max_concurrent=7)
    group.reconfigure(shadow=True, timeout=2)
    with pytest.raises(ValueError, match="probes=0"):
        group.reconfigure(shadow=False, probes=0)
    with pytest.raises(TypeError, match="fixed at construction"):
        group.reconfigure(store=None)
    for member in (present, group["later"]):
        settings = member._engine.settings
        assert (settings.shadow, settings.timeout, settings.probes) == (True, 2, 3)
    assert present._engine.settings.max_concurrent == 7
    present.reconfigure(shadow=False)
    group.reconfigure(shadow=True)
    assert present.snapshot().mode == "shadow"


def test_a_member_in_constant_use_outlasts_hosts_that_are_each_called_twice(make_group, clock):
    group = make_group(max_size=20)
    database = group["database"]
    for host in range(500):
        clock.advance(0.01)
        group[host], group[host]
        assert host % 10 or group["database"] is database


def test_a_dropped_member_that_is_still_held_stays_its_keys_breaker():
    group = BreakerGroup("hosts", max_size=4)
    query = group["db"](lambda: "ran")
    for key in range(20):
        group[key]
    assert "db" not in group
    group.reconfigure(max_concurrent=1)
    with pytest.raises(ConcurrencyLimitError):
        query.circuit_breaker.call(query)
    group["db"].force_open()
    with pytest.raises(CircuitOpenError):
        query()
    assert len(group) == 4
