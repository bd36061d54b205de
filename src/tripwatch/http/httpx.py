"""Transports for httpx: `httpx.Client(transport=BreakerTransport(breaker))`."""

from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import contextmanager
from typing import Any, Self

from tripwatch._extras import needs_extra
from tripwatch.breaker import errors
from tripwatch.core.states import FAILURE, IGNORED, TIMEOUT, Outcome
from tripwatch.http.exchange import (
    FAILURE_STATUSES,
    Breakers,
    Circuits,
    Client,
    Exchange,
    Rejection,
)

with needs_extra("httpx"):
    import httpx

__all__ = ["AsyncBreakerTransport", "BreakerTransport", "CircuitOpenError", "ConcurrencyLimitError"]


class _Refused(Rejection, httpx.ConnectError):
    _request = None


class CircuitOpenError(_Refused, errors.CircuitOpenError):
    """Both a `tripwatch.CircuitOpenError` and an `httpx.ConnectError`."""


class ConcurrencyLimitError(_Refused, errors.ConcurrencyLimitError):
    """Both a `tripwatch.ConcurrencyLimitError` and an `httpx.ConnectError`."""


def _blame(error: Exception) -> Outcome:
    if isinstance(error, httpx.PoolTimeout | httpx.LocalProtocolError | httpx.UnsupportedProtocol):
        return IGNORED
    if isinstance(error, httpx.TimeoutException | TimeoutError):
        return TIMEOUT
    return FAILURE if isinstance(error, httpx.HTTPError | ConnectionError) else IGNORED


_HTTPX = Client(CircuitOpenError, ConcurrencyLimitError, _blame)


class BreakerTransport(httpx.BaseTransport):
    """Guards `transport`, which is where limits, TLS and proxies are set."""

    def __init__(
        self,
        breakers: Breakers,
        transport: httpx.BaseTransport | None = None,
        *,
        failure_statuses: Collection[int] = FAILURE_STATUSES,
    ) -> None:
        self._circuits = Circuits(_HTTPX, breakers, failure_statuses)
        self._transport = _checked(transport or httpx.HTTPTransport(), httpx.BaseTransport)

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        with _sending(self._circuits, request) as exchange:
            response = self._transport.handle_request(request)
        return _watched(exchange, request, response)

    def __enter__(self) -> Self:
        self._transport.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._transport.__exit__(*error)

    def close(self) -> None:
        self._transport.close()


class AsyncBreakerTransport(httpx.AsyncBaseTransport):
    """`BreakerTransport` for an `httpx.AsyncClient`."""

    def __init__(
        self,
        breakers: Breakers,
        transport: httpx.AsyncBaseTransport | None = None,
        *,
        failure_statuses: Collection[int] = FAILURE_STATUSES,
    ) -> None:
        self._circuits = Circuits(_HTTPX, breakers, failure_statuses)
        transport = transport or httpx.AsyncHTTPTransport()
        self._transport = _checked(transport, httpx.AsyncBaseTransport)

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        with _sending(self._circuits, request) as exchange:
            response = await self._transport.handle_async_request(request)
        return _watched(exchange, request, response)

    async def __aenter__(self) -> Self:
        await self._transport.__aenter__()
        return self

    async def __aexit__(self, *error: Any) -> None:
        await self._transport.__aexit__(*error)

    async def aclose(self) -> None:
        await self._transport.aclose()


def _checked(transport: object, kind: type) -> Any:
    if not isinstance(transport, kind):
        raise TypeError(f"transport is a {type(transport).__name__}; give an httpx.{kind.__name__}")
    return transport


@contextmanager
def _sending(circuits: Circuits, request: httpx.Request) -> Iterator[Exchange]:
    url, extensions = request.url, request.extensions
    with circuits.admit(request, request.method, url.scheme, url.host, url.port) as exchange:
        if exchange.timeout is not None:
            theirs = extensions.get("timeout", {})
            waits = ("connect", "read", "write", "pool")
            ours = {wait: exchange.shorten(theirs.get(wait)) for wait in waits}
            request.extensions = {**extensions, "timeout": ours}
        try:
            yield exchange
        finally:
            # Or a redirect would carry this breaker's timeout to the next host.
            request.extensions = extensions


def _watched(
    exchange: Exchange, request: httpx.Request, response: httpx.Response
) -> httpx.Response:
    response.request = request  # For `failure_if`: the client sets it only later.
    if exchange.answered(response, response.status_code, response.headers, response.is_closed):
        response.stream = _Body(response.stream, exchange)
    return response


class _Body(httpx.SyncByteStream, httpx.AsyncByteStream):
    def __init__(self, stream: Any, exchange: Exchange) -> None:
        self._stream, self._exchange = stream, exchange

    def __iter__(self) -> Iterator[bytes]:
        try:
            yield from self._stream
        except BaseException as error:
            self._exchange.broke(error)
            raise

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            async for chunk in self._stream:
                yield chunk
        except BaseException as error:
            self._exchange.broke(error)
            raise

    def close(self) -> None:
        self._exchange.ended()
        self._stream.close()

    async def aclose(self) -> None:
        self._exchange.ended()
        await self._stream.aclose()
