"""The interceptors and channels for `grpc.aio`."""

from collections.abc import Callable, Iterable
from typing import Any, Unpack

import grpc

from tripwatch.breaker.errors import RejectedError
from tripwatch.grpc.aio_calls import FailedCall, ResponseStream, SingleResponse
from tripwatch.grpc.channels import ChannelOptions, server_fields, with_backoff_cap
from tripwatch.grpc.errors import CircuitOpenAioRpcError, ConcurrencyLimitAioRpcError, recast
from tripwatch.grpc.router import Breakers, Router, Rules

__all__ = ["insecure_channel", "interceptors", "secure_channel"]


def _intercept(*, uploads: bool, streams: bool) -> Callable[..., Any]:
    async def intercept(self: "_Base", continuation: Any, details: Any, request: Any) -> Any:
        try:
            attempt = self._router.admit(details, streams)
        except RejectedError as error:
            # Returned, so that outer interceptors see a call that failed, as they expect.
            return FailedCall(recast(error, CircuitOpenAioRpcError, ConcurrencyLimitAioRpcError))
        if attempt is None:
            return await continuation(details, request)
        scope = attempt.call.enter()
        try:
            try:
                request = attempt.watch(request) if uploads else request
                rpc = await continuation(attempt.details, request)
            finally:
                if scope is not None:
                    attempt.call.leave(scope)
            stand_in = (ResponseStream if streams else SingleResponse)(rpc, attempt)
            if uploads or streams:
                stand_in.listen()
        except BaseException as error:
            attempt.raised(error)
            raise
        return stand_in

    return intercept


class _Base:
    def __init__(self, router: Router) -> None:
        self._router = router


# Four classes, because a channel files each interceptor under one shape only.
class _UnaryUnary(_Base, grpc.aio.UnaryUnaryClientInterceptor):
    intercept_unary_unary = _intercept(uploads=False, streams=False)


class _UnaryStream(_Base, grpc.aio.UnaryStreamClientInterceptor):
    intercept_unary_stream = _intercept(uploads=False, streams=True)


class _StreamUnary(_Base, grpc.aio.StreamUnaryClientInterceptor):
    intercept_stream_unary = _intercept(uploads=True, streams=False)


class _StreamStream(_Base, grpc.aio.StreamStreamClientInterceptor):
    intercept_stream_stream = _intercept(uploads=True, streams=True)


def _chain(router: Router, outer: Iterable[Any] | None = None) -> list[grpc.aio.ClientInterceptor]:
    shapes = _UnaryUnary, _UnaryStream, _StreamUnary, _StreamStream
    return [*(outer or ()), *(shape(router) for shape in shapes)]


def interceptors(breakers: Breakers, **rules: Unpack[Rules]) -> list[grpc.aio.ClientInterceptor]:
    """For `grpc.aio.insecure_channel(target, interceptors=interceptors(breaker))`."""
    return _chain(Router(breakers, rules))


def insecure_channel(
    target: str,
    breakers: Breakers,
    options: ChannelOptions | None = None,
    compression: grpc.Compression | None = None,
    interceptors: Iterable[grpc.aio.ClientInterceptor] | None = None,
    **rules: Unpack[Rules],
) -> grpc.aio.Channel:
    """A guarded channel that reconnects promptly. `interceptors` run before the breaker."""
    chain = _chain(Router(breakers, rules, server_fields(target)), interceptors)
    options = with_backoff_cap(options)
    return grpc.aio.insecure_channel(target, options, compression, interceptors=chain)


def secure_channel(
    target: str,
    credentials: grpc.ChannelCredentials,
    breakers: Breakers,
    options: ChannelOptions | None = None,
    compression: grpc.Compression | None = None,
    interceptors: Iterable[grpc.aio.ClientInterceptor] | None = None,
    **rules: Unpack[Rules],
) -> grpc.aio.Channel:
    """As `insecure_channel`, with credentials."""
    chain = _chain(Router(breakers, rules, server_fields(target)), interceptors)
    options = with_backoff_cap(options)
    return grpc.aio.secure_channel(target, credentials, options, compression, interceptors=chain)
