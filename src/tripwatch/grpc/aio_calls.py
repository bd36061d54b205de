"""Following an asyncio call to its end. Awaiting it in the interceptor would hang streams."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Generator
from functools import partial
from typing import Any, NoReturn, Self

import grpc
from grpc import aio

from tripwatch.grpc.attempt import Attempt

_OK = grpc.StatusCode.OK
# What gRPC says when the server finishes while the client still writes. The true status replaces
# it with no callback, and only once all messages are read, so we look again for a few seconds.
_WRITE_FAILED = "Internal error from Core"
_LONGEST_PAUSE = 3.0

_judges: set[asyncio.Task[None]] = set()  # The loop itself holds tasks only weakly.


def _judge_finished(attempt: Attempt, rpc: Any, pause: float = 0.001) -> None:
    try:
        if type(rpc) is FailedCall:
            attempt.raised(rpc.error)
        elif (code := _now(rpc.code())) is not _OK:
            details = _now(rpc.details())
            if code is not grpc.StatusCode.INTERNAL or details != _WRITE_FAILED:
                metadata = _now(rpc.initial_metadata()), _now(rpc.trailing_metadata())
                attempt.raised(aio.AioRpcError(code, *metadata, details))
            elif pause > _LONGEST_PAUSE:
                attempt.ignore()
            else:
                again = partial(_judge_finished, attempt, rpc, 2 * pause)
                asyncio.get_running_loop().call_later(pause, again)
        elif not attempt.judges_response:
            attempt.returned(None)
        else:
            judge = asyncio.create_task(_judge_response(attempt, rpc))
            _judges.add(judge)
            judge.add_done_callback(_judges.discard)
    except Exception as fault:  # Let out, it would replace the caller's result.
        attempt.call.engine.emitter.fault("reading a gRPC status", fault)
        attempt.raised(fault)


async def _judge_response(attempt: Attempt, rpc: Any) -> None:
    try:
        attempt.returned(await rpc)
    except BaseException as error:
        attempt.raised(error)


def _now(getter: Coroutine[Any, Any, Any]) -> Any:
    """A finished call's getters never suspend, so it is counted before its caller goes on."""
    try:
        getter.send(None)
    except StopIteration as stop:
        return stop.value
    getter.close()
    raise RuntimeError("a finished gRPC call did not have its status ready")


def timed_out(attempt: Attempt) -> "FailedCall":
    code = grpc.StatusCode.DEADLINE_EXCEEDED
    return FailedCall(aio.AioRpcError(code, aio.Metadata(), aio.Metadata(), attempt.expiry))


class _StandIn:
    """Passes everything on, and sees to it that the call's end is heard."""

    _heard = False

    def __init__(self, rpc: Any, attempt: Attempt) -> None:
        self._stand_for(rpc)
        self._attempt = attempt
        if interceptors := asyncio.current_task():
            interceptors.add_done_callback(self._handed_over)

    def _stand_for(self, rpc: Any) -> None:
        self._rpc = rpc
        # The channel uses these on every call, which must not set off `listen`.
        self.done, self.cancel, self.add_done_callback = rpc.done, rpc.cancel, rpc.add_done_callback

    def _handed_over(self, interceptors: asyncio.Task[Any]) -> None:
        # While an outer interceptor awaits the status, as OpenTelemetry's does, the caller's
        # timeout cancels that wait and would leave the RPC running with nobody to end it.
        if interceptors.cancelled():
            self._rpc.cancel()
        if not self._heard:
            self.listen()

    def listen(self) -> None:
        self._heard = True
        judge = partial(_judge_finished, self._attempt)
        if self._rpc.done():
            judge(self._rpc)
        else:
            self._rpc.add_done_callback(judge)

    def __getattr__(self, name: str) -> Any:
        rpc = object.__getattribute__(self, "_rpc")
        if not self._heard:
            self.listen()
        return getattr(rpc, name)

    async def code(self) -> Any:
        await self.__getattr__("code")()
        return await self._rpc.code()  # `give_up` may have ended the wait.

    def give_up(self) -> None:
        if not (rpc := self._rpc).done():
            self._attempt.cancelled()
            self._stand_for(timed_out(self._attempt))
            rpc.cancel()

    def _interrupted(self, rpc: Any, error: BaseException) -> None:
        """A wait on `rpc` raised. If that was `give_up`'s doing, raise the timeout instead."""
        if self._rpc is not rpc and isinstance(error, asyncio.CancelledError):
            task = asyncio.current_task()
            if not (task and task.cancelling()):
                raise self._rpc.error from None
        # A call that could not be sent, say for bad metadata, never gets a status or calls back.
        elif isinstance(error, Exception) and not isinstance(error, grpc.RpcError):
            self._attempt.raised(error)


@aio.UnaryUnaryCall.register
@aio.StreamUnaryCall.register
class SingleResponse(_StandIn):
    """Most are awaited at once, and hearing the end that way is cheaper than a callback."""

    def __await__(self) -> Generator[Any, None, Any]:
        rpc, is_listener, self._heard = self._rpc, not self._heard, True
        try:
            response = yield from rpc.__await__()
        except BaseException as error:
            if is_listener:
                self._attempt.raised(error)
            self._interrupted(rpc, error)
            raise
        if is_listener:
            self._attempt.returned(response)
        return response


class ResponseStream(_StandIn):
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
        self._attempt.wait_for_server()
        try:
            message = await reading
        except BaseException as error:
            self._interrupted(rpc, error)
            raise
        if self._rpc is not rpc:  # It came as we gave up, and the next read would look cancelled.
            raise self._rpc.error
        if message is not aio.EOF:
            self._attempt.delivered()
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
