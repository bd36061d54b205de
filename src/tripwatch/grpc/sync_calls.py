"""Stand-ins for sync futures and response streams, which end after the interceptor returns."""

import threading
from collections.abc import Callable
from concurrent import futures
from contextvars import Context
from functools import partial
from typing import Any, Self

import grpc

from tripwatch.grpc.attempt import Attempt
from tripwatch.grpc.errors import FirstMessageTimeout, no_first_message


def judge_finished(attempt: Attempt, streams: bool, rpc: Any) -> None:
    try:
        error = rpc.exception()
    except grpc.FutureCancelledError:
        return attempt.cancelled()
    if error is not None:
        return attempt.raised(error)
    if streams or not attempt.judges_responses:
        return attempt.succeeded()
    return attempt.returned(rpc.result())


class _StandIn:
    """Passes everything on, and watches for the first message and the last."""

    def __init__(self, rpc: Any, attempt: Attempt, read: Callable[[], Any]) -> None:
        self._rpc, self._attempt, self._read = rpc, attempt, read
        self._unread = True

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_rpc"), name)

    def __repr__(self) -> str:
        return repr(self._rpc)

    __str__ = __repr__

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            return self._read_first() if self._unread else self._read()
        except StopIteration:
            self._attempt.succeeded()
            raise
        except BaseException as error:
            self._attempt.raised(error)
            raise

    next = __next__

    def _read_first(self) -> Any:
        self._unread = False
        self._attempt.servers_turn = True
        timeout = self._attempt.first_message_timeout
        message = self._read() if timeout is None else self._read_within(timeout)
        self._attempt.delivered()
        return message

    def _read_within(self, timeout: float) -> Any:
        # gRPC has no deadline for one message, and a read cannot be interrupted.
        first: futures.Future[Any] = futures.Future()
        threading.Thread(
            target=_fulfil, args=(first, self._read), name="tripwatch-first-message", daemon=True
        ).start()
        if futures.wait([first], timeout).done:
            return first.result()
        self._attempt.timed_out()
        abandoned, self._rpc = self._rpc, FirstMessageTimeout(no_first_message(timeout))
        self._read = self._rpc.result
        self._abandon(abandoned, first)
        raise self._rpc

    def _abandon(self, rpc: Any, reading: "futures.Future[Any]") -> None:
        rpc.cancel()


def _fulfil(future: "futures.Future[Any]", read: Callable[[], Any]) -> None:
    try:
        future.set_result(read())
    except BaseException as error:
        future.set_exception(error)


@grpc.Call.register
@grpc.Future.register
class PendingCall(_StandIn, grpc.RpcError):
    """Our callback keeps gRPC's object alive, so this one takes over cancelling when dropped."""

    def __init__(self, rpc: Any, attempt: Attempt, streams: bool) -> None:
        super().__init__(rpc, attempt, partial(next, rpc))
        self._judge = partial(judge_finished, attempt, streams)
        rpc.add_done_callback(self._judge)

    def _catch_up(self) -> None:
        # Callbacks run after waiters wake, and the caller's next call must see this one counted.
        if self._attempt.is_unsettled and self._rpc.done():
            self._judge(self._rpc)

    def _wait(self, name: str, *args: Any) -> Any:
        try:
            return getattr(self._rpc, name)(*args)
        finally:
            self._catch_up()

    def result(self, timeout: float | None = None) -> Any:
        return self._wait("result", timeout)

    def exception(self, timeout: float | None = None) -> Any:
        return self._wait("exception", timeout)

    def code(self) -> Any:
        return self._wait("code")

    def details(self) -> Any:
        return self._rpc.details()

    def cancel(self) -> Any:
        return self._wait("cancel")

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        self._rpc.add_done_callback(lambda _: fn(self))

    def __del__(self) -> None:
        self.cancel()


class LazyStream(_StandIn):
    """A plain iterator that an inner interceptor gave, as OpenTelemetry's does.

    It runs in a context of its own, under the call's span, since it makes its own span current
    and keeps it so between messages.
    """

    def __init__(self, rpc: Any, attempt: Attempt, context: Context) -> None:
        super().__init__(rpc, attempt, partial(context.run, next, iter(rpc)))
        self._context = context

    def _abandon(self, rpc: Any, reading: "futures.Future[Any]") -> None:
        reading.add_done_callback(partial(_close, rpc, self._context))

    def close(self) -> None:
        self._attempt.cancelled()
        _close(self._rpc, self._context)

    __del__ = close


def _close(stream: Any, context: Context, _: object = None) -> None:
    if hasattr(stream, "close"):
        context.run(stream.close)
