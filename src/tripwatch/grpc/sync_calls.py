"""Proxies for sync futures and response streams, which end after the interceptor returns."""

from collections.abc import Callable
from functools import partial
from os import getpid
from typing import Any, Self

import grpc

from tripwatch.grpc.errors import TimeoutRpcError
from tripwatch.grpc.guarded_call import GuardedCall


def judge_finished(guarded: GuardedCall, rpc: Any) -> None:
    try:
        error = rpc.exception()
    except grpc.FutureCancelledError:
        return guarded.cancelled()
    if error is not None:
        return guarded.raised(error)
    return guarded.returned(None if guarded.streams else rpc.result())


class CallProxy:
    """Forwards everything to gRPC's call, and watches for the first message and the last."""

    _rpc: Any
    _guarded: GuardedCall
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
            self._guarded.returned(None)
            raise
        except BaseException as error:
            self._guarded.raised(error)
            if not isinstance(timeout := self._current(), TimeoutRpcError):
                raise
        # Raised in the handler, it would refer to gRPC's call, which cannot be pickled.
        raise timeout

    next = __next__

    def _read_first(self) -> Any:
        self._unread = False
        self._guarded.resume()
        message = self._read_interruptibly()
        self._guarded.first_message()
        return message

    def _read_interruptibly(self) -> Any:
        return self._read()


@grpc.Call.register
@grpc.Future.register
class PendingCall(CallProxy, grpc.RpcError):
    """Our callback keeps gRPC's object alive, so this one takes over cancelling when dropped."""

    def __init__(self, rpc: Any, guarded: GuardedCall) -> None:
        self._rpc, self._guarded, self._read = rpc, guarded, partial(next, rpc)
        self._process = getpid()
        rpc.add_done_callback(partial(judge_finished, guarded))
        guarded.on_idle_timeout(rpc.cancel)

    def _current(self) -> Any:
        if self._guarded.timeout_message and self._rpc.cancelled():
            self._guarded.cancelled()
            self._rpc = TimeoutRpcError(self._guarded.timeout_message)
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
            if not self._guarded.permit.settled and rpc.done():
                judge_finished(self._guarded, rpc)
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
        # In a forked child, touching the parent's call can crash gRPC. A call that has already
        # ended is left to its callback, since the user's `failure_on` must not run in a finaliser.
        if self._process == getpid() and self._rpc.cancel():
            self._guarded.cancelled()
