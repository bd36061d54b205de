import pytest
from opentelemetry.trace import StatusCode, get_current_span

from tests.support import boom, run_python
from tripwatch import BreakerGroup, Telemetry, fallback
from tripwatch.fallbacks import Default, LastGood, names
from tripwatch.testing import CapturedTelemetry


def opened(breaker):
    breaker.force_open()
    return breaker


def spans(signals):
    return [span for span in signals.spans if span.name.startswith(names.FALLBACK_EVENT)]


def records(signals):
    return [record for record in signals.logs if record["event"] == names.FALLBACK_EVENT]


def uses(signals, handler, outcome, **labels):
    return signals.value("fallbacks", **{names.HANDLER: handler, names.OUTCOME: outcome}, **labels)


def test_each_handler_tried_shows_in_all_three_signals(make_breaker, signals):
    fallback(LastGood(shared=True), Default("secret"))(opened(make_breaker())(boom))("secret")
    expected = [("LastGood", "passed"), ("Default", "answered")]
    for seen in ([span.attributes for span in spans(signals)], records(signals)):
        assert [(each[names.HANDLER], each[names.OUTCOME]) for each in seen] == expected
        assert {each["circuit_breaker.name"] for each in seen} == {"test"}
        assert {each[names.CAUSE] for each in seen} == {"CircuitOpenError"}
        assert "secret" not in str([dict(each) for each in seen])
    assert [uses(signals, *each, name="test") for each in expected] == [1, 1]
    assert signals.value("fallbacks") == 2
    assert signals.metrics[names.FALLBACKS].unit == "{call}"
    span, record = spans(signals)[-1], records(signals)[-1]
    assert span.name == "circuit_breaker.fallback test"
    assert (record["log_level"], record["span_id"]) == ("debug", f"{span.context.span_id:016x}")


def test_the_counter_starts_at_zero(make_breaker, signals):
    fallback(Default(1))(make_breaker()(boom))
    points = signals.metrics[names.FALLBACKS].data.data_points
    assert {(each.attributes[names.OUTCOME], each.value) for each in points} == {
        ("answered", 0),
        ("passed", 0),
        ("failed", 0),
    }


def test_the_zeros_outlast_a_meter_provider_that_is_set_later():
    run_python("""
        from opentelemetry import metrics
        from tripwatch import CircuitBreaker, fallback
        from tripwatch.fallbacks import Default
        from tripwatch.testing import CapturedTelemetry

        early = fallback(Default(1))(CircuitBreaker("early")(int))
        app = CapturedTelemetry()
        metrics.set_meter_provider(app.meter_provider)
        late = fallback(Default(1))(CircuitBreaker("late")(int))
        points = app.metrics["circuit_breaker.fallbacks"].data.data_points
        assert [point.value for point in points] == [0] * 6
        for guarded in (early, late):
            guarded.circuit_breaker.force_open()
            guarded()
        assert app.value("fallbacks", name="early") == app.value("fallbacks", name="late") == 1
    """)


def test_a_handler_that_breaks_is_an_error_without_its_message(make_breaker, signals):
    def spare(error):
        raise KeyError("secret")

    with pytest.raises(KeyError):
        fallback(spare)(opened(make_breaker())(boom))()
    (span,), (record,) = spans(signals), records(signals)
    assert (span.status.status_code, span.attributes["error.type"]) == (
        StatusCode.ERROR,
        "KeyError",
    )
    assert "secret" not in span.to_json() + str(record)
    assert (uses(signals, "spare", "failed"), record["log_level"]) == (1, "info")


def test_the_span_is_current_in_the_handler_and_a_child_of_the_callers(make_breaker, signals):
    guarded = fallback(lambda error: get_current_span())(opened(make_breaker())(boom))
    with signals.tracer_provider.get_tracer("app").start_as_current_span("request") as request:
        inside = guarded()
    (span,) = spans(signals)
    assert (span.context, span.parent) == (inside.get_span_context(), request.get_span_context())


def test_signals_follow_the_breaker_that_rejected(make_breaker, signals):
    own = CapturedTelemetry()
    telemetry = Telemetry(
        own.tracer_provider, own.meter_provider, own.telemetry.logger, attributes={"team": "a"}
    )
    inner = opened(make_breaker("inner", telemetry=telemetry))
    fallback(Default(1))(make_breaker("outer")(lambda: inner.call(boom)))()
    assert uses(own, "Default", "answered", name="inner", team="a") == 1
    assert (spans(own)[0].attributes["team"], records(own)[0]["team"]) == ("a", "a")
    assert (signals.value("fallbacks"), spans(signals), records(signals)) == (0, [], [])


def test_a_breaker_without_telemetry_has_silent_fallbacks(make_breaker, signals):
    breaker = opened(make_breaker(telemetry=None))
    assert fallback(Default(1))(lambda: breaker.call(boom))() == 1
    assert (signals.value("fallbacks"), signals.spans, signals.logs) == (0, [], [])


def test_an_error_that_met_no_breaker_is_reported_without_a_name(signals):
    fallback(Default(1), on=OSError)(boom)()
    assert uses(signals, "Default", "answered", name=None) == 1
    assert [span.name for span in spans(signals)] == [names.FALLBACK_EVENT]


def test_ever_changing_keys_share_one_series(signals):
    group = BreakerGroup("hosts")
    guarded = fallback(Default(1))(lambda key: opened(group[key]).call(boom))
    for key in range(2_500):
        guarded(str(key))
    assert signals.value("fallbacks") == 2_500
    assert len(signals.metrics[names.FALLBACKS].data.data_points) < 2_000
    assert signals.value("fallbacks", name="hosts/_OTHER") > 0


def test_a_broken_logger_changes_no_answer(make_breaker):
    class Broken:
        info = bind = boom

    breaker = opened(make_breaker(telemetry=Telemetry(logger=Broken())))
    assert fallback(Default(1))(breaker(boom))() == 1
