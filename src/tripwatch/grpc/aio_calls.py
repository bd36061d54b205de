"""Following an asyncio call to its end. Awaiting it in the interceptor would hang streams."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Generator
from functools import partial
from typing import Any, NoReturn, Self

import grpc
from grpc import aio

from tripwatch import RejectedError
from tripwatch.adapter import recast
from tripwatch.grpc.errors import CircuitOpenAioRpcError, ConcurrencyLimitAioRpcError
from tripwatch.grpc.guarded_call import OK, GuardedCall

_OK = grpc.StatusCode.OK
# gRPC reports this when the server finishes while the client still writes. The true status
# replaces it once all messages are read, with no callback, so we poll for a few seconds.
_WRITE_FAILED = "Internal error from Core"
_LONGEST_DELAY = 3.0

_tasks: set[asyncio.Task[None]] = set()  # The event loop holds its tasks only weakly.


def judge_finished(guarded: GuardedCall, rpc: Any, delay: float = 0.001) -> None:
    if guarded.is_awaited:
        return
    try:
        if type(rpc) is FailedCall:
            guarded.raised(rpc.error)
        elif (code := _run_now(rpc.code())) is not _OK:
            details = _run_now(rpc.details())
            if code is not grpc.StatusCode.INTERNAL or details != _WRITE_FAILED:
                metadata = _run_now(rpc.initial_metadata()), _run_now(rpc.trailing_metadata())
                guarded.raised(aio.AioRpcError(code, *metadata, details))
            elif delay > _LONGEST_DELAY:
                guarded.ignore()
            else:
                again = partial(judge_finished, guarded, rpc, 2 * delay)
                asyncio.get_running_loop().call_later(delay, again)
        elif guarded.streams or not guarded.permit.judges_results:
            guarded.returned(None)
        else:
            judge = asyncio.create_task(_judge_response(guarded, rpc))
            _tasks.add(judge)
            judge.add_done_callback(_tasks.discard)
    except Exception as fault:  # If raised, it would replace the caller's result.
        guarded.permit.report_fault("reading a gRPC status", fault)
        guarded.raised(fault)


async def _judge_response(guarded: GuardedCall, rpc: Any) -> None:
    try:
        guarded.returned(await rpc)
    except BaseException as error:
        guarded.raised(error)


def _run_now(getter: Coroutine[Any, Any, Any]) -> Any:
    """Run a finished call's getter now, so that it is counted before its caller goes on."""
    try:
        getter.send(None)
    except StopIteration as stop:
        return stop.value
    getter.close()
    raise RuntimeError("a finished gRPC call did not have its status ready")


def rejected(error: RejectedError) -> "FailedCall":
    """A rejection is returned, since outer interceptors expect a call that failed, not an error."""
    return FailedCall(recast(error, CircuitOpenAioRpcError, ConcurrencyLimitAioRpcError))


def timed_out(guarded: GuardedCall) -> "FailedCall":
    code = grpc.StatusCode.DEADLINE_EXCEEDED
    return FailedCall(
        aio.AioRpcError(code, aio.Metadata(), aio.Metadata(), guarded.timeout_message)
    )


class _Proxy:
    """Forwards everything to gRPC's call, and makes sure that its end is recorded."""

    def __init__(self, rpc: Any, guarded: GuardedCall) -> None:
        self._rpc, self._guarded, self._interceptor_task = rpc, guarded, asyncio.current_task()
        # The channel uses these on every call, and `__getattr__` is slow.
        self.done, self.cancel, self.add_done_callback = rpc.done, rpc.cancel, rpc.add_done_callback
        try:
            rpc.add_done_callback(partial(judge_finished, guarded))
        except NotImplementedError:  # An inner interceptor returned a plain response.
            judge_finished(guarded, rpc)

    def __getattr__(self, name: str) -> Any:
        rpc = object.__getattribute__(self, "_rpc")
        # While an outer interceptor awaits the status, as OpenTelemetry's does, the caller's
        # timeout cancels that wait and would leave the RPC running with nobody to end it.
        if (task := self._interceptor_task) is not None:
            self._interceptor_task = None
            task.add_done_callback(lambda _: task.cancelled() and rpc.cancel())
        return getattr(rpc, name)

    async def code(self) -> Any:
        await self.__getattr__("code")()
        return await self._rpc.code()  # `time_out` may have ended the wait.

    def time_out(self) -> None:
        if not (rpc := self._rpc).done():
            self._guarded.cancelled()
            self._rpc = timed_out(self._guarded)
            rpc.cancel()

    def _interrupted(self, rpc: Any, error: BaseException) -> None:
        """Handle an error from a wait on `rpc`. If `time_out` caused it, raise the timeout."""
        if self._rpc is not rpc and isinstance(error, asyncio.CancelledError):
            task = asyncio.current_task()
            if not (task and task.cancelling()):
                raise self._rpc.error from None
        # A call that could not be sent, say for bad metadata, never gets a status or calls back.
        elif isinstance(error, Exception) and not isinstance(error, grpc.RpcError):
            self._guarded.raised(error)


@aio.UnaryUnaryCall.register
class UnaryResponse(_Proxy):
    """Most such calls are awaited at once, and then their end is cheapest to record there."""

    def __await__(self) -> Generator[Any, None, Any]:
        guarded = self._guarded
        guarded.is_awaited = True
        try:
            response = yield from self._rpc.__await__()
        except BaseException as error:
            guarded.raised(error)
            raise
        if guarded.permit.is_plain:  # `returned` would do the same, at the cost of one more call.
            guarded.permit.succeed(OK)
        else:
            guarded.returned(response)
        return response


@aio.StreamUnaryCall.register
class UploadResponse(_Proxy):
    def __await__(self) -> Generator[Any, None, Any]:
        rpc = self._rpc
        try:
            return (yield from rpc.__await__())
        except BaseException as error:
            self._interrupted(rpc, error)
            raise


class ResponseStream(_Proxy):
    """Watches for the first message."""

    _messages: AsyncIterator[Any]
    _unread = True

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        # Under an outer interceptor that wraps the messages, `write` demands gRPC's own class.
        return self._rpc.__class__

    def __aiter__(self) -> Self:
        self._messages = aiter(self._rpc)
        return self

    def __anext__(self) -> Awaitable[Any]:
        message = self._messages.__anext__()
        return self._first(message) if self._unread else message

    def read(self) -> Awaitable[Any]:
        message: Awaitable[Any] = self._rpc.read()
        return self._first(message) if self._unread else message

    async def _first(self, reading: Awaitable[Any]) -> Any:
        rpc, self._unread = self._rpc, False
        self._guarded.resume()
        try:
            message = await reading
        except BaseException as error:
            self._interrupted(rpc, error)
            raise
        # If the message arrived just as we timed out, the next read would look cancelled.
        if self._rpc is not rpc:
            raise self._rpc.error
        if message is not aio.EOF:
            self._guarded.first_message()
        return message


def _getter(name: str) -> Callable[["FailedCall"], Awaitable[Any]]:
    async def get(self: "FailedCall") -> Any:
        return getattr(self.error, name)()

    return get


@aio.UnaryUnaryCall.register
@aio.UnaryStreamCall.register
@aio.StreamUnaryCall.register
@aio.StreamStreamCall.register
class FailedCall:
    """A call of any shape that has already ended with `error`."""

    _channel = None  # When an older grpcio closes a channel, it raises for a call without this.

    def __init__(self, error: Any) -> None:
        self.error = error

    code = _getter("code")
    details = _getter("details")
    debug_error_string = _getter("debug_error_string")
    initial_metadata = _getter("initial_metadata")
    trailing_metadata = _getter("trailing_metadata")

    async def read(self) -> NoReturn:
        raise self.error

    __anext__ = wait_for_connection = read

    def __await__(self) -> Generator[Any, None, NoReturn]:
        return self.read().__await__()

    def __aiter__(self) -> Self:
        return self

    async def write(self, request: object) -> NoReturn:
        raise asyncio.InvalidStateError("RPC already finished.")

    async def done_writing(self) -> None:
        return None

    def add_done_callback(self, callback: Callable[[Self], object]) -> None:
        callback(self)

    def done(self) -> bool:
        return True

    def cancel(self) -> bool:
        return False

    cancelled = cancel

    def time_remaining(self) -> None:
        return None
