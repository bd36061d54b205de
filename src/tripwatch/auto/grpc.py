"""The patches for gRPC.

They patch its internals, so they also cover names that were imported earlier, and every
interceptor runs before the breaker.
"""

import asyncio
import copy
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


def _guard_unary(
    circuits: Circuits, call: OriginalCall, /, request: Any, *args: Any, **options: Any
) -> Any:
    """The commonest call is guarded without the interceptor, for a third less. Sync and asyncio."""
    owner = call.owner
    is_async = hasattr(owner, "_loop")
    given = _Details(owner._method, *args, **options)
    try:
        guarded = circuits.grpc_router(owner._target).admit(given, False, None)
    except RejectedError as error:
        if is_async:
            return adapter("grpc.aio_calls").rejected(error)
        raise adapter("grpc.sync").rejected(error) from None
    if guarded is None:
        return call.send(request, *args, **options)
    if guarded.details is not given:
        args, options = (), given._asdict() | {"timeout": guarded.details.timeout}
        del options["method"]
    guarded.request = request
    try:
        with guarded.permit.active():
            result = call.send(request, *args, **options)
    except BaseException as error:
        guarded.raised(error)
        raise
    if is_async:
        result.add_done_callback(partial(adapter("grpc.aio_calls").judge_finished, guarded))
        result._call_response.add_done_callback(partial(_judge_unsent, guarded))
    else:
        guarded.returned(result)
    return result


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
    """If ours is a channel's only interceptor, the call goes without it, which saves a task."""
    direct = guarded(_guard_unary, method, is_suppressed)

    @wraps(method)
    def wrapper(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        chain = owner._interceptors
        if len(chain) != 1 or type(router := getattr(chain[0], "_router", 0)) is not _CurrentRouter:
            return method(owner, *args, **kwargs)
        if (plain := getattr(owner, "tripwatch_plain", None)) is None:
            plain = copy.copy(owner)
            plain._interceptors, plain._target, owner.tripwatch_plain = [], router.target, plain
        return direct(plain, *args, **kwargs)

    return wrapper


def _judge_unsent(guarded: Any, sending: asyncio.Task[Any]) -> None:
    """A call that could not be sent, say for bad metadata, never gets a status."""
    if not sending.cancelled() and (error := sending.exception()) is not None:
        guarded.raised(error)


def _patch_aio_channel(initialise: Function) -> Function:
    @wraps(initialise)
    def wrapper(channel: Any, target: Any, *args: Any, **kwargs: Any) -> None:
        with FaultBarrier():
            if state.circuits is not None and not kwargs:  # gRPC passes them all by position.
                options, credentials, compression, interceptors = args
                chain = adapter("grpc.aio").chain(_CurrentRouter(target), interceptors)
                args = options, credentials, compression, chain
        initialise(channel, target, *args, **kwargs)

    return wrapper


PATCHES: dict[str, dict[str, Function]] = {
    "grpc._channel": {
        # Interceptors use `with_call`, so `__call__` need not look for ours on the stack.
        "_UnaryUnaryMultiCallable.__call__": partial(guarded, _guard_unary, exempt=is_suppressed),
        "_UnaryUnaryMultiCallable.with_call": partial(guarded, _guard_unary),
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
