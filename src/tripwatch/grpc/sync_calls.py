"""Stand-ins for sync futures and response streams, which end after the interceptor returns."""

import threading
import weakref
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Any, Self

import grpc

from tripwatch._gc import is_finalising, run_outside_gc
from tripwatch.grpc.attempt import Attempt
from tripwatch.grpc.errors import TimeoutRpcError


def judge_finished(attempt: Attempt, rpc: Any) -> None:
    try:
        error = rpc.exception()
    except grpc.FutureCancelledError:
        return attempt.cancelled()
    if error is not None:
        return attempt.raised(error)
    return attempt.returned(rpc.result() if attempt.judges_response else None)


class _StandIn:
    """Passes everything on, and watches for the first message and the last."""

    _rpc: Any
    _attempt: Attempt
    _read: Callable[[], Any]
    _unread = True

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_current")(), name)

    def _current(self) -> Any:
        """The call, or once our timeout has ended it, the error that takes its place."""
        return object.__getattribute__(self, "_rpc")

    def __repr__(self) -> str:
        return repr(self._current())

    __str__ = __repr__

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            return self._read_first() if self._unread else self._read()
        except StopIteration:
            self._attempt.returned(None)
            raise
        except BaseException as error:
            self._attempt.raised(error)
            if isinstance(timeout := self._current(), TimeoutRpcError):
                raise timeout from None
            raise

    next = __next__

    def _read_first(self) -> Any:
        self._unread = False
        self._attempt.wait_for_server()
        message = self._read_interruptibly()
        self._attempt.delivered()
        return message

    def _read_interruptibly(self) -> Any:
        return self._read()


@grpc.Call.register
@grpc.Future.register
class PendingCall(_StandIn, grpc.RpcError):
    """Our callback keeps gRPC's object alive, so this one takes over cancelling when dropped."""

    def __init__(self, rpc: Any, attempt: Attempt) -> None:
        self._rpc, self._attempt, self._read = rpc, attempt, partial(next, rpc)
        rpc.add_done_callback(partial(judge_finished, attempt))
        attempt.on_expiry(rpc.cancel)

    def _current(self) -> Any:
        if self._attempt.expiry and self._rpc.cancelled():
            self._attempt.cancelled()
            self._rpc = TimeoutRpcError(self._attempt.expiry)
        return self._rpc

    def _wait(self, name: str, *args: Any) -> Any:
        rpc = self._rpc
        try:
            answer = getattr(rpc, name)(*args)
        except grpc.FutureCancelledError:
            if self._current() is rpc:
                raise
        finally:
            # Callbacks run after waiters wake, and the caller's next call must see this counted.
            if self._attempt.is_unsettled and rpc.done():
                judge_finished(self._attempt, rpc)
        return answer if self._current() is rpc else getattr(self._rpc, name)(*args)

    def result(self, timeout: float | None = None) -> Any:
        return self._wait("result", timeout)

    def exception(self, timeout: float | None = None) -> Any:
        return self._wait("exception", timeout)

    def code(self) -> Any:
        return self._wait("code")

    def details(self) -> Any:
        return self._wait("details")

    def cancel(self) -> Any:
        return self._wait("cancel")

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        self._rpc.add_done_callback(lambda _: fn(self))

    def __del__(self) -> None:
        # A call that ended otherwise is left to its callback: no user's classifier may run here.
        if self._attempt.is_ours and self._rpc.cancel():
            self._attempt.cancelled()


class LazyStream(_StandIn):
    """A plain iterator that an inner interceptor gave, as OpenTelemetry's does.

    It runs in a context of its own, under the call's span, since it makes its own span current
    and keeps it so between messages.
    """

    def __init__(self, rpc: Any, attempt: Attempt, context: Context) -> None:
        self._rpc, self._attempt, self._read = rpc, attempt, partial(context.run, next, iter(rpc))
        # Unlike `__del__`, this keeps the collector from closing the iterator in another context.
        self._finalise = weakref.finalize(self, _close, rpc, attempt, context)

    def close(self) -> None:
        self._finalise()

    def _read_interruptibly(self) -> Any:
        if self._attempt.patience is None:
            return self._read()
        # There is nothing to cancel, so the read is left to a thread.
        first: futures.Future[Any] = futures.Future()
        threading.Thread(
            target=self._fulfil, args=(first, self._read), name="tripwatch-read", daemon=True
        ).start()
        self._attempt.on_expiry(first.cancel)
        with suppress(futures.CancelledError):
            return first.result()
        self._attempt.cancelled()
        self._rpc = TimeoutRpcError(self._attempt.expiry)
        self._read = self._rpc.result
        raise self._rpc

    def _fulfil(self, first: "futures.Future[Any]", read: Callable[[], Any]) -> None:
        try:
            try:
                message = read()
            except BaseException as error:
                first.set_exception(error)
            else:
                first.set_result(message)
        except futures.InvalidStateError:  # The caller has gone.
            self.close()


def _close(stream: Any, attempt: Attempt, context: Context) -> None:
    if not attempt.is_ours:
        return
    attempt.cancelled()
    if is_finalising():  # Closing ends a span, under locks that the interrupted code may hold.
        run_outside_gc(_close, stream, attempt, context)
    elif hasattr(stream, "close"):
        try:
            context.run(stream.close)
        except Exception as fault:
            attempt.call.engine.emitter.fault("closing a gRPC stream", fault)
