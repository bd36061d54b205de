import gc
import threading
import time
from contextlib import suppress

from tests.support import boom, eventually, fail
from tripwatch import ConsecutiveFailures, Telemetry
from tripwatch.testing import CapturedTelemetry


def points(signals, instrument, name="test"):
    every = signals.metrics[f"circuit_breaker.{instrument}"].data.data_points
    return [point for point in every if point.attributes["circuit_breaker.name"] == name]


def test_series_exist_at_zero_from_construction(make_breaker, signals):
    breaker = make_breaker()
    assert [point.value for point in points(signals, "calls")] == [0] * 6
    assert [point.value for point in points(signals, "transitions")] == [0] * 4
    for instrument in ("last_opened", "pressure.ratio", "active_calls"):
        assert [point.value for point in points(signals, instrument)] == [0]
    status = {
        each.attributes["circuit_breaker.state"]: each.value for each in points(signals, "status")
    }
    assert status == {breaker.state: 1, "open": 0, "half_open": 0}


def test_units_and_buckets_are_for_seconds(make_breaker, signals):
    breaker = make_breaker()
    breaker.call(int)
    [point] = points(signals, "call.duration")
    units = {name.partition(".")[2]: metric.unit for name, metric in signals.metrics.items()}
    assert units.items() >= {
        ("calls", "{call}"),
        ("call.duration", "s"),
        ("transitions", "{transition}"),
        ("last_opened", "s"),
        ("pressure.ratio", "1"),
        ("active_calls", "{call}"),
    }
    assert point.explicit_bounds[0] < 0.01 and point.explicit_bounds[-1] <= 60
    assert [exemplar.span_id for exemplar in point.exemplars] == [signals.spans[0].context.span_id]


def test_collection_lets_time_act_on_an_idle_circuit(make_breaker, signals, clock):
    breaker = make_breaker(slow_after=1)
    hung = [breaker.admit() for _ in range(3)]
    clock.advance(2)
    assert signals.value("status", name="test", state="open") == 1
    assert signals.value("active_calls", name="test") == len(hung)
    clock.advance(10)
    assert signals.value("status", name="test", state="half_open") == 1


def test_a_trip_between_two_collections_still_shows(make_breaker, signals, clock):
    breaker, before = make_breaker(), time.time()
    fail(breaker, 3)
    tripped = breaker.snapshot().last_opened
    for verdict in ("fail", "succeed"):
        clock.advance(10)
        getattr(breaker.admit(), verdict)()
    assert signals.value("status", name="test", state="closed") == 1
    assert signals.value("transitions", name="test", previous_state="closed", state="open") == 1
    assert before <= signals.value("last_opened", name="test") == tripped


def test_breakers_of_one_name_add_up_and_never_go_backwards(make_breaker, signals):
    first, second, other = make_breaker(), make_breaker(), make_breaker("other")
    fail(first, 3), fail(second), fail(other)
    assert signals.value("status", name="test", state="open") == 1
    del first
    gc.collect()
    for _ in range(50):
        make_breaker().call(int)
    assert signals.value("calls", name="test") == 54
    assert signals.value("transitions", name="test") == 1
    assert signals.value("status", name="test") == signals.value("calls", name="other") == 1


def test_breakers_report_only_to_their_own_provider(make_breaker, signals):
    apart = CapturedTelemetry()
    kept = [make_breaker(name, telemetry=apart.telemetry) for name in "ab"]
    kept.append(make_breaker("c"))
    for breaker in kept:
        breaker.call(int)
    assert (apart.value("calls"), signals.value("calls")) == (2, 1)


def test_error_types_are_bounded(make_breaker, signals):
    breaker = make_breaker("varied", trip=ConsecutiveFailures(1000))
    for number in range(100):
        with suppress(Exception):
            breaker.call(boom, type(f"Error{number}", (Exception,), {})())
    assert len(points(signals, "call.duration", "varied")) == 13
    assert signals.value("call.duration", **{"error.type": "_OTHER"}) == 88


def test_forced_and_shadow_circuits_are_told_from_real_trips(make_breaker, signals):
    forced, shadow, real = (
        make_breaker("forced"),
        make_breaker("shadow", shadow=True),
        make_breaker(),
    )
    forced.force_open(), fail(shadow, 5), fail(real, 3)
    for name, mode in (("forced", "forced"), ("shadow", "shadow"), ("test", None)):
        assert signals.value("mode.status", name=name, mode=mode or "normal") == 1
        assert signals.value("transitions", name=name, mode=mode) == 1
        [span] = [each for each in signals.spans if each.name.endswith(f"state_change {name}")]
        [record] = [
            each for each in signals.logs if each["span_id"] == f"{span.context.span_id:016x}"
        ]
        assert span.attributes.get("circuit_breaker.mode") == mode
        assert record.get("circuit_breaker.mode") == mode
    assert signals.value("shadow_rejections", name="shadow") == 2
    assert signals.value("last_opened", name="forced") == 0


def test_attributes_are_on_every_signal(make_breaker, signals):
    breaker = make_breaker(telemetry=Telemetry(attributes={"team": "checkout"}))
    fail(breaker, 3)
    labels = [span.attributes for span in signals.spans] + signals.logs
    for instrument in ("calls", "status", "call.duration", "transitions"):
        labels += [point.attributes for point in points(signals, instrument)]
    assert {each["team"] for each in labels} == {"checkout"}


def test_a_listener_may_flush_the_metrics_whose_collection_woke_it(make_breaker, signals, clock):
    flushed = []
    breaker = make_breaker()
    breaker.reconfigure(
        on_state_change=lambda _: flushed.append(signals.meter_provider.force_flush())
    )
    fail(breaker, 3)
    clock.advance(10)
    assert signals.metrics
    eventually(lambda: len(flushed) >= 2)


def test_many_stuck_listeners_do_not_make_a_collection_time_out(make_breaker, signals, clock):
    release = threading.Event()
    kept = [
        make_breaker(on_state_change=lambda change: change.new == "open" or release.wait())
        for _ in range(30)
    ]
    for breaker in kept:
        fail(breaker, 3)
    clock.advance(10)
    try:
        assert signals.value("status", name="test", state="half_open") == 30
    finally:
        release.set()
        eventually(lambda: not any(each._engine.outbox.pending for each in kept))
