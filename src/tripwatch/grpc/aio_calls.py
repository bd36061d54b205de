"""Following an asyncio call to its end. Awaiting it in the interceptor would hang streams."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Generator
from functools import partial
from typing import Any, NoReturn, Self

import grpc
from grpc import aio

from tripwatch.grpc.guarded_call import GuardedCall

_OK = grpc.StatusCode.OK
# gRPC reports this when the server finishes while the client still writes. The true status
# replaces it once all messages are read, with no callback, so we poll for a few seconds.
_WRITE_FAILED = "Internal error from Core"
_LONGEST_DELAY = 3.0

_tasks: set[asyncio.Task[None]] = set()  # The event loop holds its tasks only weakly.


def _judge_finished(guarded: GuardedCall, rpc: Any, delay: float = 0.001) -> None:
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
                again = partial(_judge_finished, guarded, rpc, 2 * delay)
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


def timed_out(guarded: GuardedCall) -> "FailedCall":
    code = grpc.StatusCode.DEADLINE_EXCEEDED
    return FailedCall(
        aio.AioRpcError(code, aio.Metadata(), aio.Metadata(), guarded.timeout_details)
    )


class _Proxy:
    """Forwards everything to gRPC's call, and makes sure that its end is recorded."""

    _is_listening = False

    def __init__(self, rpc: Any, guarded: GuardedCall) -> None:
        self._forward_to(rpc)
        self._guarded = guarded
        if interceptors := asyncio.current_task():
            interceptors.add_done_callback(self._interceptors_done)

    def _forward_to(self, rpc: Any) -> None:
        self._rpc = rpc
        # The channel uses these on every call. Through `__getattr__` they would call `listen`.
        self.done, self.cancel, self.add_done_callback = rpc.done, rpc.cancel, rpc.add_done_callback

    def _interceptors_done(self, interceptors: asyncio.Task[Any]) -> None:
        # While an outer interceptor awaits the status, as OpenTelemetry's does, the caller's
        # timeout cancels that wait and would leave the RPC running with nobody to end it.
        if interceptors.cancelled():
            self._rpc.cancel()
        if not self._is_listening:
            self.listen()

    def listen(self) -> None:
        """Have a callback record the call's end."""
        self._is_listening = True
        judge = partial(_judge_finished, self._guarded)
        if self._rpc.done():
            judge(self._rpc)
        else:
            self._rpc.add_done_callback(judge)

    def __getattr__(self, name: str) -> Any:
        rpc = object.__getattribute__(self, "_rpc")
        if not self._is_listening:
            self.listen()
        return getattr(rpc, name)

    async def code(self) -> Any:
        await self.__getattr__("code")()
        return await self._rpc.code()  # `time_out` may have ended the wait.

    def time_out(self) -> None:
        if not (rpc := self._rpc).done():
            self._guarded.cancelled()
            self._forward_to(timed_out(self._guarded))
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
@aio.StreamUnaryCall.register
class SingleResponse(_Proxy):
    """Most such calls are awaited at once, and recording the end there saves a callback."""

    def __await__(self) -> Generator[Any, None, Any]:
        rpc, is_listener, self._is_listening = self._rpc, not self._is_listening, True
        try:
            response = yield from rpc.__await__()
        except BaseException as error:
            if is_listener:
                self._guarded.raised(error)
            self._interrupted(rpc, error)
            raise
        if is_listener:
            self._guarded.returned(response)
        return response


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
