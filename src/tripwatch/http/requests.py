"""An adapter for requests: `session.mount("https://", BreakerAdapter(breaker))`."""

from collections.abc import Callable, Collection, Generator
from contextlib import closing
from time import monotonic
from typing import Any, NoReturn
from urllib.parse import urlsplit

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

with needs_extra("requests"):
    import requests
    import urllib3
    from requests.adapters import HTTPAdapter
    from requests.exceptions import InvalidHeader, RetryError
    from urllib3 import exceptions as wire

__all__ = ["BreakerAdapter", "CircuitOpenError", "ConcurrencyLimitError"]


class _Refused(Rejection, requests.ConnectionError):
    request = None
    response = None


class CircuitOpenError(_Refused, errors.CircuitOpenError):
    """Both a `tripwatch.CircuitOpenError` and a `requests.ConnectionError`."""


class ConcurrencyLimitError(_Refused, errors.ConcurrencyLimitError):
    """Both a `tripwatch.ConcurrencyLimitError` and a `requests.ConnectionError`."""


def _blame(error: BaseException) -> Outcome | None:
    if not isinstance(error, Exception):
        return None
    # requests wraps urllib3's errors, which wrap the last attempt's, and says less each time.
    cause = error.args[0] if isinstance(error, requests.RequestException) and error.args else error
    if isinstance(cause, wire.MaxRetryError):
        cause = cause.reason
    through = trail(cause).union(*map(trail, getattr(cause, "args", ())))
    if "HTTPConnection.request" in through and "HTTPConnection.send" not in through:
        return IGNORED  # From the caller's own upload.
    if isinstance(cause, wire.EmptyPoolError | wire.ClosedPoolError | wire.LocationValueError):
        return IGNORED
    if isinstance(error, requests.Timeout) or isinstance(cause, wire.ReadTimeoutError):
        return TIMEOUT
    # A bad header is the server's: the caller's were checked when the request was prepared.
    theirs = requests.ConnectionError | RetryError | InvalidHeader | wire.HTTPError
    return FAILURE if isinstance(error, theirs) else IGNORED


_REQUESTS = Client(CircuitOpenError, ConcurrencyLimitError, _blame)


class BreakerAdapter(HTTPAdapter):
    """An `HTTPAdapter`, whose options it takes: `pool_maxsize`, `max_retries` and the rest."""

    def __init__(
        self,
        breakers: Breakers,
        *,
        failure_statuses: Collection[int] = FAILURE_STATUSES,
        **options: Any,
    ) -> None:
        self._circuits = Circuits(_REQUESTS, breakers, failure_statuses)
        super().__init__(**options)

    def send(
        self,
        request: requests.PreparedRequest,
        stream: bool = False,
        timeout: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> requests.Response:
        try:
            url = urlsplit(request.url or "")
            port = url.port
        except ValueError as error:
            raise requests.exceptions.InvalidURL(error, request=request) from error
        exchange = self._circuits.admit(request, request.method, url.scheme, url.hostname, port)
        with exchange:
            response = super().send(request, stream, _shorter(timeout, exchange), *args, **kwargs)
        raw = response.raw
        complete = type(raw) is not urllib3.HTTPResponse or raw.length_remaining == 0
        if exchange.timeout is not None and not complete:
            _limit(raw, exchange, _read_timeout(timeout), stream)
        if exchange.answered(response, response.status_code, response.headers, complete):
            _Body.watch(raw, exchange)
        return response

    def __getstate__(self) -> NoReturn:
        raise TypeError("a breaker cannot be pickled; mount a BreakerAdapter in each process")


def _shorter(timeout: Any, exchange: Exchange) -> Any:
    if isinstance(timeout, urllib3.Timeout):
        timeout = timeout.clone()
        timeout.total = exchange.shorten(timeout.total)
        return timeout
    if isinstance(timeout, tuple):
        return tuple(map(exchange.shorten, timeout))
    return exchange.shorten(timeout)


def _read_timeout(timeout: Any) -> float | None:
    if isinstance(timeout, urllib3.Timeout):
        timeout = timeout.clone()
        timeout.start_connect()
        timeout = timeout.read_timeout
    seconds: float | None = timeout[1] if isinstance(timeout, tuple) else timeout
    return seconds


def _limit(raw: Any, exchange: Exchange, theirs: float | None, is_stream: bool) -> None:
    if raw.connection is None or raw.isclosed():
        return  # A mock, or there is nothing more to come.
    # Not `connection.sock`, which is gone if the server said `Connection: close`.
    set_timeout = raw._fp.fp.raw._sock.settimeout
    if is_stream:
        set_timeout(exchange.silence(theirs, raw.headers))
        return
    deadline = monotonic() + exchange.time_for_body()

    # In place of `raw.stream`, each of whose reads lasts for as long as bytes trickle in.
    def stream(amt: Any = None, decode_content: Any = None) -> Generator[bytes, None, None]:
        del raw.stream
        while True:
            if not raw.isclosed():
                if (left := deadline - monotonic()) <= 0:
                    exchange.broke(late := wire.ReadTimeoutError(raw._pool, "", LATE_BODY))
                    raw.close()
                    raw.release_conn()
                    raise late
                set_timeout(min(left, theirs or left))
            if not (piece := raw.read1(2**16, decode_content)):
                return
            yield piece

    raw.stream = stream


class _Body(urllib3.HTTPResponse):
    """Every way of reading `response.raw` comes down to these methods."""

    _exchange: Exchange
    _is_reading = False

    @classmethod
    def watch(cls, raw: Any, exchange: Exchange) -> None:
        # Changed in place, since callers use it as a file, set its attributes and test its type.
        raw.__class__, raw._exchange = cls, exchange
        raw._note_end()  # `failure_if` may have read it all.

    # Arguments are named, since requests reads 10 kB at a time and repacking them would show.
    def read(self, amt: Any = None, decode_content: Any = None, cache_content: Any = False) -> Any:
        return self._watching(urllib3.HTTPResponse.read, self, amt, decode_content, cache_content)

    def read1(self, amt: Any = None, decode_content: Any = None) -> Any:
        return self._watching(super().read1, amt, decode_content)

    def read_chunked(self, *args: Any, **kwargs: Any) -> Generator[bytes, None, None]:
        with closing(super().read_chunked(*args, **kwargs)) as chunks:
            while (chunk := self._watching(next, chunks, None)) is not None:
                yield chunk

    def _watching(self, read: Callable[..., Any], *args: Any) -> Any:
        self._is_reading = True
        try:
            data = read(*args)
        except BaseException as error:
            self._exchange.broke(error)
            raise
        finally:
            self._is_reading = False
        self._note_end()
        return data

    def _note_end(self) -> None:
        if self.isclosed():
            self._exchange.ended()

    def close(self) -> None:
        if not self._is_reading:  # urllib3 closes a broken body before it raises.
            self._exchange.ended()
        super().close()
