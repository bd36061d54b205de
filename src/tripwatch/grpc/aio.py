"""The interceptors and channels for `grpc.aio`."""

import asyncio
from collections.abc import Callable, Iterable
from typing import Any, Unpack

import grpc

from tripwatch import RejectedError
from tripwatch.adapter import Breakers
from tripwatch.grpc import aio_patches
from tripwatch.grpc.aio_calls import (
    ResponseStream,
    UnaryResponse,
    UploadResponse,
    rejected,
    timed_out,
)
from tripwatch.grpc.channels import ChannelOptions, channel_options, server_fields
from tripwatch.grpc.router import Router, Rules
from tripwatch.grpc.uploads import watch_requests

__all__ = ["insecure_channel", "interceptors", "secure_channel"]


def _start_timer(delay: float, action: Callable[[], None]) -> Callable[[], object]:
    return asyncio.get_running_loop().call_later(delay, action).cancel


def _intercept(*, uploads: bool, streams: bool) -> Callable[..., Any]:
    timer = _start_timer if uploads or streams else None
    proxy = ResponseStream if streams else UploadResponse if uploads else UnaryResponse

    async def intercept(self: "_Base", continuation: Any, details: Any, request: Any) -> Any:
        try:
            guarded = self._router.admit(details, streams, timer)
        except RejectedError as error:
            return rejected(error)
        if guarded is None:
            if details.timeout is not None:
                aio_patches.note_timeout(details.timeout)
            return await continuation(details, request)
        guarded.request = None if uploads else request
        try:
            if (details := guarded.details).timeout is not None:
                aio_patches.note_timeout(details.timeout)
            if uploads:
                request = watch_requests(request, guarded)
                # An inner interceptor may await the response, and then there is no RPC to cancel
                # here, only this task.
                if task := asyncio.current_task():
                    guarded.on_idle_timeout(task.cancel)
            if guarded.permit.is_plain:
                rpc = await continuation(details, request)
            else:
                with guarded.permit.active():
                    rpc = await continuation(details, request)
            call = proxy(rpc, guarded)
            if timer:
                guarded.on_idle_timeout(call.time_out)
        except BaseException as error:
            guarded.raised(error)
            if guarded.timeout_message and isinstance(error, asyncio.CancelledError):
                return timed_out(guarded)
            raise
        return call

    return intercept


class _Base:
    def __init__(self, router: Router) -> None:
        self._router = router


# There are four classes, because a channel uses each interceptor for one call shape only.
class _UnaryUnary(_Base, grpc.aio.UnaryUnaryClientInterceptor):
    intercept_unary_unary = _intercept(uploads=False, streams=False)


class _UnaryStream(_Base, grpc.aio.UnaryStreamClientInterceptor):
    intercept_unary_stream = _intercept(uploads=False, streams=True)


class _StreamUnary(_Base, grpc.aio.StreamUnaryClientInterceptor):
    intercept_stream_unary = _intercept(uploads=True, streams=False)


class _StreamStream(_Base, grpc.aio.StreamStreamClientInterceptor):
    intercept_stream_stream = _intercept(uploads=True, streams=True)


def chain(router: Router, outer: Iterable[Any] | None = None) -> list[grpc.aio.ClientInterceptor]:
    """The `outer` interceptors, and then ours for each call shape."""
    aio_patches.install()
    shapes = _UnaryUnary, _UnaryStream, _StreamUnary, _StreamStream
    return [*(outer or ()), *(shape(router) for shape in shapes)]


def interceptors(breakers: Breakers, **rules: Unpack[Rules]) -> list[grpc.aio.ClientInterceptor]:
    """For `grpc.aio.insecure_channel(target, interceptors=interceptors(breaker))`.

    `breakers` and `rules` are as for `tripwatch.grpc.interceptors`. Prefer `insecure_channel` or
    `secure_channel`, which also make gRPC reconnect promptly.
    """
    return chain(Router(breakers, rules))


def insecure_channel(
    target: str,
    breakers: Breakers,
    options: ChannelOptions | None = None,
    compression: grpc.Compression | None = None,
    interceptors: Iterable[grpc.aio.ClientInterceptor] | None = None,
    *,
    outlier_detection: bool = False,
    **rules: Unpack[Rules],
) -> grpc.aio.Channel:
    """A guarded `grpc.aio.insecure_channel`, which reconnects promptly after an outage.

    `breakers`, `options`, `compression`, `interceptors`, `outlier_detection` and `rules` are
    explained in `help(tripwatch.grpc.insecure_channel)`.
    """
    ours = chain(Router(breakers, rules, server_fields(target)), interceptors)
    options = channel_options(options, outlier_detection)
    return grpc.aio.insecure_channel(target, options, compression, interceptors=ours)


def secure_channel(
    target: str,
    credentials: grpc.ChannelCredentials,
    breakers: Breakers,
    options: ChannelOptions | None = None,
    compression: grpc.Compression | None = None,
    interceptors: Iterable[grpc.aio.ClientInterceptor] | None = None,
    *,
    outlier_detection: bool = False,
    **rules: Unpack[Rules],
) -> grpc.aio.Channel:
    """As `insecure_channel`, with gRPC's `credentials`, such as for TLS.

    `options`, `compression`, `interceptors`, `outlier_detection` and `rules` are the same.
    """
    ours = chain(Router(breakers, rules, server_fields(target)), interceptors)
    options = channel_options(options, outlier_detection)
    return grpc.aio.secure_channel(target, credentials, options, compression, interceptors=ours)
