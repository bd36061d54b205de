"""The interceptor and channels for sync gRPC."""

from collections.abc import Callable, Iterable
from contextvars import copy_context
from typing import Any, Unpack

import grpc
from grpc import RpcError

from tripwatch import RejectedError
from tripwatch.adapter import Breakers, recast
from tripwatch.grpc.channels import ChannelOptions, channel_options, server_fields
from tripwatch.grpc.errors import CircuitOpenRpcError, ConcurrencyLimitRpcError
from tripwatch.grpc.guarded_call import OK
from tripwatch.grpc.inner_channel import InnerChannel
from tripwatch.grpc.lazy_stream import LazyStream
from tripwatch.grpc.router import Router, Rules
from tripwatch.grpc.sync_calls import PendingCall, judge_finished
from tripwatch.grpc.timers import start_timer
from tripwatch.grpc.uploads import watch_requests


def rejected(error: RejectedError) -> RejectedError:
    """The same rejection, as a failed call of a sync channel."""
    return recast(error, CircuitOpenRpcError, ConcurrencyLimitRpcError)


def _intercept(*, uploads: bool, streams: bool) -> Callable[..., Any]:
    is_unary = not (uploads or streams)

    def intercept(self: "Interceptor", continuation: Any, details: Any, request: Any) -> Any:
        timer = start_timer if streams or (uploads and self._cancels_uploads) else None
        try:
            guarded = self._router.admit(details, streams, timer)
        except RejectedError as error:
            # It is returned, since on a future or stream gRPC turns a raised one into INTERNAL.
            return rejected(error)
        if guarded is None:
            return continuation(details, request)
        guarded.request = None if uploads else request
        permit = guarded.permit
        try:
            if is_unary and permit.is_plain:
                # Nearly every call ends here, by the shortest way.
                rpc = continuation(details, request)
                if not isinstance(rpc, RpcError) and rpc.done() and rpc.exception() is None:
                    permit.succeed(OK)
                    return rpc
            else:
                with permit.active():
                    request = watch_requests(request, guarded) if uploads else request
                    rpc = continuation(guarded.details, request)
                    if streams and not hasattr(rpc, "add_done_callback"):
                        return LazyStream(rpc, guarded, copy_context())
            if isinstance(rpc, RpcError) and not isinstance(rpc, grpc.Future):
                raise rpc  # gRPC returns an inner interceptor's own error as if it were a call.
            if streams or not rpc.done():
                return PendingCall(rpc, guarded)
            judge_finished(guarded, rpc)
        except BaseException as error:
            guarded.raised(error)
            raise
        return rpc

    return intercept


class Interceptor(
    grpc.UnaryUnaryClientInterceptor,
    grpc.UnaryStreamClientInterceptor,
    grpc.StreamUnaryClientInterceptor,
    grpc.StreamStreamClientInterceptor,
):
    """Guards sync calls of every shape. `interceptors` makes it."""

    def __init__(self, router: Router, *, cancels_uploads: bool = False) -> None:
        self._router, self._cancels_uploads = router, cancels_uploads

    intercept_unary_unary = _intercept(uploads=False, streams=False)
    intercept_unary_stream = _intercept(uploads=False, streams=True)
    intercept_stream_unary = _intercept(uploads=True, streams=False)
    intercept_stream_stream = _intercept(uploads=True, streams=True)


def _guard(channel: grpc.Channel, router: Router, outer: Iterable[Any] | None) -> grpc.Channel:
    ours = Interceptor(router, cancels_uploads=True)
    inner: Any = InnerChannel(channel)
    return grpc.intercept_channel(inner, *(outer or ()), ours)


def interceptors(breakers: Breakers, **rules: Unpack[Rules]) -> list[Interceptor]:
    """Interceptors that guard a channel of your own.

        grpc.intercept_channel(channel, *interceptors(breaker))

    Prefer `insecure_channel` or `secure_channel`, which also make gRPC reconnect promptly.

    Args:
        breakers: A `CircuitBreaker`, or a `BreakerGroup` for one circuit for each key.
        **rules: `key`, `failure_codes` and `bypass`. See `help(tripwatch.grpc.Rules)`.
    """
    return [Interceptor(Router(breakers, rules))]


def insecure_channel(
    target: str,
    breakers: Breakers,
    options: ChannelOptions | None = None,
    compression: grpc.Compression | None = None,
    interceptors: Iterable[Any] | None = None,
    *,
    outlier_detection: bool = False,
    **rules: Unpack[Rules],
) -> grpc.Channel:
    """A guarded `grpc.insecure_channel`, which reconnects promptly after an outage.

    Args:
        target: The server's address, as for gRPC.
        breakers: A `CircuitBreaker`, or a `BreakerGroup` for one circuit for each key.
        options: gRPC's channel options. Any that you give replace ours.
        compression: As for gRPC.
        interceptors: Your own, which run before the breaker.
        outlier_detection: Spread calls over the target's addresses, and have gRPC stop using one
            that fails most of its calls. The breaker then sees only the others.
        **rules: `key`, `failure_codes` and `bypass`. See `help(tripwatch.grpc.Rules)`.
    """
    router = Router(breakers, rules, server_fields(target))
    channel = grpc.insecure_channel(
        target, channel_options(options, outlier_detection), compression
    )
    return _guard(channel, router, interceptors)


def secure_channel(
    target: str,
    credentials: grpc.ChannelCredentials,
    breakers: Breakers,
    options: ChannelOptions | None = None,
    compression: grpc.Compression | None = None,
    interceptors: Iterable[Any] | None = None,
    *,
    outlier_detection: bool = False,
    **rules: Unpack[Rules],
) -> grpc.Channel:
    """As `insecure_channel`, with gRPC's `credentials`, such as for TLS.

    `options`, `compression`, `interceptors`, `outlier_detection` and `rules` are explained there.
    """
    router = Router(breakers, rules, server_fields(target))
    channel = grpc.secure_channel(
        target, credentials, channel_options(options, outlier_detection), compression
    )
    return _guard(channel, router, interceptors)
