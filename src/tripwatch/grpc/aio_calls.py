"""Following an asyncio call to its end. Awaiting it in the interceptor would hang streams."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Generator
from functools import partial
from typing import Any, NoReturn, Self

import grpc
from grpc import aio

from tripwatch.grpc.attempt import Attempt
from tripwatch.grpc.errors import no_first_message

_OK = grpc.StatusCode.OK
# What gRPC says when the server finishes while the client still writes. The true status replaces
# it with no callback, and only once all messages are read, so we look again for a few seconds.
_WRITE_FAILED = "Internal error from Core"
_LONGEST_PAUSE = 3.0

_judges: set[asyncio.Task[None]] = set()  # The loop itself holds tasks only weakly.


def _judge_finished(attempt: Attempt, streams: bool, rpc: Any, pause: float = 0.001) -> None:
    try:
        if type(rpc) is FailedCall:
            attempt.raised(rpc.error)
        elif (code := _now(rpc.code())) is not _OK:
            details = _now(rpc.details())
            if code is not grpc.StatusCode.INTERNAL or details != _WRITE_FAILED:
                metadata = _now(rpc.initial_metadata()), _now(rpc.trailing_metadata())
                attempt.raised(aio.AioRpcError(code, *metadata, details))
            elif pause > _LONGEST_PAUSE:
                attempt.unanswered()
            else:
                again = partial(_judge_finished, attempt, streams, rpc, 2 * pause)
                asyncio.get_running_loop().call_later(pause, again)
        elif streams or not attempt.judges_responses:
            attempt.succeeded()
        else:
            judge = asyncio.create_task(_judge_response(attempt, rpc))
            _judges.add(judge)
            judge.add_done_callback(_judges.discard)
    except Exception as fault:  # Let out, it would replace the caller's result.
        attempt.call.gate.faults("reading a gRPC status", fault)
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


class _StandIn:
    """Passes everything on, and sees to it that the call's end is heard."""

    _streams = False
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
        judge = partial(_judge_finished, self._attempt, self._streams)
        if self._rpc.done():
            judge(self._rpc)
        else:
            self._rpc.add_done_callback(judge)

    def __getattr__(self, name: str) -> Any:
        rpc = object.__getattribute__(self, "_rpc")
        if not self._heard:
            self.listen()
        return getattr(rpc, name)

    def _note(self, error: BaseException) -> None:
        # A call that could not be sent, say for bad metadata, never gets a status or calls back.
        if isinstance(error, Exception) and not isinstance(error, grpc.RpcError):
            self._attempt.raised(error)


@aio.UnaryUnaryCall.register
@aio.StreamUnaryCall.register
class SingleResponse(_StandIn):
    """Most are awaited at once, and hearing the end that way is cheaper than a callback."""

    def __await__(self) -> Generator[Any, None, Any]:
        is_listener, self._heard = not self._heard, True
        try:
            response = yield from self._rpc.__await__()
        except BaseException as error:
            (self._attempt.raised if is_listener else self._note)(error)
            raise
        if is_listener:
            self._attempt.returned(response)
        return response


class ResponseStream(_StandIn):
    """Watches for the first message."""

    _messages: AsyncIterator[Any]
    _streams = _unread = True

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
        attempt, rpc = self._attempt, self._rpc
        self._unread, attempt.servers_turn = False, True
        timeout = attempt.first_message_timeout
        timer = timeout and asyncio.get_running_loop().call_later(timeout, self._give_up, timeout)
        try:
            message = await reading
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if self._rpc is rpc or (task and task.cancelling()):
                raise
            raise self._rpc.error from None
        except Exception as error:
            self._note(error)
            raise
        finally:
            if timer:
                timer.cancel()
        if message is not aio.EOF:
            attempt.delivered()
        return message

    def _give_up(self, timeout: float) -> None:
        if self._rpc.done():
            return
        self._attempt.timed_out()
        code, none = grpc.StatusCode.DEADLINE_EXCEEDED, aio.Metadata()
        error = aio.AioRpcError(code, none, none, no_first_message(timeout))
        abandoned, self._messages = self._rpc, FailedCall(error)
        self._stand_for(self._messages)
        abandoned.cancel()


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
