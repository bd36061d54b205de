"""Transports for httpx, and `guard_client`, which puts them into a client."""

from collections.abc import AsyncIterator, Collection, Iterator
from math import inf
from time import monotonic
from types import TracebackType
from typing import Any, Self, TypeVar

import tripwatch
from tripwatch.adapter import Breakers, needs_extra
from tripwatch.http import internals
from tripwatch.http.exchange import FAILURE_STATUSES, LATE_BODY, Exchange, Rejection, Router

with needs_extra("httpx"):
    import httpx

__all__ = [
    "AsyncBreakerTransport",
    "BreakerTransport",
    "CircuitOpenError",
    "ConcurrencyLimitError",
    "guard_client",
]

AnyClient = TypeVar("AnyClient", bound=httpx.Client | httpx.AsyncClient)


class _Rejection(Rejection, httpx.ConnectError):
    _request = None


class CircuitOpenError(_Rejection, tripwatch.CircuitOpenError):
    """Both a `tripwatch.CircuitOpenError` and an `httpx.ConnectError`."""


class ConcurrencyLimitError(_Rejection, tripwatch.ConcurrencyLimitError):
    """Both a `tripwatch.ConcurrencyLimitError` and an `httpx.ConnectError`."""


def guard_client(
    client: AnyClient, breakers: Breakers, *, failure_statuses: Collection[int] = FAILURE_STATUSES
) -> AnyClient:
    """Send each request of `client` through a breaker, and return the same client.

    Its proxies, mounts, limits and TLS settings all hold.

    Args:
        client: A `Client` or an `AsyncClient`.
        breakers: A breaker, or a group that gets one breaker for each host and port.
        failure_statuses: The statuses that count as failures.
    """
    if not isinstance(client, httpx.Client | httpx.AsyncClient):
        raise TypeError(f"client is a {type(client).__name__}; give an httpx.Client or AsyncClient")
    kind = BreakerTransport if isinstance(client, httpx.Client) else AsyncBreakerTransport
    internals.wrap_transports(
        client, lambda transport: kind(breakers, transport, failure_statuses=failure_statuses)
    )
    return client


class _Transport:
    _inner_kind: type
    _client_kind: Any

    def __init__(
        self,
        breakers: Breakers,
        transport: httpx.BaseTransport | httpx.AsyncBaseTransport | None = None,
        *,
        failure_statuses: Collection[int] = FAILURE_STATUSES,
    ) -> None:
        self._router = Router(breakers, failure_statuses)
        if not isinstance(transport, self._inner_kind | None):
            raise TypeError(
                f"transport is a {type(transport).__name__}; "
                f"give an httpx.{self._inner_kind.__name__}"
            )
        # A client that is given a transport ignores the environment's proxies, so this one routes.
        self._client = self._client_kind(transport=transport)
        self._transports = internals.transports_of(self._client)


class BreakerTransport(_Transport, httpx.BaseTransport):
    """A transport that sends each request through a breaker. Prefer `guard_client`.

    Args:
        breakers: A breaker, or a group that gets one breaker for each host and port.
        transport: What sends the requests, and where limits, TLS and proxies are set. The default
            is httpx's own, with the environment's proxies.
        failure_statuses: The statuses that count as failures.
    """

    _inner_kind, _client_kind = httpx.BaseTransport, httpx.Client

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        """Send the request, or raise a rejection and send nothing."""
        transport = internals.transport_for(self._client, request.url)
        with _Exchange(self._router, request) as exchange, exchange.permit.active():
            response = transport.handle_request(request)
        return exchange.watch(request, response)

    def __enter__(self) -> Self:
        for transport in self._transports:
            transport.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        for transport in self._transports:
            transport.__exit__(*error)

    def close(self) -> None:
        """Close the inner transport."""
        for transport in self._transports:
            transport.close()


class AsyncBreakerTransport(_Transport, httpx.AsyncBaseTransport):
    """`BreakerTransport` for an `AsyncClient`, with the same arguments."""

    _inner_kind, _client_kind = httpx.AsyncBaseTransport, httpx.AsyncClient

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        """Send the request, or raise a rejection and send nothing."""
        transport = internals.transport_for(self._client, request.url)
        with _Exchange(self._router, request) as exchange, exchange.permit.active():
            response = await transport.handle_async_request(request)
        return exchange.watch(request, response)

    async def __aenter__(self) -> Self:
        for transport in self._transports:
            await transport.__aenter__()
        return self

    async def __aexit__(self, *error: Any) -> None:
        for transport in self._transports:
            await transport.__aexit__(*error)

    async def aclose(self) -> None:
        """Close the inner transport."""
        for transport in self._transports:
            await transport.aclose()


class _Exchange(Exchange):
    """In its `with` block, the request carries timeouts and an upload that report to it."""

    rejections = CircuitOpenError, ConcurrencyLimitError

    def __init__(self, router: Router, request: httpx.Request) -> None:
        url = request.url
        super().__init__(router, request, request.method, url.scheme, url.host, url.port)
        self._request = request

    def __enter__(self) -> Self:
        request = self._request
        self._extensions, self._stream = request.extensions, request.stream
        self._callers_timeouts = request.extensions.get("timeout", {})
        self._timeouts = timeouts = _Timeouts(self._callers_timeouts)
        timeouts.exchange = self
        if self.timeout is not None:
            for wait in ("connect", "read", "write", "pool"):
                timeouts[wait] = self.shorten(self._callers_timeouts.get(wait))
        request.extensions = {**request.extensions, "timeout": timeouts}
        if not isinstance(request.stream, httpx.ByteStream):
            request.stream = _Upload(request.stream, self)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        # A redirect must not carry this breaker's timeout to the next host.
        request, self._timeouts.exchange = self._request, None
        request.extensions = self._extensions
        if isinstance(request.stream, _Upload):  # A transport that read it all has replaced it.
            request.stream = self._stream
        if error is not None:
            self.record_error(error)

    def watch(self, request: httpx.Request, response: httpx.Response) -> httpx.Response:
        response.request = request  # `failure_if` may need it, and the client sets it only later.
        if not response.is_closed:
            response.stream = body = _Body(response.stream, self, self._timeouts)
            if self.timeout is not None:
                read_timeout = self._callers_timeouts.get("read")
                self._timeouts["read"] = self.idle_timeout(read_timeout, response.headers)
                body.time_allowed = self.time_for_body()
                if type(response) is httpx.Response:
                    response.__class__, response.extensions[__name__] = _UnreadResponse, body
        self.record_head(response, response.status_code, response.headers, response.is_closed)
        if response.is_closed:
            self.record_end()
        return response

    def judge(self, error: Exception) -> None:
        if isinstance(
            error, httpx.PoolTimeout | httpx.LocalProtocolError | httpx.UnsupportedProtocol
        ):
            self.permit.ignore(error)
        elif isinstance(error, httpx.TimeoutException | TimeoutError):
            self.permit.timed_out(error)
        elif isinstance(error, httpx.HTTPError | ConnectionError):
            self.permit.record_error(error)
        else:
            self.permit.ignore(error)


class _Timeouts(dict[str, float | None]):
    """A request's timeouts. httpcore looks each one up just before the wait that it limits.

    So the lookups tell when the request waits for the pool and when it has a connection, through
    any transports in between. A transport that has no such pool, such as a mock, pauses nothing.
    """

    exchange: Exchange | None = None
    _is_first_lookup = True

    def get(self, wait: str, default: Any = None) -> Any:
        if (exchange := self.exchange) is not None:
            if self._is_first_lookup:
                self._is_first_lookup = False
                if wait == "pool":
                    exchange.pause()
            elif exchange.is_paused:
                exchange.resume()
        return dict.get(self, wait, default)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class _Upload(httpx.SyncByteStream, httpx.AsyncByteStream):
    def __init__(self, stream: Any, exchange: Exchange) -> None:
        self._stream, self._exchange = stream, exchange

    def __iter__(self) -> Iterator[bytes]:
        return self._exchange.upload(self._stream)

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self._exchange.async_upload(self._stream)


class _UnreadResponse(httpx.Response):
    """A transport is not told whether the caller streams. If not, the client calls `read`."""

    def read(self) -> bytes:
        return self._start_deadline().read()

    async def aread(self) -> bytes:
        return await self._start_deadline().aread()

    def _start_deadline(self) -> httpx.Response:
        response: httpx.Response = self
        response.__class__ = httpx.Response
        if (body := self.extensions.pop(__name__, None)) is not None:
            body.start_deadline()
        return response


class _Body(httpx.SyncByteStream, httpx.AsyncByteStream):
    time_allowed = _deadline = inf

    def __init__(self, stream: Any, exchange: Exchange, timeouts: _Timeouts) -> None:
        self._stream, self._exchange, self._timeouts = stream, exchange, timeouts

    def start_deadline(self) -> None:
        self._deadline = monotonic() + self.time_allowed
        self._timeouts["read"] = min(self._timeouts["read"] or inf, self.time_allowed)

    def __iter__(self) -> Iterator[bytes]:
        try:
            for chunk in self._stream:
                yield self._in_time(chunk)
        except BaseException as error:
            self._exchange.record_error(error)
            raise

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            async for chunk in self._stream:
                yield self._in_time(chunk)
        except BaseException as error:
            self._exchange.record_error(error)
            raise

    def _in_time(self, chunk: bytes) -> bytes:
        if monotonic() > self._deadline:
            raise httpx.ReadTimeout(LATE_BODY)
        return chunk

    def close(self) -> None:
        self._exchange.record_end()
        self._stream.close()

    async def aclose(self) -> None:
        self._exchange.record_end()
        await self._stream.aclose()
