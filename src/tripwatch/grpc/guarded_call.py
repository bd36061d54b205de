"""One admitted RPC, which turns gRPC's endings into a permit's verdicts. Sync and asyncio."""

from asyncio import CancelledError
from collections.abc import Callable, Collection
from time import monotonic
from typing import Any, TypeAlias

from grpc import RpcError, StatusCode
from grpc.aio import ClientCallDetails

from tripwatch import Permit
from tripwatch.adapter import Fields, grpc_retry_after, is_grpc_client_fault

StartTimer: TypeAlias = Callable[[float, Callable[[], None]], Callable[[], object]]
"""Takes a delay and an action, and returns a function that stops the timer."""

_STATUS_FIELDS = {code: {"rpc.status_code": code.name} for code in StatusCode}
OK = _STATUS_FIELDS[StatusCode.OK]

# Only these details tell the caller's own cancellation from a server that answers CANCELLED.
_LOCAL_CANCELS = ("Locally cancelled by application!", "Cancelled upon garbage collection!")


class GuardedCall:
    """`Router.admit` makes one.

    Its endings may come from any thread, and more than once. The first one counts.

    Attributes:
        details: What to send, with the breaker's timeout if that is to be the deadline.
        started: When it began, by gRPC's clock and not the breaker's.
        streams: Whether the response is a stream.
        request: What is sent. Its size can show that a status is the client's fault.
        idle_timeout: The breaker's timeout, if it limits each wait and is not the deadline.
        timeout_message: Empty until `idle_timeout` runs out. Then, the text of the caller's error.
        is_awaited: Whether an asyncio caller is waiting for the response, and will report the end.
    """

    permit: Permit
    details: Any
    started: float
    failure_codes: Collection[StatusCode] | None
    streams = False
    idle_timeout: float | None = None
    timeout_message = ""
    is_awaited = False
    request: object = None
    _is_waiting = True
    _has_delivered = _has_our_deadline = False
    _stop_timer: Callable[[], object] | None = None
    _cancel_rpc: Callable[[], object] | None = None

    def prepare(self, streams: bool, start_timer: StartTimer | None) -> None:
        """Set up a stream, or the breaker's timeout. With no timer, that becomes the deadline."""
        self.streams, details, timeout = streams, self.details, self.permit.timeout
        if timeout is not None and (details.timeout is None or timeout <= details.timeout):
            if start_timer is None:
                self.details = copy_details(details, details.method, timeout)
                self._has_our_deadline = True
            else:
                self.idle_timeout, self._start_timer = timeout, start_timer
        if streams:
            self.pause()  # Nobody waits for a stream until it is read.

    # While it runs

    def pause(self) -> None:
        """The call now waits for the caller's own code."""
        self._is_waiting = False
        self.permit.pause()

    def resume(self) -> None:
        """The call now waits for the server."""
        self._waiting_since = monotonic()
        self._is_waiting = True
        # A stream may be a subscription, on which a healthy server has nothing to say yet.
        self.permit.resume(may_be_silent=self.streams)
        if self.idle_timeout is not None and self._stop_timer is None:
            self._set_timer(self.idle_timeout)

    def first_message(self) -> None:
        self._is_waiting, self._has_delivered = False, True
        self._clear_timer()
        self.permit.first_item()

    def on_idle_timeout(self, cancel_rpc: Callable[[], object]) -> None:
        """Say how to end the RPC when `idle_timeout` runs out. The function must be quick."""
        self._cancel_rpc = cancel_rpc
        if self.timeout_message:
            cancel_rpc()

    def _set_timer(self, delay: float) -> None:
        if not self.permit.settled:
            action = self._time_out if self.streams else self._check_progress
            self._stop_timer = self._start_timer(delay, action)

    def _check_progress(self) -> None:
        """Set an upload's timer again when it fires, which is cheaper than at each request."""
        waited = monotonic() - self._waiting_since if self._is_waiting else 0.0
        left = (self.idle_timeout or 0.0) - waited
        return self._set_timer(left) if left > 0 else self._time_out()

    def _time_out(self) -> None:
        missing = "first message" if self.streams else "progress or response"
        self.timeout_message = (
            f"Deadline Exceeded: no {missing} within the breaker's timeout of "
            f"{self.idle_timeout:g} s"
        )
        try:
            if self._cancel_rpc is not None:
                self._cancel_rpc()
        except Exception as fault:  # If raised, it would end the thread that all timers share.
            self.permit.report_fault("cancelling a gRPC call", fault)

    def _clear_timer(self) -> None:
        if (stop_timer := self._stop_timer) is not None:
            self._stop_timer = None
            stop_timer()

    # How it ends

    def returned(self, response: object) -> None:
        """It ended with OK. `response` is looked at only if `permit.judges_results`."""
        if self._stop_timer is not None:
            self._clear_timer()
        permit = self.permit
        if permit.is_plain or self.streams:
            permit.succeed(OK)
        else:
            permit.set_attributes(OK)
            permit.record_result(response)

    def cancelled(self) -> None:
        """It was cancelled on this side, by the caller or by `idle_timeout`."""
        if self.timeout_message:
            self._ended(_STATUS_FIELDS[StatusCode.DEADLINE_EXCEEDED])
            self.permit.timed_out(error_type="DEADLINE_EXCEEDED")
        else:
            self._ended(_STATUS_FIELDS[StatusCode.CANCELLED])
            self.permit.cancelled(error_type="CANCELLED")

    def ignore(self, error: Exception | None = None) -> None:
        self._clear_timer()
        self.permit.ignore(error)

    def raised(self, error: BaseException) -> None:
        if isinstance(error, CancelledError):
            self.cancelled()
        elif not isinstance(error, Exception):
            self._clear_timer()
            self.permit.record_error(error)
        else:
            try:
                if isinstance(error, RpcError) and not self.permit.settled:
                    self._judge_status(error, error.code(), error.details() or "")
            except Exception as fault:
                self.permit.report_fault("classifying a gRPC error", fault)
            finally:
                self.ignore(error)  # An error with no status came from the client's own code.

    def _judge_status(self, error: RpcError, code: StatusCode, details: str) -> None:
        if code is StatusCode.CANCELLED and details in _LOCAL_CANCELS:
            return self.cancelled()
        self._ended(_STATUS_FIELDS[code])
        permit, name = self.permit, code.name
        if is_grpc_client_fault(name, details, self.details.metadata, self.request):
            return permit.ignore(error, error_type=name)
        wait = grpc_retry_after(error.trailing_metadata())
        if code is not StatusCode.DEADLINE_EXCEEDED:
            failed = None if self.failure_codes is None else code in self.failure_codes
            return permit.record_error(error, error_type=name, retry_after=wait, is_failure=failed)
        timeout = self.details.timeout
        # An early one is the server's own answer. The margin is for a server that passes our
        # deadline on to its own calls, a little shortened.
        if timeout is None or monotonic() - self.started < 0.9 * timeout:
            return permit.timed_out(error, error_type=name, retry_after=wait)
        if self._has_delivered:  # A deadline is a usual way to end a subscription.
            return permit.cancelled(error_type=name)
        if not self._is_waiting:
            return permit.ignore(error, error_type=name)
        callers = None if self._has_our_deadline else timeout
        return permit.timed_out(error, error_type=name, retry_after=wait, callers_timeout=callers)

    def _ended(self, status: Fields) -> None:
        self._clear_timer()
        self.permit.set_attributes(status)


def copy_details(details: Any, method: str, timeout: float | None) -> ClientCallDetails:
    """Sync channels accept this class too, and keep their own value for what it lacks."""
    return ClientCallDetails(
        method, timeout, details.metadata, details.credentials, details.wait_for_ready
    )
