"""What every adapter promises, as tests that need no particular test runner."""

import asyncio
import inspect
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, TypeVar
from unittest import TestCase

from tripwatch.breaker.circuit import CircuitBreaker
from tripwatch.breaker.errors import CircuitOpenError, ConcurrencyLimitError
from tripwatch.core.rules import ConsecutiveFailures
from tripwatch.telemetry.names import (
    CALL_EVENT,
    DURATION,
    ERROR_TYPE,
    OUTCOME,
    REASON,
    STATE,
    STATE_CHANGE_EVENT,
    WOULD_REJECT,
)
from tripwatch.testing.capture import CapturedTelemetry, capture_telemetry
from tripwatch.testing.clock import FakeClock

Self = TypeVar("Self")

# Unlike `assert`, these show the values under any runner, and survive `python -O`.
_check = TestCase()
_equal, _raises = _check.assertEqual, _check.assertRaises


def _test(body: Callable[[Self], Coroutine[Any, Any, None]]) -> Callable[[Self], None]:
    def test(self: Self) -> None:
        asyncio.run(body(self))

    test.__name__ = body.__name__
    return test


class _Client:
    """An adapter on a breaker that opens at 3 failures, for 10 s, and closes after 1 probe."""

    attempt: Callable[[str, Callable[[], object]], Any]

    def __init__(self, signals: CapturedTelemetry, **options: Any) -> None:
        self.signals, self.clock = signals, FakeClock()
        self.breaker = CircuitBreaker(
            "test", trip=ConsecutiveFailures(3), open_for=10, probes=1, clock=self.clock, **options
        )

    async def call(self, behaviour: str, during: Callable[[], object] = lambda: None) -> None:
        logged = len(self.logs())
        try:
            if inspect.isawaitable(result := self.attempt(behaviour, during)):
                await result
        finally:
            await self.wait_for_logs(CALL_EVENT, logged + 1)

    async def wait_for_logs(self, event: str, count: int) -> None:
        """Some clients settle a call later, on a thread of their own."""
        deadline = time.monotonic() + 20
        while len(self.logs(event)) < count:
            _check.assertLess(time.monotonic(), deadline, f"no {event} record came")
            await asyncio.sleep(0.005)

    def fail(self, times: int) -> None:
        for _ in range(times):
            self.breaker.admit().fail()

    def counts(self) -> dict[str, int]:
        return {outcome: n for outcome, n in self.breaker.snapshot().calls.items() if n}

    def spans(self, event: str = CALL_EVENT) -> list[Any]:
        return [span for span in self.signals.spans if span.name == f"{event} test"]

    def logs(self, event: str = CALL_EVENT) -> list[Any]:
        return [record for record in self.signals.logs if record["event"] == event]

    def value(self, instrument: str, **attributes: object) -> float:
        return self.signals.value(instrument, name="test", **attributes)


class AdapterContract:
    """Tests that every adapter must pass. Subclass it and write `connect`.

    pytest collects the subclass as it is. For unittest, derive it from `TestCase` too.
    """

    SECRET = "s3cr3t-marker"
    """Text that `connect` should put wherever it can, and that no signal may hold."""

    def connect(self, breaker: CircuitBreaker) -> Any:
        """A context manager, sync or async, that guards a client and gives `attempt`.

        `attempt(behaviour, during)`, sync or async, makes one call with that client:

        - `behaviour` is "succeed", "fail" or "decline", which is a healthy "no" such as a 404.
        - It calls `during()` while the dependency is handling the call, before its first item.
        - It swallows the dependency's errors, and lets a `RejectedError` out.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a connect(breaker) method")

    @asynccontextmanager
    async def _client(self, **options: Any) -> AsyncIterator[_Client]:
        async with AsyncExitStack() as stack:
            client = _Client(stack.enter_context(capture_telemetry()), **options)
            connection = self.connect(client.breaker)
            if hasattr(connection, "__aenter__"):
                client.attempt = await stack.enter_async_context(connection)
            else:
                client.attempt = stack.enter_context(connection)
            yield client

    async def _one_call(self, behaviour: str, takes: float, outcome: str, level: str) -> None:
        async with self._client(slow_after=2) as client:
            await client.call(behaviour, lambda: client.clock.advance(takes))
            [span], [record] = client.spans(), client.logs()
            _equal((span.attributes[OUTCOME], span.attributes[STATE]), (outcome, "closed"))
            _equal(ERROR_TYPE in span.attributes, outcome == "failure")
            _equal(span.status.is_ok, outcome != "failure")
            _equal((record[OUTCOME], record["log_level"]), (outcome, level))
            _equal(record[DURATION], takes)
            _equal(record["span_id"], f"{span.context.span_id:016x}")
            _equal(client.counts(), {outcome: 1})
            _equal((client.value("calls"), client.value("calls", outcome=outcome)), (1, 1))
            _equal(client.value("call.duration", outcome=outcome), 1)
            _equal(client.value("active_calls"), 0)

    @_test
    async def test_a_call_gives_one_span_one_count_and_one_log_record(self) -> None:
        await self._one_call("succeed", 0.5, "success", "debug")
        await self._one_call("decline", 0.5, "success", "debug")
        await self._one_call("succeed", 3, "slow", "info")
        await self._one_call("fail", 0.5, "failure", "info")
        await self._one_call("fail", 3, "failure", "info")

    @_test
    async def test_the_span_is_a_child_of_the_callers(self) -> None:
        async with self._client() as client:
            tracer = client.signals.tracer_provider.get_tracer("app")
            with tracer.start_as_current_span("request") as parent:
                await client.call("succeed")
            [span] = client.spans()
            _equal(span.parent.span_id, parent.get_span_context().span_id)

    @_test
    async def test_a_call_is_active_while_it_runs(self) -> None:
        async with self._client() as client:
            seen = []
            await client.call("succeed", lambda: seen.append(client.breaker.snapshot().active))
            _equal((seen, client.breaker.snapshot().active), ([1], 0))

    @_test
    async def test_a_rejection_reaches_nothing_and_links_to_the_trip(self) -> None:
        async with self._client() as client:
            for _ in range(3):
                await client.call("fail")
            await client.wait_for_logs(STATE_CHANGE_EVENT, 1)
            reached = []
            with _raises(CircuitOpenError) as rejection:
                await client.call("succeed", lambda: reached.append(True))
            _equal(reached, [])
            _equal((rejection.exception.name, rejection.exception.retry_after), ("test", 10))
            _equal(client.counts(), {"failure": 3, "rejected": 1})
            [trip], [*_, cause, rejected] = client.spans(STATE_CHANGE_EVENT), client.spans()
            _equal(trip.parent.span_id, cause.context.span_id)
            _equal([link.context.span_id for link in rejected.links], [trip.context.span_id])
            _equal([record["log_level"] for record in client.logs()], [*["info"] * 3, "debug"])
            _equal(client.value("call.duration"), 3)

    @_test
    async def test_a_probe_decides(self) -> None:
        for behaviour, state in (("succeed", "closed"), ("decline", "closed"), ("fail", "open")):
            async with self._client() as client:
                client.fail(3)
                client.clock.advance(10)
                await client.call(behaviour)
                _equal(client.breaker.state, state, behaviour)

    @_test
    async def test_a_call_counts_as_soon_as_it_is_overdue(self) -> None:
        async with self._client(slow_after=1) as client:
            client.fail(2)
            seen = []

            def during() -> None:
                client.clock.advance(2)
                seen.append(client.breaker.state)

            await client.call("succeed", during)
            _equal((seen, client.counts()), (["open"], {"failure": 2, "slow": 1}))

    @_test
    async def test_calls_past_the_limit_are_rejected_and_do_not_count(self) -> None:
        async with self._client(max_concurrent=1) as client:
            permit = client.breaker.admit()
            for _ in range(5):
                with _raises(ConcurrencyLimitError):
                    await client.call("succeed")
            permit.succeed()
            await client.call("succeed")
            _equal(client.counts(), {"success": 2, "rejected": 5})

    @_test
    async def test_traffic_returns_by_degrees(self) -> None:
        async with self._client(ramp_up=100) as client:
            client.fail(3)
            client.clock.advance(10)
            await client.call("succeed")
            await client.call("succeed")
            with _check.assertRaisesRegex(CircuitOpenError, "ramping up"):
                await client.call("succeed")
            rejected, trip = client.spans()[-1], client.spans(STATE_CHANGE_EVENT)[0]
            _check.assertIn("ramping up", rejected.attributes[REASON])
            _equal(rejected.links[0].context, trip.context)
            _check.assertTrue(0 < client.value("admitted.ratio") < 0.2)
            client.clock.advance(100)
            for _ in range(3):
                await client.call("succeed")
            _equal(client.counts(), {"failure": 3, "success": 5, "rejected": 1})

    @_test
    async def test_a_shadow_breaker_rejects_nothing(self) -> None:
        async with self._client(shadow=True) as client:
            client.fail(3)
            await client.call("succeed")
            _equal((client.breaker.state, client.counts()), ("open", {"failure": 3, "success": 1}))
            _check.assertIs(client.spans()[-1].attributes[WOULD_REJECT], True)

    @_test
    async def test_the_callers_data_is_in_no_signal(self) -> None:
        async with self._client() as client:
            for behaviour in ("succeed", "decline", "fail", "fail", "fail"):
                await client.call(behaviour)
            with _raises(CircuitOpenError) as rejection:
                await client.call("succeed")
            await client.wait_for_logs(STATE_CHANGE_EVENT, 1)
            signals = client.signals
            everything = [span.to_json() for span in signals.spans], signals.logs, signals.metrics
            _equal(len(client.spans()), 6)
            _check.assertNotIn(
                self.SECRET, repr((everything, rejection.exception, str(rejection.exception)))
            )
