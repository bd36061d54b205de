"""The interceptor and channels for sync gRPC."""

from collections.abc import Callable, Iterable
from contextvars import copy_context
from typing import Any, Unpack

import grpc

from tripwatch.breaker.errors import RejectedError, recast
from tripwatch.breaker.group import Breakers
from tripwatch.grpc.channels import ChannelOptions, server_fields, with_backoff_cap
from tripwatch.grpc.errors import CircuitOpenRpcError, ConcurrencyLimitRpcError
from tripwatch.grpc.inner_channel import InnerChannel
from tripwatch.grpc.router import Router, Rules
from tripwatch.grpc.sync_calls import LazyStream, PendingCall, judge_finished
from tripwatch.grpc.timers import start_timer
from tripwatch.grpc.uploads import watched


def _intercept(*, uploads: bool, streams: bool) -> Callable[..., Any]:
    def intercept(self: "Interceptor", continuation: Any, details: Any, request: Any) -> Any:
        timer = start_timer if streams or (uploads and self._cancels_uploads) else None
        try:
            attempt = self._router.admit(details, streams, timer)
        except RejectedError as error:
            # Returned, since gRPC would turn a raised one into INTERNAL on a future or stream.
            return recast(error, CircuitOpenRpcError, ConcurrencyLimitRpcError)
        if attempt is None:
            return continuation(details, request)
        scope = attempt.call.enter()
        try:
            try:
                request = watched(request, attempt) if uploads else request
                rpc = continuation(attempt.details, request)
                if streams and not hasattr(rpc, "add_done_callback"):
                    return LazyStream(rpc, attempt, copy_context())
            finally:
                if scope is not None:
                    attempt.call.leave(scope)
            if isinstance(rpc, grpc.RpcError) and not isinstance(rpc, grpc.Future):
                raise rpc  # An inner interceptor's own error, which gRPC hands over as a result.
            if streams or not rpc.done():
                return PendingCall(rpc, attempt)
            judge_finished(attempt, rpc)
        except BaseException as error:
            attempt.raised(error)
            raise
        return rpc

    return intercept


class Interceptor(
    grpc.UnaryUnaryClientInterceptor,
    grpc.UnaryStreamClientInterceptor,
    grpc.StreamUnaryClientInterceptor,
    grpc.StreamStreamClientInterceptor,
):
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
    """For `grpc.intercept_channel(channel, *interceptors(breaker))`."""
    return [Interceptor(Router(breakers, rules))]


def insecure_channel(
    target: str,
    breakers: Breakers,
    options: ChannelOptions | None = None,
    compression: grpc.Compression | None = None,
    interceptors: Iterable[Any] | None = None,
    **rules: Unpack[Rules],
) -> grpc.Channel:
    """A guarded channel that reconnects promptly. `interceptors` run before the breaker."""
    router = Router(breakers, rules, server_fields(target))
    channel = grpc.insecure_channel(target, with_backoff_cap(options), compression)
    return _guard(channel, router, interceptors)


def secure_channel(
    target: str,
    credentials: grpc.ChannelCredentials,
    breakers: Breakers,
    options: ChannelOptions | None = None,
    compression: grpc.Compression | None = None,
    interceptors: Iterable[Any] | None = None,
    **rules: Unpack[Rules],
) -> grpc.Channel:
    """As `insecure_channel`, with credentials."""
    router = Router(breakers, rules, server_fields(target))
    channel = grpc.secure_channel(target, credentials, with_backoff_cap(options), compression)
    return _guard(channel, router, interceptors)
