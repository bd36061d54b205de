import logging
import re
from contextlib import suppress

import pytest
import structlog
from opentelemetry import trace
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF, ParentBased

from tests.contract import MARKER, call_logs, call_spans, change_logs, change_spans, everything
from tests.support import boom, counts, fail, run_python
from tripwatch import RejectedError, Telemetry
from tripwatch.telemetry import KeepStateChanges


def reject(breaker, times=1):
    for _ in range(times):
        with pytest.raises(RejectedError):
            breaker.call(int)


def test_an_outage_reads_as_one_trip(make_breaker, signals, clock):
    breaker = make_breaker()
    fail(breaker, 3), reject(breaker, 2), clock.advance(10)
    fail(breaker), reject(breaker), clock.advance(10)
    breaker.call(int)

    keys = "log_level", "circuit_breaker.reason", "circuit_breaker.rejected_calls"
    assert [tuple(map(record.get, keys)) for record in change_logs(signals)] == [
        ("warning", "3 consecutive failures, last: ConnectionError", 0),
        ("info", "the wait has passed", 2),
        ("info", "a probe failed: ConnectionError", 2),
        ("debug", "the wait has passed", 3),
        ("info", "1 probe passed", 3),
    ]
    changes, calls = change_spans(signals), call_spans(signals)
    assert changes[0].attributes["circuit_breaker.consecutive_failures"] == 3
    assert changes[0].attributes["circuit_breaker.wait"] == 10
    causes = [calls[index].context.span_id for index in (2, 5, 5, 7, 7)]
    assert [change.parent.span_id for change in changes] == causes
    links = [link.context.span_id for call in calls for link in call.links]
    assert links == [changes[0].context.span_id] * 3
    assert {span.kind for span in signals.spans} == {trace.SpanKind.INTERNAL}


def test_a_trip_by_an_overdue_call_is_that_calls_child(make_breaker, signals, clock):
    breaker = make_breaker(slow_after=1)
    fail(breaker, 2)
    with breaker.guard():
        hung = trace.get_current_span()
        clock.advance(2)
        reject(breaker)
    assert change_spans(signals)[0].parent == hung.get_span_context()


def test_no_call_span_is_made_under_an_unsampled_parent(make_breaker, signals):
    breaker = make_breaker()
    parent = trace.NonRecordingSpan(trace.SpanContext(7, 8, False))
    with trace.use_span(parent):
        assert breaker.call(trace.get_current_span) is parent
    assert not signals.spans
    assert int(call_logs(signals)[0]["trace_id"], 16) == 7


def test_keep_state_changes_saves_a_trip_from_the_sampler(make_breaker):
    exporter, provider = (
        InMemorySpanExporter(),
        TracerProvider(KeepStateChanges(ParentBased(ALWAYS_OFF))),
    )
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    with provider.get_tracer("app").start_as_current_span("request"):
        fail(make_breaker(telemetry=Telemetry(provider)), 3)
    [trip] = exporter.get_finished_spans()
    assert trip.attributes["circuit_breaker.state"] == "open"


def test_signals_can_be_turned_off(make_breaker, signals):
    off = make_breaker("off", telemetry=None)
    lean = make_breaker("lean", telemetry=Telemetry(spans=False, durations=False))
    fail(off, 3), fail(lean, 3)
    assert not signals.spans
    assert {record["circuit_breaker.name"] for record in signals.logs} == {"lean"}
    assert (signals.value("calls"), signals.value("call.duration")) == (3, 0)


def test_messages_are_shown_on_request(make_breaker, signals):
    with suppress(OSError):
        make_breaker(telemetry=Telemetry(error_messages=True)).call(boom, OSError("a\nb"))
    assert call_spans(signals)[0].attributes["exception.message"] == r"a\nb"
    assert call_logs(signals)[0]["exception.message"] == r"a\nb"


def test_a_faulty_classifier_is_logged_once_and_without_its_message(make_breaker, signals):
    breaker = make_breaker(failure_if=int)
    assert {breaker.call(str, MARKER) for _ in range(100)} == {MARKER}
    [fault] = [record for record in signals.logs if record["event"] == "circuit_breaker.fault"]
    assert (fault["circuit_breaker.reason"], fault["error.type"]) == (
        "failure_if raised",
        "ValueError",
    )
    assert MARKER not in everything(signals)


@pytest.mark.parametrize("hook", ["on_start", "on_end"])
def test_faulty_span_and_log_processors_change_nothing(make_ready, caplog, hook):
    def broken(*_, **__):
        raise ZeroDivisionError

    provider = TracerProvider()
    provider.add_span_processor(type("Broken", (SpanProcessor,), {hook: broken})())
    logger = structlog.wrap_logger(structlog.ReturnLogger(), processors=[broken])
    breaker = make_ready(telemetry=Telemetry(provider, logger=logger))
    assert breaker.call(int, "7") == 7
    assert (breaker.state, counts(breaker)) == ("closed", {"failure": 3, "success": 1})
    faults = [record.message for record in caplog.records if record.name == "tripwatch"]
    assert sum("logging raised" in fault for fault in faults) == 1


def test_an_interrupt_inside_telemetry_leaks_no_place(make_ready, signals):
    class Interrupting(SpanProcessor):
        armed = True

        def on_start(self, span, parent_context=None):
            if self.armed:
                self.armed = False
                raise KeyboardInterrupt

    breaker = make_ready()
    signals.tracer_provider.add_span_processor(Interrupting())
    with pytest.raises(KeyboardInterrupt):
        breaker.call(int)
    breaker.call(int)
    assert breaker.state == "closed"


@pytest.mark.parametrize(
    "wrapper",
    [structlog.BoundLogger, structlog.stdlib.BoundLogger, structlog.make_filtering_bound_logger(0)],
)
def test_each_kind_of_structlog_logger_gets_one_record(make_breaker, wrapper):
    logs = structlog.testing.LogCapture()
    logger = structlog.wrap_logger(structlog.ReturnLogger(), [logs], wrapper)
    fail(make_breaker(telemetry=Telemetry(logger=logger)))
    assert [record["event"] for record in logs.entries] == ["circuit_breaker.call"]


@pytest.mark.parametrize("wrap", [lambda logger: logger, logging.LoggerAdapter])
def test_a_standard_logger_may_be_given(make_breaker, caplog, wrap):
    telemetry = Telemetry(logger=wrap(logging.getLogger("app")), attributes={"name": "clashes"})
    fail(make_breaker(telemetry=telemetry), 3)
    [record] = caplog.records
    assert record.name == "app"
    assert "circuit_breaker.state='open'" in record.message


@pytest.mark.parametrize("is_configured", [False, True])
def test_with_no_logging_configured_the_end_of_a_warning_shows_too(is_configured):
    code = f"""
        import logging, tripwatch.testing
        if {is_configured}:
            logging.basicConfig()
        clock = tripwatch.testing.FakeClock()
        breaker = tripwatch.CircuitBreaker("db", clock=clock)
        for _ in range(10):
            breaker.admit().fail()
            clock.advance(5)
        breaker.call(int), breaker.call(int), breaker.force_open(), breaker.reset()
    """
    shown = re.findall(r"reason='([^']*)'", run_python(code).stderr)
    endings = [] if is_configured else ["2 probes passed", "forced open", "reset"]
    assert shown == ["8 of 8 calls failed, last: failure", *endings]
