"""More breakers than the SDK has series for."""

import gc
import logging

import pytest
from opentelemetry.sdk.metrics import MeterProvider, ObservableCounter
from opentelemetry.sdk.metrics.export import AggregationTemporality, InMemoryMetricReader

from tests.support import fail
from tripwatch import BreakerGroup, ConsecutiveFailures, Telemetry
from tripwatch.telemetry import set_series_limit
from tripwatch.testing import CapturedTelemetry

NAME = "circuit_breaker.name"


@pytest.fixture
def app():
    """An application's own provider, with the SDK's default limit."""
    return CapturedTelemetry()


def points(metrics, instrument, **wanted):
    """The values that are not zero, by breaker."""
    return {
        point.attributes[NAME]: point.value
        for point in metrics[f"circuit_breaker.{instrument}"].data.data_points
        if point.value
        if all(point.attributes[f"circuit_breaker.{key}"] == each for key, each in wanted.items())
    }


@pytest.mark.parametrize("count", [400, 700, 2_500])
def test_totals_stay_exact_and_the_first_200_open_circuits_are_named(
    app, make_breaker, count, caplog
):
    telemetry = Telemetry(meter_provider=app.meter_provider, spans=False)
    breakers = [make_breaker(f"b{number}", telemetry=telemetry) for number in range(count)]
    for breaker in breakers:
        breaker.call(int)
    before = points(app.metrics, "calls", outcome="success")
    tripped = {breaker.name for breaker in breakers[-200:]}
    for breaker in breakers[-200:]:
        breaker.call(int), fail(breaker, 3)
        with pytest.raises(Exception, match="is open"):
            breaker.call(int)
    metrics = app.metrics
    after = points(metrics, "calls", outcome="success")
    assert (sum(before.values()), sum(after.values())) == (count, count + 200)
    assert all(after[name] >= calls for name, calls in before.items())
    assert sum(points(metrics, "status", state="closed").values()) == count - 200
    assert points(metrics, "calls", outcome="rejected") == dict.fromkeys(tripped, 1)
    for named in (
        points(metrics, "status", state="open"),
        points(metrics, "transitions", state="open"),
        points(metrics, "incident.start", cause="ConnectionError"),
        points(metrics, "condition"),
    ):
        assert named.keys() == tripped
    assert "otel.metric.overflow" not in repr(metrics)
    assert "at its limit" not in caplog.text


def test_past_the_reserve_it_warns_once_and_still_counts(app, make_breaker, caplog):
    telemetry = Telemetry(meter_provider=app.meter_provider, logger=logging.getLogger("quiet"))
    breakers = [make_breaker(f"b{number}", telemetry=telemetry) for number in range(2_200)]
    for breaker in breakers:
        breaker.force_open()
    for _ in range(2):
        opened = points(app.metrics, "status", state="open")
        assert sum(opened.values()) == 2_200 and opened["_OTHER"] > 0
    assert caplog.text.count("at its limit") == 1


def test_a_late_member_of_a_small_group_is_named_when_it_opens(app):
    group = BreakerGroup(
        "hosts", 5, trip=ConsecutiveFailures(1), open_for=60, telemetry=app.telemetry
    )
    for key in range(120):
        group[key].call(int)
        if key % 10 == 0:
            assert app.value("calls") == key + 1
    fail(group[119])
    assert points(app.metrics, "status", state="open") == {"hosts/119": 1}
    assert (app.value("calls"), app.value("calls", name="hosts/_OTHER")) == (121, 19)


def test_a_delta_is_never_negative_when_a_breaker_is_made_again(make_breaker):
    reader = InMemoryMetricReader({ObservableCounter: AggregationTemporality.DELTA})
    telemetry = Telemetry(meter_provider=MeterProvider([reader]))
    deltas = []
    for calls in (100, 1, 7):
        breaker = make_breaker(telemetry=telemetry)
        for _ in range(calls):
            breaker.call(int)
        [scope] = reader.get_metrics_data().resource_metrics[0].scope_metrics
        deltas.append(points({each.name: each for each in scope.metrics}, "calls")["test"])
        del breaker
        gc.collect()
    assert deltas == [100, 1, 7]


def test_a_limit_below_the_sdks_is_refused():
    with pytest.raises(ValueError, match="2000 or more"):
        set_series_limit(100)
