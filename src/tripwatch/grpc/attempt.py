"""One admitted RPC, and what its ending says about the server. Shared by sync and asyncio."""

import time
from asyncio import CancelledError
from collections.abc import AsyncIterable, AsyncIterator, Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import copy_context
from typing import Any

from grpc import RpcError, StatusCode
from grpc.aio import ClientCallDetails

from tripwatch.breaker.circuit import CircuitBreaker
from tripwatch.core.pace import SHORTEST_HANG
from tripwatch.core.states import FAILURE, IGNORED, SUCCESS, TIMEOUT, Outcome
from tripwatch.grpc.retry_info import requested_wait
from tripwatch.telemetry.config import Fields
from tripwatch.telemetry.faults import error_type_of

_STATUS_FIELDS = {code: {"rpc.status_code": code.name} for code in StatusCode}
_OK = _STATUS_FIELDS[StatusCode.OK]

# gRPC gives the client's own doings a status too, and only the words tell them from the server's.
_LOCAL_CANCELS = ("Locally cancelled by application!", "Cancelled upon garbage collection!")
_CLIENT_FAULTS = {
    StatusCode.CANCELLED: ("Channel closed!",),
    StatusCode.INTERNAL: (
        "Exception serializing request!",
        "Exception deserializing response!",
        "Invalid metadata",
    ),
    StatusCode.RESOURCE_EXHAUSTED: ("message larger than max",),
    StatusCode.UNKNOWN: ("Exception iterating requests!",),
}


class Attempt:
    """Making one admits the call, or raises `RejectedError`.

    Its endings may come from any thread, and more than once. The first one counts.
    """

    __slots__ = (
        "_began",
        "_breaker",
        "_callers_timeout",
        "_context",
        "_failure_codes",
        "_streams",
        "call",
        "details",
        "first_message_timeout",
        "judges_responses",
        "servers_turn",
    )

    def __init__(
        self,
        breaker: CircuitBreaker,
        attributes: Fields,
        details: Any,
        streams: bool,
        failure_codes: Collection[StatusCode] | None,
    ) -> None:
        self._breaker = breaker  # Kept alive, in case its group drops it meanwhile.
        self._failure_codes, self._streams = failure_codes, streams
        # gRPC's callbacks run with some other call's context variables.
        self._context = copy_context()
        self._began = time.monotonic()  # gRPC's deadlines know nothing of the breaker's clock.
        self._callers_timeout: float | None = details.timeout
        self.details = details
        # Whether the caller is waiting for the server. Only then can giving up mean a hang.
        self.servers_turn = not streams
        self.first_message_timeout: float | None = None
        settings = breaker._gate.settings
        self.judges_responses, timeout = settings.failure_if is not None, settings.timeout
        if timeout is not None and (details.timeout is None or timeout <= details.timeout):
            if streams:
                self.first_message_timeout = timeout
            else:
                self._callers_timeout = None
                self.details = copy_details(details, details.method, timeout)
        self.call = breaker._gate.admit(attributes)  # Last, so nothing can leave it unsettled.

    # What passes through

    def watch(self, requests: Any) -> Any:
        """The request stream, with its faults and its pauses laid at the client's door."""
        if isinstance(requests, Collection):  # It has neither, and may be iterated again.
            return requests
        if isinstance(requests, AsyncIterable):
            return self._watch_async(requests)
        return self._watch_sync(requests)

    def _watch_sync(self, requests: Iterable[Any]) -> Iterator[Any]:
        with self._producing():
            for request in requests:
                self._uploading(paused=False)
                yield request
                self._uploading(paused=True)

    async def _watch_async(self, requests: AsyncIterable[Any]) -> AsyncIterator[Any]:
        with self._producing():
            async for request in requests:
                self._uploading(paused=False)
                yield request
                self._uploading(paused=True)

    @contextmanager
    def _producing(self) -> Iterator[None]:
        self._uploading(paused=True)
        try:
            yield
        except Exception as error:
            self._settle(IGNORED, error_type_of(error), error)
            raise
        self._uploading(paused=False)

    def _uploading(self, *, paused: bool) -> None:
        if not self._streams:  # There, it is reading that shows the caller to be waiting.
            self.servers_turn = not paused

    def delivered(self) -> None:
        self.servers_turn = False
        self._context.copy().run(self.call.delivered)

    # How it ends

    @property
    def is_unsettled(self) -> bool:
        return self.call in self.call.gate.in_flight

    def succeeded(self) -> None:
        self._context.copy().run(self.call.settle, SUCCESS, None, None, _OK)

    def returned(self, response: object) -> None:
        self._context.copy().run(self.call.returned, response, _OK)

    def cancelled(self) -> None:
        self._settle_as(self._judge_cancellation(), StatusCode.CANCELLED)

    def unanswered(self) -> None:
        self._settle(IGNORED)

    def timed_out(self) -> None:
        self._settle_as(TIMEOUT, StatusCode.DEADLINE_EXCEEDED)

    def raised(self, error: BaseException) -> None:
        if isinstance(error, CancelledError):
            self.cancelled()
        elif not isinstance(error, Exception):
            self._context.copy().run(self.call.raised, error)
        elif not isinstance(error, RpcError):
            self._settle(IGNORED, error_type_of(error), error)
        elif self.is_unsettled:
            try:
                code = error.code()
                outcome = self._judge(error, code)
                wait = requested_wait(error.trailing_metadata()) if outcome is not SUCCESS else 0.0
                self._settle_as(outcome, code, error, wait)
            except Exception as fault:
                self.call.gate.faults("classifying a gRPC error", fault)
            finally:
                self._settle(IGNORED, error_type_of(error), error)

    def _judge(self, error: RpcError, code: StatusCode) -> Outcome:
        words = error.details() or ""
        if code is StatusCode.CANCELLED and words in _LOCAL_CANCELS:
            return self._judge_cancellation()
        if any(sign in words for sign in _CLIENT_FAULTS.get(code, ())) or self.call.ignores(error):
            return IGNORED
        if code is StatusCode.DEADLINE_EXCEEDED:
            return self._judge_deadline()
        if self._failure_codes is None:
            return FAILURE if self.call.gate.settings.failure_on(error) else SUCCESS
        return FAILURE if code in self._failure_codes else SUCCESS

    def _judge_cancellation(self) -> Outcome:
        return self.call.judge_cancellation() if self.servers_turn else IGNORED

    def _judge_deadline(self) -> Outcome:
        timeout = self.details.timeout
        # The margin is for a server that passes the deadline on, less a little.
        if timeout is None or time.monotonic() - self._began < 0.9 * timeout:
            return TIMEOUT  # The server said so itself.
        if not self.servers_turn:
            return IGNORED
        # `pace.usual` starts from a guess, under which a process with tight deadlines that starts
        # during a hang would never trip.
        pace = self.call.gate.pace
        usual = pace.average if pace.samples else SHORTEST_HANG
        impatient = self._callers_timeout is not None and self._callers_timeout < usual
        return IGNORED if impatient else TIMEOUT

    def _settle_as(
        self, outcome: Outcome, code: StatusCode, error: Exception | None = None, wait: float = 0.0
    ) -> None:
        self._settle(
            outcome, None if outcome is SUCCESS else code.name, error, _STATUS_FIELDS[code], wait
        )

    def _settle(self, *verdict: Any) -> None:
        # A copy, since two threads cannot be in one context at once.
        self._context.copy().run(self.call.settle, *verdict)


def copy_details(details: Any, method: str, timeout: float | None) -> ClientCallDetails:
    """Sync channels take this class too, and keep their own value for what it lacks."""
    return ClientCallDetails(
        method, timeout, details.metadata, details.credentials, details.wait_for_ready
    )
