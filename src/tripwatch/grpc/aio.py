"""The interceptors and channels for `grpc.aio`."""

import asyncio
from collections.abc import Callable, Iterable
from typing import Any, Unpack

import grpc

from tripwatch.breaker.errors import RejectedError, recast
from tripwatch.breaker.group import Breakers
from tripwatch.grpc.aio_calls import FailedCall, ResponseStream, SingleResponse, timed_out
from tripwatch.grpc.channels import ChannelOptions, server_fields, with_backoff_cap
from tripwatch.grpc.errors import CircuitOpenAioRpcError, ConcurrencyLimitAioRpcError
from tripwatch.grpc.router import Router, Rules
from tripwatch.grpc.uploads import watched

__all__ = ["insecure_channel", "interceptors", "secure_channel"]


def _start_timer(delay: float, action: Callable[[], None]) -> Callable[[], object]:
    return asyncio.get_running_loop().call_later(delay, action).cancel


def _intercept(*, uploads: bool, streams: bool) -> Callable[..., Any]:
    timer = _start_timer if uploads or streams else None
    stand_in = ResponseStream if streams else SingleResponse

    async def intercept(self: "_Base", continuation: Any, details: Any, request: Any) -> Any:
        try:
            attempt = self._router.admit(details, streams, timer)
        except RejectedError as error:
            # Returned, so that outer interceptors see a call that failed, as they expect.
            return FailedCall(recast(error, CircuitOpenAioRpcError, ConcurrencyLimitAioRpcError))
        if attempt is None:
            return await continuation(details, request)
        scope = attempt.call.enter()
        try:
            try:
                if uploads:
                    request = watched(request, attempt)
                    if task := asyncio.current_task():  # An inner interceptor may await the end.
                        attempt.on_expiry(task.cancel)
                rpc = await continuation(attempt.details, request)
            finally:
                if scope is not None:
                    attempt.call.leave(scope)
            call = stand_in(rpc, attempt)
            if uploads or streams:
                call.listen()
                attempt.on_expiry(call.give_up)
        except BaseException as error:
            attempt.raised(error)
            if attempt.expiry and isinstance(error, asyncio.CancelledError):
                return timed_out(attempt)
            raise
        return call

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
