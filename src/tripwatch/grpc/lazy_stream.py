"""A sync response stream that an inner interceptor has turned into a plain iterator."""

import threading
import weakref
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from contextvars import Context
from functools import partial
from os import getpid
from typing import Any

from tripwatch.adapter import run_outside_gc
from tripwatch.grpc.errors import TimeoutRpcError
from tripwatch.grpc.guarded_call import GuardedCall
from tripwatch.grpc.sync_calls import CallProxy


class LazyStream(CallProxy):
    """A plain iterator that an inner interceptor returns for a stream, as OpenTelemetry's does.

    Such an iterator keeps its own span current between messages. So that the span does not leak
    into the caller's code, it is read in a separate context.
    """

    def __init__(self, rpc: Any, guarded: GuardedCall, context: Context) -> None:
        self._rpc, self._guarded, self._read = rpc, guarded, partial(context.run, next, iter(rpc))
        # Unlike `__del__`, this keeps the collector from closing the iterator in another context.
        self._finalise = weakref.finalize(self, _abandon, rpc, guarded, context, getpid())

    def close(self) -> None:
        self._finalise()

    def _read_interruptibly(self) -> Any:
        if self._guarded.idle_timeout is None:
            return self._read()
        # A plain iterator cannot be cancelled, so another thread does the read.
        first: futures.Future[Any] = futures.Future()
        threading.Thread(
            target=self._read_into, args=(first, self._read), name="tripwatch-read", daemon=True
        ).start()
        self._guarded.on_idle_timeout(first.cancel)
        with suppress(futures.CancelledError):
            return first.result()
        self._guarded.cancelled()
        self._rpc = TimeoutRpcError(self._guarded.timeout_message)
        self._read = self._rpc.result
        raise self._rpc

    def _read_into(self, first: "futures.Future[Any]", read: Callable[[], Any]) -> None:
        try:
            try:
                message = read()
            except BaseException as error:
                first.set_exception(error)
            else:
                first.set_result(message)
        except futures.InvalidStateError:  # The caller has gone.
            self.close()


def _abandon(stream: Any, guarded: GuardedCall, context: Context, process: int) -> None:
    if process == getpid():  # In a forked child, touching the parent's call can crash gRPC.
        guarded.cancelled()
        if hasattr(stream, "close"):
            run_outside_gc(_close, stream, guarded, context)  # Closing it ends a span.


def _close(stream: Any, guarded: GuardedCall, context: Context) -> None:
    try:
        context.run(stream.close)
    except Exception as fault:
        guarded.permit.report_fault("closing a gRPC stream", fault)
