"""One admitted RPC, and what its ending says about the server. Shared by sync and asyncio."""

from asyncio import CancelledError
from collections.abc import Callable, Collection
from contextvars import copy_context
from os import getpid
from time import monotonic
from typing import Any, TypeAlias

from grpc import RpcError, StatusCode
from grpc.aio import ClientCallDetails

from tripwatch.breaker.call import admit
from tripwatch.breaker.circuit import CircuitBreaker
from tripwatch.breaker.classify import judge_error
from tripwatch.core.latency import SHORTEST_HANG
from tripwatch.core.states import FAILURE, IGNORED, SUCCESS, TIMEOUT, Outcome
from tripwatch.grpc.retry_info import requested_wait
from tripwatch.telemetry.config import Fields
from tripwatch.telemetry.fields import error_type_of

StartTimer: TypeAlias = Callable[[float, Callable[[], None]], Callable[[], object]]
"""Takes a delay and an action, and returns what stops the timer."""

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

    patience: float | None = None
    """The breaker's timeout, where it bounds waits for the server and is not the deadline."""
    expiry = ""
    """Once such a wait has run out, the details of the caller's error."""
    _stop_timer: Callable[[], object] | None = None
    _give_up: Callable[[], object] | None = None

    def __init__(
        self,
        breaker: CircuitBreaker,
        attributes: Fields,
        details: Any,
        streams: bool,
        failure_codes: Collection[StatusCode] | None,
        start_timer: StartTimer | None,
    ) -> None:
        self._breaker = breaker  # Kept alive, in case its group drops it meanwhile.
        self._failure_codes, self.streams = failure_codes, streams
        # gRPC's callbacks run with some other call's context variables.
        self._context = copy_context()
        self._began = monotonic()  # gRPC's deadlines know nothing of the breaker's clock.
        self._process = getpid()
        self._asked = self.details = details
        engine = breaker._engine
        self.judges_response = engine.settings.failure_if is not None and not streams
        timeout = engine.settings.timeout
        if timeout is not None and (details.timeout is None or timeout <= details.timeout):
            if start_timer is None:
                self.details = copy_details(details, details.method, timeout)
            else:
                self.patience, self._start_timer = timeout, start_timer
        self.call = call = admit(engine, attributes)  # Last, so nothing can leave it unsettled.
        # Only while the caller waits for the server can giving up mean a hang.
        self._waiting_since = None if streams else call.started

    @property
    def is_ours(self) -> bool:
        """False in a forked child, where touching the parent's call can crash gRPC."""
        return self._process == getpid()

    # Whose turn it is

    def wait_for_server(self) -> None:
        """A stream's first read began, or an upload handed over a request or its end."""
        self._began_waiting = monotonic()
        self._waiting_since = self.call.started if self.streams else self.call.engine.clock()
        if self.patience is not None and self._stop_timer is None:
            self._arm(self.patience)

    def stop_waiting(self) -> None:
        self._waiting_since = None

    def delivered(self) -> None:
        self.stop_waiting()
        self._disarm()
        self._context.copy().run(self.call.first_item)

    def on_expiry(self, give_up: Callable[[], object]) -> None:
        """How to end the RPC when patience runs out. It must be quick."""
        self._give_up = give_up
        if self.expiry:
            give_up()

    def _arm(self, delay: float) -> None:
        if self.is_unsettled:
            action = self._expire if self.streams else self._check_progress
            self._stop_timer = self._start_timer(delay, action)

    def _check_progress(self) -> None:
        """An upload's timer is put back when it fires, which is cheaper than at each request."""
        waited = 0.0 if self._waiting_since is None else monotonic() - self._began_waiting
        left = (self.patience or 0.0) - waited
        return self._arm(left) if left > 0 else self._expire()

    def _expire(self) -> None:
        missing = "first message" if self.streams else "progress or response"
        self.expiry = (
            f"Deadline Exceeded: no {missing} within the breaker's timeout of {self.patience:g} s"
        )
        try:
            if self._give_up is not None:
                self._give_up()
        except Exception as fault:  # Let out, it would end the thread that all timers share.
            self.call.engine.emitter.fault("cancelling a gRPC call", fault)

    def _disarm(self) -> None:
        if (stop_timer := self._stop_timer) is not None:
            self._stop_timer = None
            stop_timer()

    # How it ends

    @property
    def is_unsettled(self) -> bool:
        return self.call in self.call.engine.in_flight

    def returned(self, response: object) -> None:
        """It ended with OK. `response` matters only under `judges_response`."""
        if self.patience is not None:
            self._disarm()
        if not self.judges_response:
            self._settle(SUCCESS, None, None, _OK)
        elif self.is_unsettled:
            self.call.add_attributes(_OK)
            self._context.copy().run(self.call.returned, response)

    def cancelled(self) -> None:
        if self.expiry:
            return self._settle_as(TIMEOUT, StatusCode.DEADLINE_EXCEEDED)
        engine, since = self.call.engine, self._waiting_since
        hung = since is not None and engine.latency.was_hung(
            since, engine.clock(), engine.settings.slow_after
        )
        return self._settle_as(TIMEOUT if hung else IGNORED, StatusCode.CANCELLED)

    def ignore(self, error: Exception | None = None) -> None:
        self._settle(IGNORED, None if error is None else error_type_of(error), error)

    def raised(self, error: BaseException) -> None:
        if isinstance(error, CancelledError):
            self.cancelled()
        elif not isinstance(error, Exception):
            self._disarm()
            self._context.copy().run(self.call.raised, error)
        elif not isinstance(error, RpcError):
            self.ignore(error)
        elif self.is_unsettled:
            try:
                self._ended_with(error, error.code(), error.details() or "")
            except Exception as fault:
                self.call.engine.emitter.fault("classifying a gRPC error", fault)
            finally:
                self.ignore(error)

    def _ended_with(self, error: RpcError, code: StatusCode, words: str) -> None:
        if code is StatusCode.CANCELLED and words in _LOCAL_CANCELS:
            return self.cancelled()
        outcome = self._judge(error, code, words)
        wait = requested_wait(error.trailing_metadata()) if outcome is not SUCCESS else 0.0
        return self._settle_as(outcome, code, error, wait)

    def _judge(self, error: RpcError, code: StatusCode, words: str) -> Outcome:
        if any(sign in words for sign in _CLIENT_FAULTS.get(code, ())) or self._ignores(error):
            return IGNORED
        if code is StatusCode.DEADLINE_EXCEEDED:
            return self._judge_deadline()
        if self._failure_codes is None:
            return FAILURE if self.call.engine.settings.failure_on(error) else SUCCESS
        return FAILURE if code in self._failure_codes else SUCCESS

    def _judge_deadline(self) -> Outcome:
        timeout = self.details.timeout
        # The margin is for a server that passes the deadline on, less a little.
        if timeout is None or monotonic() - self._began < 0.9 * timeout:
            return TIMEOUT  # The server said so itself.
        if self._waiting_since is None:
            return IGNORED
        # `usual` starts from a guess, under which a process with tight deadlines that starts
        # during a hang would never trip.
        latency = self.call.engine.latency
        usual = latency.average if latency.samples else SHORTEST_HANG
        impatient = self.details is self._asked and timeout < usual
        return IGNORED if impatient else TIMEOUT

    def _settle_as(
        self, outcome: Outcome, code: StatusCode, error: Exception | None = None, wait: float = 0.0
    ) -> None:
        self._settle(
            outcome, None if outcome is SUCCESS else code.name, error, _STATUS_FIELDS[code], wait
        )

    def _ignores(self, error: Exception) -> bool:
        engine = self.call.engine
        verdict = judge_error(error, engine.settings.ignore, bool, engine.emitter.fault, SUCCESS)
        return verdict is not None and verdict.outcome is IGNORED

    def _settle(
        self,
        outcome: Outcome,
        error_type: str | None,
        error: Exception | None,
        attributes: Fields | None = None,
        wait: float = 0.0,
    ) -> None:
        self._disarm()
        if attributes and self.is_unsettled:
            self.call.add_attributes(attributes)
        # A copy, since two threads cannot be in one context at once.
        self._context.copy().run(self.call.settle, outcome, error_type, error, wait)


def copy_details(details: Any, method: str, timeout: float | None) -> ClientCallDetails:
    """Sync channels take this class too, and keep their own value for what it lacks."""
    return ClientCallDetails(
        method, timeout, details.metadata, details.credentials, details.wait_for_ready
    )
