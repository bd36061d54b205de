"""A client middleware for aiohttp: `ClientSession(middlewares=[BreakerMiddleware(breaker)])`."""

import asyncio
import sys
from collections.abc import Awaitable, Callable, Collection
from functools import cache, partial
from time import monotonic
from typing import Any

import tripwatch
from tripwatch.adapter import Breakers, needs_extra
from tripwatch.http import internals
from tripwatch.http.exchange import (
    FAILURE_STATUSES,
    LATE_BODY,
    STATUS,
    Exchange,
    Key,
    Proxy,
    Rejection,
    Router,
)

with needs_extra("aiohttp"):
    import aiohttp
    from aiohttp.tracing import Trace

__all__ = ["BreakerMiddleware", "CircuitOpenError", "ConcurrencyLimitError", "is_guarded"]

_IN_MEMORY = (bytes, aiohttp.BytesPayload)


class _Rejection(Rejection, aiohttp.ClientConnectorError):
    """Its base is what a refused connection raises, which aiohttp does not retry."""

    # The base class reads these from a connection, and there was none.
    host, port, ssl = "", 0, True

    @property
    def os_error(self) -> OSError:
        return ConnectionRefusedError(str(self))


class CircuitOpenError(_Rejection, tripwatch.CircuitOpenError):
    """Both a `tripwatch.CircuitOpenError` and an `aiohttp.ClientConnectorError`."""


class ConcurrencyLimitError(_Rejection, tripwatch.ConcurrencyLimitError):
    """Both a `tripwatch.ConcurrencyLimitError` and an `aiohttp.ClientConnectorError`."""


_REJECTIONS = CircuitOpenError, ConcurrencyLimitError


class BreakerMiddleware:
    """A client middleware that sends each request through a breaker.

    Put it last among the middlewares, so that it sees each attempt and only the network.

    Args:
        breakers: A breaker, or a group that gets one breaker for each host and port.
        key: Takes the `ClientRequest` and returns the key of the group's member, such as a tenant
            or a route, in place of the host and port.
        failure_statuses: The statuses that count as failures.
    """

    def __init__(
        self,
        breakers: Breakers,
        *,
        key: Key | None = None,
        failure_statuses: Collection[int] = FAILURE_STATUSES,
    ) -> None:
        self._send = make_sender(Router(breakers, key, failure_statuses), _raise)
        self._attribute = f"tripwatch_{id(breakers)}"

    def __call__(
        self, request: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType
    ) -> Awaitable[aiohttp.ClientResponse]:
        # The request keeps the coroutine that guards it, so that no breaker counts it twice.
        if (outer := getattr(request, self._attribute, None)) is not None and outer.cr_running:
            return handler(request)
        sending: Awaitable[aiohttp.ClientResponse] = self._send(handler, request)
        # Nothing comes after aiohttp's own handler, and a new attribute slows the request by 1%.
        if getattr(handler, "__name__", None) != internals.LAST_HANDLER:
            setattr(request, self._attribute, sending)
        return sending


def make_sender(router: Router, on_fault: Callable[[Exception], None]) -> Callable[..., Any]:
    """A function that calls a handler through `router`'s breaker. Our errors go to `on_fault`."""

    async def send(handler: Any, request: Any) -> Any:
        # aiohttp is so quick that an `Exchange` adds much to it, so the usual request has none.
        try:
            url = request.url
            permit = router.admit(
                _REJECTIONS, request, request.method, url.scheme, url.host, url.port
            )
            began = monotonic()
            if (
                permit.is_plain
                and isinstance(request.body, _IN_MEMORY)
                and internals.has_room_in_pool(request)
            ):
                exchange = None
            else:
                exchange = _Exchange(router, permit, began)
        except tripwatch.RejectedError:
            raise
        except Exception as fault:
            on_fault(fault)
            return await handler(request)
        try:
            response = await (
                _send_watched(request, handler, exchange) if exchange else handler(request)
            )
        except BaseException as error:
            try:
                (exchange or _Exchange(router, permit, began)).record_error(error)
            except Exception as fault:
                on_fault(fault)
            raise
        try:
            status = response.status
            if not exchange and response.content.is_eof() and status not in router.failure_statuses:
                permit.succeed({STATUS: status})
            else:
                _follow(response, exchange or _Exchange(router, permit, began))
        except Exception as fault:
            on_fault(fault)
        return response

    return send


def _raise(error: Exception) -> None:
    raise error


def is_guarded(session: aiohttp.ClientSession) -> bool:
    """Whether a `BreakerMiddleware` is among the middlewares of `session`."""
    return any(isinstance(each, BreakerMiddleware) for each in internals.middlewares_of(session))


class _Exchange(Exchange):
    def judge(self, error: Exception) -> None:
        is_timeout = isinstance(error, TimeoutError)
        # The bare `ClientConnectionError` means that the session was closed.
        if (is_timeout and self.is_paused) or type(error) is aiohttp.ClientConnectionError:
            self.permit.ignore(error)
        elif is_timeout:
            # A middleware cannot see the caller's limits, and the pool may have used most of one.
            is_connect = isinstance(error, aiohttp.ConnectionTimeoutError)
            self.record_timeout(error, self.waited, is_connect)
        else:
            super().judge(error)


# The request


async def _send_watched(
    request: Any, handler: aiohttp.ClientHandlerType, exchange: Exchange
) -> Any:
    """Send within the breaker's timeout, and pause for the pool and for the caller's upload."""
    payload, traces = request.body, internals.traces_of(request)
    if is_upload := not isinstance(payload, _IN_MEMORY):
        payload.write_with_length = partial(_write_upload, payload.write_with_length, exchange)
    if must_wait := internals.must_wait_for_pool(request):
        # A session takes trace configs only when it is made, so this request gets its own trace.
        traces.append(Trace(request.session, _POOL_EVENTS, exchange))  # type: ignore[arg-type]
    try:
        with exchange.permit.active():
            if exchange.timeout is None:
                return await handler(request)
            async with asyncio.timeout(exchange.timeout) as deadline:
                return await handler(request)
    except TimeoutError as error:
        if exchange.timeout is None or not deadline.expired():
            raise
        raise aiohttp.ServerTimeoutError(f"no response in {exchange.timeout} s") from error
    finally:
        if must_wait:
            traces.pop()
        if is_upload:
            vars(payload).pop("write_with_length", None)


async def _on_queued(session: object, exchange: Any, params: object) -> None:
    exchange.pause()


async def _on_dequeued(session: object, exchange: Any, params: object) -> None:
    exchange.resume()


_POOL_EVENTS = aiohttp.TraceConfig()
_POOL_EVENTS.on_connection_queued_start.append(_on_queued)
_POOL_EVENTS.on_connection_queued_end.append(_on_dequeued)
_POOL_EVENTS.freeze()


async def _write_upload(write: Any, exchange: Exchange, writer: Any, length: int | None) -> None:
    """A payload runs the caller's code, and waits for the server only when it calls the writer."""
    with exchange.paused():
        await write(_UploadWriter(writer, exchange), length)


class _UploadWriter(Proxy):
    async def write(self, *args: Any, **kwargs: Any) -> None:
        self._exchange.resume()
        await self._target.write(*args, **kwargs)
        self._exchange.pause()


# The response body


def _follow(response: aiohttp.ClientResponse, exchange: Exchange) -> None:
    is_complete = response.content.is_eof()
    connection = None if is_complete else response.connection
    if connection and exchange.timeout is not None:
        _limit_body(response, connection, exchange)
    exchange.record_head(response, response.status, response.headers, is_complete)
    if exchange.awaits_body and connection:
        _watch_body(response, connection, exchange)


def _limit_body(response: Any, connection: Any, exchange: Exchange) -> None:
    if response.status == 101:
        return  # What follows an upgrade is not HTTP.
    kind: type = type(response)
    response.__class__, response.tripwatch_timeout = _with_deadline(kind), exchange.time_for_body()
    if connection.transport is not None:
        protocol = connection.protocol
        read_timeout = protocol.read_timeout or None
        protocol.read_timeout = exchange.idle_timeout(read_timeout, response.headers)
        # If the buffer is full, the silence is the reader's. The timer starts when it reads again.
        if connection.transport.is_reading():
            protocol.start_timeout()


@cache
def _with_deadline(kind: Any) -> type:
    """A session's `response_class`, with a deadline for `read`, and so for `text` and `json`."""

    async def read(self: Any) -> Any:
        late = aiohttp.ServerTimeoutError(LATE_BODY)
        loop = asyncio.get_running_loop()
        timer = loop.call_later(self.tripwatch_timeout, self.content.set_exception, late)
        try:
            return await kind.read(self)
        finally:
            timer.cancel()

    return type(kind.__name__, (kind,), {"read": read, "__slots__": ()})


def _watch_body(response: aiohttp.ClientResponse, connection: Any, exchange: Exchange) -> None:
    body, has_length = response.content, "Content-Length" in response.headers
    earlier_error = sys.exception()

    def on_release() -> None:
        error = None if body.is_eof() else body.exception()
        if type(error) is aiohttp.ClientConnectionError:
            # This side closed the response, and only the error now being handled can say why.
            error = sys.exception()
            is_interruption = isinstance(error, TimeoutError | asyncio.CancelledError)
            if error is earlier_error or not is_interruption:
                error = None
            elif not has_length and not internals.was_reading_whole_body(error):
                error = asyncio.CancelledError()  # A stream that outlives `total` is not at fault.
        if error is None:
            exchange.record_end()
        else:
            exchange.record_error(error)

    body.on_eof(exchange.record_end)
    connection.add_callback(on_release)
