"""What every surface promises. Subclass `Contract` and supply a `connect` fixture.

`connect(breaker)` (sync or async) gives `async attempt(behaviour, during)`, which makes one call:

- `behaviour` is "succeed", "fail", or "decline" (the dependency answers with a business error).
- `during()` must be called while the dependency is handling the call, before its first item.
- It puts MARKER in all that it can: arguments, results, metadata, headers, URLs and messages.
- It swallows the dependency's errors, and lets a `RejectedError` out.
"""

import inspect

import pytest

from tests.support import counts, eventually, fail
from tripwatch import CircuitOpenError, ConcurrencyLimitError

MARKER = "s3cr3t-marker"


def call_spans(signals, name="test"):
    return [span for span in signals.spans if span.name == f"circuit_breaker.call {name}"]


def change_spans(signals, name="test"):
    return [span for span in signals.spans if span.name == f"circuit_breaker.state_change {name}"]


def call_logs(signals):
    return [record for record in signals.logs if record["event"] == "circuit_breaker.call"]


def change_logs(signals):
    return [record for record in signals.logs if record["event"] == "circuit_breaker.state_change"]


def everything(signals):
    spans = [span.to_json() for span in signals.spans]
    return repr((spans, signals.logs, signals.metrics))


class Contract:
    @pytest.fixture
    def guarded(self, connect, make_breaker, signals):
        async def make(**options):
            breaker = make_breaker(**options)
            attempt = connect(breaker)
            if inspect.isawaitable(attempt):
                attempt = await attempt

            async def settled_attempt(behaviour, during=lambda: None):
                logged = len(call_logs(signals))
                try:
                    await attempt(behaviour, during)
                finally:  # Some clients settle a call on a thread of their own.
                    eventually(lambda: len(call_logs(signals)) > logged)

            return breaker, settled_attempt

        return make

    @pytest.mark.parametrize(
        ("behaviour", "takes", "outcome", "level"),
        [
            ("succeed", 0.5, "success", "debug"),
            ("decline", 0.5, "success", "debug"),
            ("succeed", 3, "slow", "info"),
            ("fail", 0.5, "failure", "info"),
            ("fail", 3, "failure", "info"),
        ],
    )
    async def test_a_call_gives_one_span_one_count_and_one_log_record(
        self, guarded, signals, clock, behaviour, takes, outcome, level
    ):
        breaker, attempt = await guarded(slow_after=2)
        await attempt(behaviour, lambda: clock.advance(takes))

        [span], [record] = call_spans(signals), call_logs(signals)
        assert span.attributes["circuit_breaker.outcome"] == outcome
        assert span.attributes["circuit_breaker.state"] == "closed"
        assert ("error.type" in span.attributes) == (outcome == "failure")
        assert span.status.is_ok == (outcome != "failure")
        assert (record["circuit_breaker.outcome"], record["log_level"]) == (outcome, level)
        assert record["circuit_breaker.duration"] == takes
        assert record["span_id"] == f"{span.context.span_id:016x}"
        assert counts(breaker) == {outcome: 1}
        assert signals.value("calls", name="test") == 1
        assert signals.value("calls", name="test", outcome=outcome) == 1
        assert signals.value("call.duration", name="test", outcome=outcome) == 1
        assert signals.value("active_calls", name="test") == 0

    async def test_the_span_is_a_child_of_the_callers(self, guarded, signals):
        _, attempt = await guarded()
        with signals.tracer_provider.get_tracer("app").start_as_current_span("request") as parent:
            await attempt("succeed")
        [span] = call_spans(signals)
        assert span.parent.span_id == parent.get_span_context().span_id

    async def test_a_call_is_active_while_it_runs(self, guarded):
        breaker, attempt = await guarded()
        seen = []
        await attempt("succeed", lambda: seen.append(breaker.snapshot().active))
        assert (seen, breaker.snapshot().active) == ([1], 0)

    async def test_a_rejection_reaches_nothing_and_links_to_the_trip(self, guarded, signals):
        breaker, attempt = await guarded()
        for _ in range(3):
            await attempt("fail")
        eventually(lambda: change_logs(signals))
        reached = []
        with pytest.raises(CircuitOpenError) as rejection:
            await attempt("succeed", lambda: reached.append(True))

        assert not reached
        assert (rejection.value.name, rejection.value.retry_after) == ("test", 10)
        assert counts(breaker) == {"failure": 3, "rejected": 1}
        [trip], [*_, cause, rejected] = change_spans(signals), call_spans(signals)
        assert trip.parent.span_id == cause.context.span_id
        assert [link.context.span_id for link in rejected.links] == [trip.context.span_id]
        assert [record["log_level"] for record in call_logs(signals)] == [*["info"] * 3, "debug"]
        assert signals.value("call.duration", name="test") == 3

    @pytest.mark.parametrize(
        ("behaviour", "state"), [("succeed", "closed"), ("decline", "closed"), ("fail", "open")]
    )
    async def test_a_probe_decides(self, guarded, clock, behaviour, state):
        breaker, attempt = await guarded()
        fail(breaker, 3)
        clock.advance(10)
        await attempt(behaviour)
        assert breaker.state == state

    async def test_a_call_counts_as_soon_as_it_is_overdue(self, guarded, clock):
        breaker, attempt = await guarded(slow_after=1)
        fail(breaker, 2)
        seen = []
        await attempt("succeed", lambda: (clock.advance(2), seen.append(breaker.state)))
        assert seen == ["open"]
        assert counts(breaker) == {"failure": 2, "slow": 1}

    async def test_calls_past_the_limit_are_rejected_and_do_not_count(self, guarded):
        breaker, attempt = await guarded(max_concurrent=1)
        permit = breaker.admit()
        for _ in range(5):
            with pytest.raises(ConcurrencyLimitError):
                await attempt("succeed")
        permit.succeed()
        await attempt("succeed")
        assert counts(breaker) == {"success": 2, "rejected": 5}

    async def test_traffic_returns_by_degrees(self, guarded, clock, signals):
        breaker, attempt = await guarded(ramp_up=100)
        fail(breaker, 3)
        clock.advance(10)
        await attempt("succeed")
        await attempt("succeed")
        with pytest.raises(CircuitOpenError, match="ramping up"):
            await attempt("succeed")
        assert "ramping up" in call_spans(signals)[-1].attributes["circuit_breaker.reason"]
        assert call_spans(signals)[-1].links[0].context == change_spans(signals)[0].context
        assert 0 < signals.value("admitted.ratio", name="test") < 0.2
        clock.advance(100)
        for _ in range(3):
            await attempt("succeed")
        assert counts(breaker) == {"failure": 3, "success": 5, "rejected": 1}

    async def test_a_shadow_breaker_rejects_nothing(self, guarded, signals):
        breaker, attempt = await guarded(shadow=True)
        fail(breaker, 3)
        await attempt("succeed")
        assert breaker.state == "open"
        assert counts(breaker) == {"failure": 3, "success": 1}
        assert call_spans(signals)[-1].attributes["circuit_breaker.would_reject"] is True

    async def test_the_callers_data_is_in_no_signal(self, guarded, signals):
        _, attempt = await guarded()
        for behaviour in ("succeed", "decline", "fail", "fail", "fail"):
            await attempt(behaviour)
        with pytest.raises(CircuitOpenError) as rejection:
            await attempt("succeed")
        eventually(lambda: change_logs(signals))
        assert len(call_spans(signals)) == 6
        assert MARKER not in everything(signals) + str(rejection.value)
