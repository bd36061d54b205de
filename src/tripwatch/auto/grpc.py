"""The patches for gRPC.

They patch its internals, so they also cover names that were imported earlier, and every
interceptor runs before the breaker.
"""

import asyncio
from functools import partial, wraps
from typing import Any, NamedTuple

from tripwatch.auto import state
from tripwatch.auto.callers import is_exempt, is_suppressed
from tripwatch.auto.state import Circuits
from tripwatch.auto.wrappers import FaultBarrier, Function, OriginalCall, adapter, guarded
from tripwatch.breaker.errors import RejectedError

# Sync: each call is intercepted alone, so channels and stubs stay gRPC's own objects.


class _Details(NamedTuple):
    method: bytes
    timeout: float | None = None
    metadata: Any = None
    credentials: Any = None
    wait_for_ready: bool | None = None
    compression: Any = None


class _Finished:
    """The result of a blocking call, in the form that an interceptor expects."""

    def __init__(self, result: Any) -> None:
        self._result = result

    def done(self) -> bool:
        return True

    def exception(self) -> None:
        return None

    def result(self) -> Any:
        return self._result


def _patch_call(shape: str, *, blocks: bool = False) -> Function:
    intercept = f"intercept_{shape}"
    argument = "request" if shape.startswith("unary") else "request_iterator"

    def guard(circuits: Circuits, call: OriginalCall, *args: Any, **kwargs: Any) -> Any:
        request = args[0] if args else kwargs.pop(argument)
        given = _Details(call.owner._method, *args[1:], **kwargs)

        def continuation(details: Any, request: Any) -> Any:
            result = call.send(request, details.timeout, *given[2:])
            return _Finished(result) if blocks else result

        interceptor = adapter("grpc.sync").Interceptor(circuits.grpc_router(call.owner._target))
        outcome = getattr(interceptor, intercept)(continuation, given, request)
        return outcome.result() if blocks else outcome

    return partial(guarded, guard)


# asyncio: only a channel's constructor knows its target, so the interceptors go in there.


class _CurrentRouter(NamedTuple):
    """A channel can outlive the circuits that it began with."""

    target: str | bytes

    def admit(self, *args: Any) -> Any:
        with FaultBarrier():
            # Our own interceptor calls this, and must not be taken for the application's.
            if (circuits := state.circuits) is not None and not is_exempt(skip=2):
                return circuits.grpc_router(self.target).admit(*args)
        return None


def _patch_aio_unary(method: Function) -> Function:
    """On a channel with no other interceptor, ours would add a task to each call."""

    def guard(circuits: Circuits, call: OriginalCall, request: Any, **options: Any) -> Any:
        owner, calls = call.owner, adapter("grpc.aio_calls")
        details = _Details(owner._method, **options)
        try:
            guarded = circuits.grpc_router(owner._interceptors.target).admit(details, False, None)
        except RejectedError as error:
            return calls.rejected(error)
        if guarded is None:
            return call.send(request, **options)
        try:
            with guarded.permit.active():
                rpc = call.send(request, **options | {"timeout": guarded.details.timeout})
        except BaseException as error:
            guarded.raised(error)
            raise
        rpc.add_done_callback(partial(calls.judge_finished, guarded))
        rpc._call_response.add_done_callback(partial(_judge_unsent, guarded))
        return rpc

    direct = guarded(guard, method, is_suppressed)

    @wraps(method)
    def wrapper(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_direct = type(owner._interceptors) is _NoInterceptors and not owner._interceptors
        return (direct if is_direct else method)(owner, *args, **kwargs)

    return wrapper


class _NoInterceptors(list[Any]):
    """A channel's empty list of unary interceptors, which it hands to each of its methods."""

    target: str | bytes


def _judge_unsent(guarded: Any, sending: asyncio.Task[Any]) -> None:
    """A call that could not be sent, say for bad metadata, never gets a status."""
    if not sending.cancelled() and (error := sending.exception()) is not None:
        guarded.raised(error)


def _patch_aio_channel(initialise: Function) -> Function:
    @wraps(initialise)
    def wrapper(channel: Any, target: Any, *args: Any, **kwargs: Any) -> None:
        is_direct = False
        with FaultBarrier():
            if state.circuits is not None and not kwargs:  # gRPC passes them all by position.
                options, credentials, compression, interceptors = args
                router = _CurrentRouter(target)
                chain = adapter("grpc.aio").chain(router, interceptors, unary=bool(interceptors))
                args, is_direct = (options, credentials, compression, chain), not interceptors
        initialise(channel, target, *args, **kwargs)
        if is_direct:
            channel._unary_unary_interceptors = _NoInterceptors()
            channel._unary_unary_interceptors.target = target

    return wrapper


PATCHES = {
    "grpc._channel": {
        "_UnaryUnaryMultiCallable.__call__": _patch_call("unary_unary", blocks=True),
        "_UnaryUnaryMultiCallable.with_call": _patch_call("unary_unary", blocks=True),
        "_UnaryUnaryMultiCallable.future": _patch_call("unary_unary"),
        "_StreamUnaryMultiCallable.__call__": _patch_call("stream_unary", blocks=True),
        "_StreamUnaryMultiCallable.with_call": _patch_call("stream_unary", blocks=True),
        "_StreamUnaryMultiCallable.future": _patch_call("stream_unary"),
        "_UnaryStreamMultiCallable.__call__": _patch_call("unary_stream"),
        "_SingleThreadedUnaryStreamMultiCallable.__call__": _patch_call("unary_stream"),
        "_StreamStreamMultiCallable.__call__": _patch_call("stream_stream"),
    },
    "grpc.aio._channel": {
        "Channel.__init__": _patch_aio_channel,
        "UnaryUnaryMultiCallable.__call__": _patch_aio_unary,
    },
}
