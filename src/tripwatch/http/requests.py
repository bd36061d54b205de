"""An adapter for requests: `session.mount("https://", BreakerAdapter(breaker))`."""

from collections.abc import Callable, Collection
from typing import Any

import tripwatch
from tripwatch.adapter import Breakers, needs_extra
from tripwatch.http.exchange import FAILURE_STATUSES, Exchange, Key, Rejection, Router, origin_of

with needs_extra("requests"):
    import requests
    import urllib3
    from requests.adapters import HTTPAdapter
    from requests.exceptions import InvalidHeader, RetryError
    from urllib3 import exceptions as urllib3_errors

    from tripwatch.http import urllib3_hooks as hooks

__all__ = ["BreakerAdapter", "CircuitOpenError", "ConcurrencyLimitError", "is_guarded"]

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
        key: Takes the `PreparedRequest` and returns the key of the group's member, such as a tenant
            or a route, in place of the host and port.
        failure_statuses: The statuses that count as failures.
        **options: The options of `HTTPAdapter`, such as `pool_maxsize` and `max_retries`.
    """

    # `HTTPAdapter` pickles and copies only the attributes that are named here.
    __attrs__ = [*HTTPAdapter.__attrs__, "_router"]  # noqa: RUF012

    def __init__(
        self,
        breakers: Breakers,
        *,
        key: Key | None = None,
        failure_statuses: Collection[int] = FAILURE_STATUSES,
        **options: Any,
    ) -> None:
        self._router = Router(breakers, key, failure_statuses)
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
        return send_guarded(self._router, super().send, request, stream, timeout, *args, **kwargs)

    def get_connection_with_tls_context(self, *args: Any, **kwargs: Any) -> Any:
        """The pool that `HTTPAdapter` chooses. Waiting for it will not count against the server."""
        pool = super().get_connection_with_tls_context(*args, **kwargs)
        hooks.watch_pool(pool)
        return pool


def is_guarded(session: requests.Session) -> bool:
    """Whether a `BreakerAdapter` is mounted on `session`, for any prefix."""
    return any(isinstance(adapter, BreakerAdapter) for adapter in session.adapters.values())


def send_guarded(
    router: Router,
    send: Callable[..., requests.Response],
    request: requests.PreparedRequest,
    stream: bool = False,
    timeout: Any = None,
    *args: Any,
    **kwargs: Any,
) -> requests.Response:
    """Call an adapter's `send` through the breaker that `router` chooses."""
    try:
        origin = origin_of(request.url or "")
    except ValueError as error:
        raise requests.exceptions.InvalidURL(error, request=request) from error
    exchange = _Exchange(router, request, request.method, *origin)
    exchange.callers_timeout = timeout
    body, token = request.body, hooks.current_exchange.set(exchange)
    try:
        request.body = hooks.watched_upload(body, exchange)
        shorter = timeout if exchange.timeout is None else _shorten(timeout, exchange)
        with exchange.permit.active():
            response = send(request, stream, shorter, *args, **kwargs)
    except BaseException as error:
        exchange.record_error(error)
        raise
    finally:
        request.body = body
        hooks.current_exchange.reset(token)
    raw = response.raw
    has_body = hooks.has_body_to_come(raw)
    if has_body and exchange.timeout is not None:
        hooks.limit_body(raw, exchange, _limit(timeout, is_connect=False), stream)
    exchange.record_head(response, response.status_code, response.headers, not has_body)
    if exchange.awaits_body:
        hooks.watch_body(raw, exchange)
    return response


class _Exchange(Exchange):
    rejections = CircuitOpenError, ConcurrencyLimitError
    callers_timeout: Any

    def judge(self, error: Exception) -> None:
        # requests wraps urllib3's error, which wraps the last attempt's, and says less each time.
        is_wrapper = isinstance(error, requests.RequestException) and error.args
        cause = error.args[0] if is_wrapper else error
        if isinstance(cause, urllib3_errors.MaxRetryError):
            cause = cause.reason
        is_connect = isinstance(error, requests.ConnectTimeout)
        if isinstance(error, requests.Timeout) or isinstance(
            cause, urllib3_errors.ReadTimeoutError
        ):
            self.record_timeout(error, _limit(self.callers_timeout, is_connect), is_connect)
        elif isinstance(error, _SERVER_FAULTS) and not isinstance(cause, _CLIENT_FAULTS):
            self.permit.record_error(error)
        else:
            self.permit.ignore(error)


def _shorten(timeout: Any, exchange: Exchange) -> Any:
    if isinstance(timeout, urllib3.Timeout):
        timeout = timeout.clone()
        timeout.total = exchange.shorten(timeout.total)
        return timeout
    if isinstance(timeout, tuple):
        return tuple(map(exchange.shorten, timeout))
    return exchange.shorten(timeout)


def _limit(timeout: Any, is_connect: bool) -> float | None:
    """The seconds that any form of `timeout` gives for connecting, or else for reading."""
    if isinstance(timeout, urllib3.Timeout):
        timeout = timeout.clone()
        timeout.start_connect()
        timeout = timeout.connect_timeout, timeout.read_timeout
    if isinstance(timeout, tuple):
        timeout = timeout[0 if is_connect else 1]
    return timeout if isinstance(timeout, int | float) else None
