"""A client middleware for aiohttp: `ClientSession(middlewares=[BreakerMiddleware(breaker)])`."""

import asyncio
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import tripwatch
from tripwatch.adapter import Breakers, needs_extra
from tripwatch.http import internals
from tripwatch.http.exchange import FAILURE_STATUSES, LATE_BODY, Exchange, Key, Rejection, Router

with needs_extra("aiohttp"):
    import aiohttp
    from aiohttp.http import HttpProcessingError
    from aiohttp.tracing import Trace

__all__ = ["BreakerMiddleware", "CircuitOpenError", "ConcurrencyLimitError", "is_guarded"]

# The attribute of a request that lists the breakers which have admitted it, so none counts twice.
_MARK = "tripwatch_breakers"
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
        self._router = Router(breakers, key, failure_statuses)

    async def __call__(
        self, request: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        breakers, outer = self._router.breakers, getattr(request, _MARK, ())
        if breakers in outer:
            return await handler(request)
        url = request.url
        exchange = _Exchange(self._router, request, request.method, url.scheme, url.host, url.port)
        try:
            setattr(request, _MARK, (*outer, breakers))
            with exchange.permit.active():
                # Most requests need neither hooks nor a timer, which would double our cost.
                is_upload = not isinstance(request.body, _IN_MEMORY)
                if is_upload or internals.must_wait_for_pool(request):
                    response = await _send_with_hooks(request, handler, exchange)
                elif exchange.timeout is not None:
                    response = await _send_in_time(request, handler, exchange)
                else:
                    response = await handler(request)
        except BaseException as error:
            exchange.record_error(error)
            raise
        finally:
            setattr(request, _MARK, outer)
        is_complete = response.content.is_eof()
        connection = None if is_complete else response.connection
        if connection and exchange.timeout is not None:
            _limit_body(response, connection, exchange)
        exchange.record_head(response, response.status, response.headers, is_complete)
        if exchange.awaits_body and connection:
            _watch_body(response, connection, exchange)
        return response


def is_guarded(session: aiohttp.ClientSession) -> bool:
    """Whether a `BreakerMiddleware` is among the middlewares of `session`."""
    return any(isinstance(each, BreakerMiddleware) for each in internals.middlewares_of(session))


class _Exchange(Exchange):
    rejections = CircuitOpenError, ConcurrencyLimitError

    def judge(self, error: Exception) -> None:
        if isinstance(error, TimeoutError) and not self.is_paused:
            # A middleware cannot see the caller's limits, and the pool may have used most of one.
            is_connect = isinstance(error, aiohttp.ConnectionTimeoutError)
            self.record_timeout(error, self.waited, is_connect)
        elif _is_server_fault(error):
            self.permit.record_error(error)
        else:
            self.permit.ignore(error)


def _is_server_fault(error: Exception) -> bool:
    # The bare `ClientConnectionError` means that the session was closed.
    return (
        isinstance(error, aiohttp.ClientError | HttpProcessingError | ConnectionError)
        and not isinstance(error, aiohttp.InvalidURL | TimeoutError)
        and type(error) is not aiohttp.ClientConnectionError
    )


# The request


async def _send_with_hooks(
    request: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType, exchange: Exchange
) -> aiohttp.ClientResponse:
    with _watching_pool(request, exchange), _watching_upload(request.body, exchange):
        return await _send_in_time(request, handler, exchange)


async def _send_in_time(
    request: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType, exchange: Exchange
) -> aiohttp.ClientResponse:
    try:
        async with asyncio.timeout(exchange.timeout) as deadline:
            return await handler(request)
    except TimeoutError as error:
        if not deadline.expired():
            raise
        raise aiohttp.ServerTimeoutError(f"no response in {exchange.timeout} s") from error


@contextmanager
def _watching_pool(request: aiohttp.ClientRequest, exchange: Exchange) -> Iterator[None]:
    # A session takes trace configs only when it is made, so this request gets a trace of its own.
    trace: Any = Trace(request.session, _POOL_EVENTS, exchange)  # type: ignore[arg-type]
    traces = internals.traces_of(request)
    traces.append(trace)
    try:
        yield
    finally:
        traces.remove(trace)


async def _on_queued(session: object, exchange: Any, params: object) -> None:
    exchange.pause()


async def _on_dequeued(session: object, exchange: Any, params: object) -> None:
    exchange.resume()


_POOL_EVENTS = aiohttp.TraceConfig()
_POOL_EVENTS.on_connection_queued_start.append(_on_queued)
_POOL_EVENTS.on_connection_queued_end.append(_on_dequeued)
_POOL_EVENTS.freeze()


@contextmanager
def _watching_upload(payload: Any, exchange: Exchange) -> Iterator[None]:
    """A payload runs the caller's code, and waits for the server only when it calls the writer."""
    if isinstance(payload, _IN_MEMORY):
        yield
        return
    write_payload = payload.write_with_length

    async def write_with_length(writer: Any, length: int | None) -> None:
        exchange.pause()
        try:
            await write_payload(_UploadWriter(writer, exchange), length)
        except Exception as error:
            if exchange.is_paused:
                exchange.permit.ignore(error)
            raise
        exchange.resume()

    payload.write_with_length = write_with_length
    try:
        yield
    finally:
        vars(payload).pop("write_with_length", None)


class _UploadWriter:
    def __init__(self, writer: Any, exchange: Exchange) -> None:
        self._writer, self._exchange = writer, exchange

    def __getattr__(self, name: str) -> Any:
        return getattr(self._writer, name)

    async def write(self, *args: Any, **kwargs: Any) -> None:
        self._exchange.resume()
        await self._writer.write(*args, **kwargs)
        self._exchange.pause()


# The response body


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
            elif not has_length:
                error = asyncio.CancelledError()  # A stream that outlives `total` is not at fault.
        if error is None:
            exchange.record_end()
        else:
            exchange.record_error(error)

    body.on_eof(exchange.record_end)
    connection.add_callback(on_release)
