"""An adapter for requests: `session.mount("https://", BreakerAdapter(breaker))`."""

from collections.abc import Collection
from typing import Any, NoReturn
from urllib.parse import urlsplit

import tripwatch
from tripwatch.adapter import Breakers, needs_extra
from tripwatch.http.exchange import FAILURE_STATUSES, Exchange, Rejection, Router

with needs_extra("requests"):
    import requests
    import urllib3
    from requests.adapters import HTTPAdapter
    from requests.exceptions import InvalidHeader, RetryError
    from urllib3 import exceptions as urllib3_errors

    from tripwatch.http import urllib3_hooks as hooks

__all__ = ["BreakerAdapter", "CircuitOpenError", "ConcurrencyLimitError"]

_CLIENT_FAULTS = (
    urllib3_errors.EmptyPoolError,
    urllib3_errors.ClosedPoolError,
    urllib3_errors.LocationValueError,
)
# A bad header is the server's, since the caller's were checked when the request was prepared.
_SERVER_FAULTS = (requests.ConnectionError, RetryError, InvalidHeader, urllib3_errors.HTTPError)


class _Rejection(Rejection, requests.ConnectionError):
    request = None
    response = None


class CircuitOpenError(_Rejection, tripwatch.CircuitOpenError):
    """Both a `tripwatch.CircuitOpenError` and a `requests.ConnectionError`."""


class ConcurrencyLimitError(_Rejection, tripwatch.ConcurrencyLimitError):
    """Both a `tripwatch.ConcurrencyLimitError` and a `requests.ConnectionError`."""


class BreakerAdapter(HTTPAdapter):
    """An `HTTPAdapter` that sends each request through a breaker. Mount it on a session.

    Args:
        breakers: A breaker, or a group that gets one breaker for each host and port.
        failure_statuses: The statuses that count as failures.
        **options: The options of `HTTPAdapter`, such as `pool_maxsize` and `max_retries`.
    """

    def __init__(
        self,
        breakers: Breakers,
        *,
        failure_statuses: Collection[int] = FAILURE_STATUSES,
        **options: Any,
    ) -> None:
        self._router = Router(breakers, failure_statuses)
        super().__init__(**options)

    def send(
        self,
        request: requests.PreparedRequest,
        stream: bool = False,
        timeout: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> requests.Response:
        """Send the request as `HTTPAdapter` does, or raise a rejection and send nothing."""
        try:
            url = urlsplit(request.url or "")
            port = url.port
        except ValueError as error:
            raise requests.exceptions.InvalidURL(error, request=request) from error
        exchange = _Exchange(self._router, request, request.method, url.scheme, url.hostname, port)
        body, token = request.body, hooks.current_exchange.set(exchange)
        try:
            request.body = hooks.watched_upload(body, exchange)
            shorter = timeout if exchange.timeout is None else _shorten(timeout, exchange)
            with exchange.permit.active():
                response = super().send(request, stream, shorter, *args, **kwargs)
        except BaseException as error:
            exchange.record_error(error)
            raise
        finally:
            request.body = body
            hooks.current_exchange.reset(token)
        raw = response.raw
        has_body = hooks.has_body_to_come(raw)
        if has_body and exchange.timeout is not None:
            hooks.limit_body(raw, exchange, _read_timeout(timeout), stream)
        exchange.record_head(response, response.status_code, response.headers, not has_body)
        if exchange.awaits_body:
            hooks.watch_body(raw, exchange)
        return response

    def get_connection_with_tls_context(self, *args: Any, **kwargs: Any) -> Any:
        """The pool that `HTTPAdapter` chooses. Waiting for it will not count against the server."""
        pool = super().get_connection_with_tls_context(*args, **kwargs)
        hooks.watch_pool(pool)
        return pool

    def __getstate__(self) -> NoReturn:
        raise TypeError("a breaker cannot be pickled; mount a BreakerAdapter in each process")


class _Exchange(Exchange):
    rejections = CircuitOpenError, ConcurrencyLimitError

    def judge(self, error: Exception) -> None:
        # requests wraps urllib3's error, which wraps the last attempt's, and says less each time.
        is_wrapper = isinstance(error, requests.RequestException) and error.args
        cause = error.args[0] if is_wrapper else error
        if isinstance(cause, urllib3_errors.MaxRetryError):
            cause = cause.reason
        if isinstance(cause, _CLIENT_FAULTS) or not isinstance(
            error, (requests.Timeout, *_SERVER_FAULTS)
        ):
            self.permit.ignore(error)
        elif isinstance(error, requests.Timeout) or isinstance(
            cause, urllib3_errors.ReadTimeoutError
        ):
            self.permit.timed_out(error)
        else:
            self.permit.record_error(error)


def _shorten(timeout: Any, exchange: Exchange) -> Any:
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
