"""An adapter for requests: `session.mount("https://", BreakerAdapter(breaker))`."""

from collections.abc import Callable, Collection
from typing import Any
from urllib.parse import urlsplit
from weakref import ref

import tripwatch
from tripwatch.adapter import Breakers, needs_extra
from tripwatch.http.exchange import (
    FAILURE_STATUSES,
    Exchange,
    Key,
    Rejection,
    Router,
    in_adapter,
    shorter,
)

with needs_extra("requests"):
    import requests
    import urllib3
    from requests.adapters import HTTPAdapter
    from urllib3.exceptions import MaxRetryError, ReadTimeoutError

    from tripwatch.http import urllib3_hooks as hooks

__all__ = ["BreakerAdapter", "CircuitOpenError", "ConcurrencyLimitError", "is_guarded"]


class _Rejection(Rejection, requests.ConnectionError):
    request = None
    response = None


class CircuitOpenError(_Rejection, tripwatch.CircuitOpenError):
    """Both a `tripwatch.CircuitOpenError` and a `requests.ConnectionError`."""


class ConcurrencyLimitError(_Rejection, tripwatch.ConcurrencyLimitError):
    """Both a `tripwatch.ConcurrencyLimitError` and a `requests.ConnectionError`."""


_REJECTIONS = CircuitOpenError, ConcurrencyLimitError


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
        token, send = in_adapter.set(ref(request)), super().send
        try:
            return send_guarded(self._router, send, request, stream, timeout, *args, **kwargs)
        finally:
            in_adapter.reset(token)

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
        url = urlsplit(request.url or "")
        port = url.port
    except ValueError as error:
        raise requests.exceptions.InvalidURL(error, request=request) from error
    permit = router.admit(_REJECTIONS, request, request.method, url.scheme, url.hostname, port)
    exchange = _Exchange(router, permit)
    exchange.callers_timeout = timeout
    body, token = request.body, hooks.current_exchange.set(exchange)
    try:
        request.body = hooks.watched_upload(body, exchange)
        limits = timeout if exchange.timeout is None else _shorten(timeout, exchange.timeout)
        with exchange.permit.active():
            response = send(request, stream, limits, *args, **kwargs)
    except BaseException as error:
        exchange.record_error(error)
        raise
    finally:
        request.body = body
        hooks.current_exchange.reset(token)
    hooks.follow_response(exchange, response, response, _limit(timeout, is_connect=False), stream)
    return response


class _Exchange(Exchange):
    callers_timeout: Any

    def judge(self, error: Exception) -> None:
        # requests wraps urllib3's error, which wraps the last attempt's, and says less each time.
        is_wrapper = isinstance(error, requests.RequestException) and error.args
        cause = error.args[0] if is_wrapper else error
        if isinstance(cause, MaxRetryError):
            cause = cause.reason
        if isinstance(error, requests.Timeout) or isinstance(cause, ReadTimeoutError):
            is_connect = isinstance(error, requests.ConnectTimeout)
            self.record_timeout(error, _limit(self.callers_timeout, is_connect), is_connect)
        else:
            super().judge(error)


def _shorten(timeout: Any, limit: float) -> Any:
    if isinstance(timeout, urllib3.Timeout):
        timeout = timeout.clone()
        timeout.total = shorter(timeout.total, limit)
        return timeout
    if isinstance(timeout, tuple):
        return tuple(shorter(each, limit) for each in timeout)
    return shorter(timeout, limit)


def _limit(timeout: Any, is_connect: bool) -> float | None:
    """The seconds that any form of `timeout` gives for connecting, or else for reading."""
    if isinstance(timeout, urllib3.Timeout):
        timeout = timeout.clone()
        timeout.start_connect()
        timeout = timeout.connect_timeout, timeout.read_timeout
    if isinstance(timeout, tuple):
        timeout = timeout[0 if is_connect else -1]
    return timeout if isinstance(timeout, int | float) else None
