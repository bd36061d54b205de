"""Transports for httpx, and `guard_client`, which puts them into a client."""

from collections.abc import AsyncIterator, Callable, Collection, Iterator
from contextlib import contextmanager
from math import inf
from time import monotonic
from typing import Any, Self, TypeVar

from tripwatch._extras import needs_extra
from tripwatch.breaker import errors
from tripwatch.breaker.group import Breakers
from tripwatch.core.states import FAILURE, IGNORED, TIMEOUT, Outcome
from tripwatch.http.exchange import (
    FAILURE_STATUSES,
    LATE_BODY,
    Circuits,
    Client,
    Exchange,
    Rejection,
    trail,
)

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
Waits = dict[str, float | None]
"""A request's timeouts. httpcore looks up "read" again when it begins on the body."""


class _Refused(Rejection, httpx.ConnectError):
    _request = None


class CircuitOpenError(_Refused, errors.CircuitOpenError):
    """Both a `tripwatch.CircuitOpenError` and an `httpx.ConnectError`."""


class ConcurrencyLimitError(_Refused, errors.ConcurrencyLimitError):
    """Both a `tripwatch.ConcurrencyLimitError` and an `httpx.ConnectError`."""


# What reads a request's `content` and `files`.
_UPLOADS = {
    "IteratorByteStream.__iter__",
    "AsyncIteratorByteStream.__aiter__",
    "MultipartStream.iter_chunks",
}


def _blame(error: BaseException) -> Outcome | None:
    if not isinstance(error, Exception):
        return None
    through = trail(error)
    # A mock's response can be made of the same classes as an upload.
    if through & _UPLOADS and _sending.__name__ in through:
        return IGNORED
    if isinstance(error, httpx.PoolTimeout | httpx.LocalProtocolError | httpx.UnsupportedProtocol):
        return IGNORED
    if isinstance(error, httpx.TimeoutException | TimeoutError):
        return TIMEOUT
    return FAILURE if isinstance(error, httpx.HTTPError | ConnectionError) else IGNORED


_HTTPX = Client(CircuitOpenError, ConcurrencyLimitError, _blame)


def guard_client(
    client: AnyClient, breakers: Breakers, *, failure_statuses: Collection[int] = FAILURE_STATUSES
) -> AnyClient:
    """Guard each transport of `client`, so that its proxies, mounts, limits and TLS all hold."""
    if not isinstance(client, httpx.Client | httpx.AsyncClient):
        raise TypeError(f"client is a {type(client).__name__}; give an httpx.Client or AsyncClient")
    kind = BreakerTransport if isinstance(client, httpx.Client) else AsyncBreakerTransport

    def guarded(transport: Any) -> Any:
        return transport and kind(breakers, transport, failure_statuses=failure_statuses)

    # httpx has no public way to reach a client's transports.
    client._transport = guarded(client._transport)
    client._mounts = {pattern: guarded(each) for pattern, each in client._mounts.items()}
    return client


class _Guard:
    _inner_kind: type
    _client_kind: Any

    def __init__(
        self,
        breakers: Breakers,
        transport: httpx.BaseTransport | httpx.AsyncBaseTransport | None = None,
        *,
        failure_statuses: Collection[int] = FAILURE_STATUSES,
    ) -> None:
        self._circuits = Circuits(_HTTPX, breakers, failure_statuses)
        if not isinstance(transport, self._inner_kind | None):
            raise TypeError(
                f"transport is a {type(transport).__name__}; "
                f"give an httpx.{self._inner_kind.__name__}"
            )
        # A client that is given a transport ignores the environment's proxies, so this one routes.
        router = self._client_kind(transport=transport)
        self._transport_for: Callable[[httpx.URL], Any] = router._transport_for_url
        self._transports = [router._transport, *filter(None, router._mounts.values())]


class BreakerTransport(_Guard, httpx.BaseTransport):
    """Guards `transport`, which is where limits, TLS and proxies are set."""

    _inner_kind, _client_kind = httpx.BaseTransport, httpx.Client

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        with _sending(self._circuits, request) as (exchange, waits):
            response = self._transport_for(request.url).handle_request(request)
        return _watched(exchange, waits, request, response)

    def __enter__(self) -> Self:
        for transport in self._transports:
            transport.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        for transport in self._transports:
            transport.__exit__(*error)

    def close(self) -> None:
        for transport in self._transports:
            transport.close()


class AsyncBreakerTransport(_Guard, httpx.AsyncBaseTransport):
    """`BreakerTransport` for an `httpx.AsyncClient`."""

    _inner_kind, _client_kind = httpx.AsyncBaseTransport, httpx.AsyncClient

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        with _sending(self._circuits, request) as (exchange, waits):
            response = await self._transport_for(request.url).handle_async_request(request)
        return _watched(exchange, waits, request, response)

    async def __aenter__(self) -> Self:
        for transport in self._transports:
            await transport.__aenter__()
        return self

    async def __aexit__(self, *error: Any) -> None:
        for transport in self._transports:
            await transport.__aexit__(*error)

    async def aclose(self) -> None:
        for transport in self._transports:
            await transport.aclose()


@contextmanager
def _sending(circuits: Circuits, request: httpx.Request) -> Iterator[tuple[Exchange, Waits]]:
    url, extensions = request.url, request.extensions
    with circuits.admit(request, request.method, url.scheme, url.host, url.port) as exchange:
        waits: Waits = {}
        if exchange.timeout is not None:
            theirs = extensions.get("timeout", {})
            for wait in ("connect", "read", "write", "pool"):
                waits[wait] = exchange.shorten(theirs.get(wait))
            request.extensions = {**extensions, "timeout": waits}
        try:
            yield exchange, waits
        finally:
            # Or a redirect would carry this breaker's timeout to the next host.
            request.extensions = extensions


def _watched(
    exchange: Exchange, waits: Waits, request: httpx.Request, response: httpx.Response
) -> httpx.Response:
    response.request = request  # For `failure_if`: the client sets it only later.
    body = _Body(response.stream, waits)
    if not response.is_closed:
        response.stream = body
        if waits:
            theirs = request.extensions.get("timeout", {}).get("read")
            waits["read"] = exchange.silence(theirs, response.headers)
            body.time_allowed = exchange.time_for_body()
            if type(response) is httpx.Response:
                response.__class__, response.extensions[__name__] = _Unread, body
    if exchange.answered(response, response.status_code, response.headers, response.is_closed):
        body.exchange = exchange
    return response


class _Unread(httpx.Response):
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
    exchange: Exchange | None = None
    """Set if its verdict hangs on this body."""
    time_allowed = _deadline = inf

    def __init__(self, stream: Any, waits: Waits) -> None:
        self._stream, self._waits = stream, waits

    def start_deadline(self) -> None:
        self._deadline = monotonic() + self.time_allowed
        self._waits["read"] = min(self._waits["read"] or inf, self.time_allowed)

    def __iter__(self) -> Iterator[bytes]:
        with self._reading():
            for chunk in self._stream:
                yield self._in_time(chunk)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with self._reading():
            async for chunk in self._stream:
                yield self._in_time(chunk)

    def _in_time(self, chunk: bytes) -> bytes:
        if monotonic() > self._deadline:
            raise httpx.ReadTimeout(LATE_BODY)
        return chunk

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self.exchange is not None:
                self.exchange.broke(error)
            raise

    def _end(self) -> Any:
        if self.exchange is not None:
            self.exchange.ended()
        return self._stream

    def close(self) -> None:
        self._end().close()

    async def aclose(self) -> None:
        await self._end().aclose()
