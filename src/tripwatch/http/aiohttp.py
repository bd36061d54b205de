"""A client middleware for aiohttp: `ClientSession(middlewares=[BreakerMiddleware(breaker)])`."""

import asyncio
import sys
from collections.abc import Collection
from functools import cache
from typing import Any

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

with needs_extra("aiohttp"):
    import aiohttp
    from aiohttp.http import HttpProcessingError

__all__ = ["BreakerMiddleware", "CircuitOpenError", "ConcurrencyLimitError"]


class _Refused(Rejection, aiohttp.ClientConnectorError):
    """What a refused connection raises, and one of the errors that aiohttp does not retry."""

    # The base class reads these from a connection, and there was none.
    host, port, ssl = "", 0, True

    @property
    def os_error(self) -> OSError:
        return ConnectionRefusedError(str(self))


class CircuitOpenError(_Refused, errors.CircuitOpenError):
    """Both a `tripwatch.CircuitOpenError` and an `aiohttp.ClientConnectorError`."""


class ConcurrencyLimitError(_Refused, errors.ConcurrencyLimitError):
    """Both a `tripwatch.ConcurrencyLimitError` and an `aiohttp.ClientConnectorError`."""


def _blame(error: BaseException) -> Outcome | None:
    through = trail(error)
    in_upload = "ClientRequest.write_bytes" in through and not any(
        function.startswith("StreamWriter.") for function in through
    )
    if in_upload or "BaseConnector._wait_for_available_connection" in through:
        return IGNORED
    if not isinstance(error, Exception):
        return None
    if isinstance(error, TimeoutError):
        return TIMEOUT
    # The bare class means that the session closed.
    if isinstance(error, aiohttp.InvalidURL) or type(error) is aiohttp.ClientConnectionError:
        return IGNORED
    theirs = aiohttp.ClientError | HttpProcessingError | ConnectionError
    return FAILURE if isinstance(error, theirs) else IGNORED


_AIOHTTP = Client(CircuitOpenError, ConcurrencyLimitError, _blame)


class BreakerMiddleware:
    """Put it last among the middlewares, so that it sees each attempt and only the network."""

    def __init__(
        self, breakers: Breakers, *, failure_statuses: Collection[int] = FAILURE_STATUSES
    ) -> None:
        self._circuits = Circuits(_AIOHTTP, breakers, failure_statuses)

    async def __call__(
        self, request: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        url = request.url
        exchange = self._circuits.admit(request, request.method, url.scheme, url.host, url.port)
        with exchange:
            try:
                async with asyncio.timeout(exchange.timeout) as deadline:
                    response = await handler(request)
            except TimeoutError as error:
                if not deadline.expired():
                    raise
                raise aiohttp.ServerTimeoutError(f"no response in {exchange.timeout} s") from error
            except aiohttp.ClientResponseError as error:
                # A reply that is not HTTP gets the status 400, which the server never sent.
                if isinstance(error.__cause__, HttpProcessingError):
                    exchange.broke(error.__cause__)
                raise
        connection, complete = response.connection, response.content.is_eof()
        if exchange.timeout is not None and connection and not complete and response.status != 101:
            _limit(response, connection, exchange)
        if exchange.answered(response, response.status, response.headers, complete) and connection:
            _watch(response, connection, exchange)
        return response


def _limit(response: Any, connection: Any, exchange: Exchange) -> None:
    kind: type = type(response)
    response.__class__, response._time_for_body = _with_deadline(kind), exchange.time_for_body()
    if connection.transport is not None:
        protocol = connection.protocol
        protocol.read_timeout = exchange.silence(protocol.read_timeout or None, response.headers)
        # If the buffer is full it is the reader who is silent. The timer starts when it resumes.
        if connection.transport.is_reading():
            protocol.start_timeout()


@cache
def _with_deadline(kind: Any) -> type:
    """A session's `response_class`, with a deadline for `read`, and so for `text` and `json`."""

    async def read(self: Any) -> Any:
        late = aiohttp.ServerTimeoutError(LATE_BODY)
        loop = asyncio.get_running_loop()
        timer = loop.call_later(self._time_for_body, self.content.set_exception, late)
        try:
            return await kind.read(self)
        finally:
            timer.cancel()

    return type(kind.__name__, (kind,), {"read": read, "__slots__": ()})


def _watch(response: aiohttp.ClientResponse, connection: Any, exchange: Exchange) -> None:
    body, is_sized = response.content, "Content-Length" in response.headers
    unrelated = sys.exception()

    def released() -> None:
        error = None if body.is_eof() else body.exception()
        if type(error) is aiohttp.ClientConnectionError:
            # Closed from this side, and only the error now being handled can say why.
            error = sys.exception()
            if error is unrelated or not isinstance(error, TimeoutError | asyncio.CancelledError):
                error = None
            elif not is_sized:
                error = asyncio.CancelledError()  # A stream that outlives `total` is not at fault.
        if error is None:
            exchange.ended()
        else:
            exchange.broke(error)

    body.on_eof(exchange.ended)
    connection.add_callback(released)
