"""The global providers can be set only once, so each of these is a process of its own."""

from tests.support import run_python

USED_BREAKER = """
        from tripwatch import CircuitBreaker, ConsecutiveFailures, Telemetry
        breaker = CircuitBreaker("early", trip=ConsecutiveFailures(1), open_for=60)
        guarded = breaker(int)
        guarded()
"""


def test_with_no_set_up_only_a_trip_is_written_and_to_stderr():
    done = run_python(USED_BREAKER + "        breaker.admit().fail()")
    assert done.stdout == ""
    [line] = done.stderr.splitlines()
    assert line.startswith("circuit_breaker.state_change circuit_breaker.name='early'")


def test_set_up_after_first_use_gets_every_later_signal():
    run_python(
        USED_BREAKER
        + """
        import structlog
        from opentelemetry import metrics, trace
        from tripwatch.testing import CapturedTelemetry

        app = CapturedTelemetry()
        given = CircuitBreaker("given", telemetry=Telemetry(meter_provider=app.meter_provider))
        trace.set_tracer_provider(app.tracer_provider)
        metrics.set_meter_provider(app.meter_provider)
        logs = structlog.testing.LogCapture()
        structlog.configure(processors=[logs])
        late = CircuitBreaker("late")
        guarded(), late.call(int), given.call(int), breaker.admit().fail()

        assert len(app.spans) == len(logs.entries) == 5, (app.spans, logs.entries)
        assert app.value("call.duration") == 4
        calls = [app.value("calls", name=name) for name in ("early", "given", "late")]
        assert calls == [3, 1, 1], calls
        assert app.value("status", name="early") == 1

        again = structlog.testing.LogCapture()
        structlog.configure(processors=[again])
        late.call(int)
        assert len(again.entries) == 1
        """
    )


def test_importing_loads_nothing_heavy_and_starts_no_thread():
    run_python("""
        import sys, threading, tripwatch
        tripwatch.CircuitBreaker("b").call(int)
        heavy = "grpc", "opentelemetry.sdk", "httpx", "requests", "aiohttp", "redis", "pika"
        assert not [name for name in heavy if name in sys.modules]
        assert threading.active_count() == 1
    """)
