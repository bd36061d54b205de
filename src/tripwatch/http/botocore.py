"""`guard_client` for botocore and boto3 clients, built on botocore's public events.

Each attempt is one call. It is admitted at `request-created`, since botocore does not retry an
error from that event, as it would one from `before-send`.
"""

from typing import Any, TypeVar
from weakref import WeakSet

import tripwatch
from tripwatch.adapter import Breakers, needs_extra
from tripwatch.http.exchange import FAILURE_STATUSES, Exchange, Key, Rejection, Router, origin_of

with needs_extra("botocore"):
    from botocore import exceptions as aws_errors
    from botocore.client import BaseClient
    from botocore.parsers import ResponseParserError
    from urllib3 import exceptions as urllib3_errors

    from tripwatch.http import urllib3_hooks as hooks

__all__ = ["CircuitOpenError", "ConcurrencyLimitError", "guard_client", "is_guarded"]

AnyClient = TypeVar("AnyClient")

EVENTS = {
    "request-created": "admit",
    "before-send": "before_send",
    "response-received": "after_attempt",
    "after-call": "after_call",
    "after-call-error": "after_attempt",
}
"""Each event's method of `Handlers`."""

_READ_TIMEOUTS = (aws_errors.ReadTimeoutError, urllib3_errors.ReadTimeoutError)
_SERVER_FAULTS = (
    aws_errors.ConnectionError,
    aws_errors.ConnectionClosedError,
    aws_errors.ChecksumError,
    ResponseParserError,
    urllib3_errors.HTTPError,
)

_guarded: WeakSet[object] = WeakSet()


class _Rejection(Rejection, aws_errors.EndpointConnectionError):  # type: ignore[misc]
    @property
    def kwargs(self) -> dict[str, str]:
        """Where botocore's errors keep their details."""
        return {"endpoint_url": f"{getattr(self, 'host', '')}:{getattr(self, 'port', '')}"}


class CircuitOpenError(_Rejection, tripwatch.CircuitOpenError):
    """Both a `tripwatch.CircuitOpenError` and botocore's `EndpointConnectionError`."""


class ConcurrencyLimitError(_Rejection, tripwatch.ConcurrencyLimitError):
    """Both a `tripwatch.ConcurrencyLimitError` and botocore's `EndpointConnectionError`."""


def guard_client(client: AnyClient, breakers: Breakers, *, key: Key | None = None) -> AnyClient:
    """Send each attempt of a botocore or boto3 client through a breaker, and return the client.

    A throttle or a server fault is a failure. Any other error from the service, such as
    `NoSuchKey`, is a success, since the service answered. botocore does not retry a rejection.
    If the client is guarded again with the same `breakers`, each attempt still counts once.

    Args:
        client: A client. For a boto3 resource, give `resource.meta.client`.
        breakers: A breaker, or a group that gets one breaker for each host and port.
        key: Takes the `AWSRequest` and returns the key of the group's member, in place of the host
            and port.
    """
    if not isinstance(client, BaseClient):
        raise TypeError(
            f"client is a {type(client).__name__}; give a botocore or boto3 client, "
            "such as boto3.client('s3') or resource.meta.client"
        )
    handlers = Handlers(Router(breakers, key, FAILURE_STATUSES), client.exceptions)
    for event, method in EVENTS.items():
        # botocore keeps one handler for each id, so the same breakers are never asked twice.
        client.meta.events.register_last(
            event, getattr(handlers, method), f"{handlers.slot}-{event}"
        )
    _guarded.add(client)
    return client


def is_guarded(client: object) -> bool:
    """Whether `client` was given to `guard_client`."""
    return client in _guarded


class Handlers:
    """The handlers of `EVENTS`. An operation's `context` holds its current attempt under `slot`."""

    def __init__(self, router: Router, errors: Any) -> None:
        self._router, self._errors = router, errors
        self.slot = f"tripwatch-{id(router.breakers)}"

    def admit(self, request: Any, operation_name: str, **_: object) -> None:
        attempt = _Attempt(self._router, request, request.method, *origin_of(request.url))
        attempt.operation = operation_name
        attempt.pause()  # In the "adaptive" retry mode, botocore may now hold the request back.
        request.context[self.slot] = attempt

    def before_send(self, request: Any, **_: object) -> None:
        if (attempt := request.context.get(self.slot)) is not None:
            attempt.begin(request)

    def after_attempt(
        self,
        context: dict[str, Any],
        exception: Exception | None,
        parsed_response: Any = None,
        **_: object,
    ) -> None:
        if (attempt := context.get(self.slot)) is None:
            return
        if exception is not None:
            attempt.record_error(exception)
        # S3 can send an error under the status 200, and only the parsed status says so.
        elif (status := parsed_response["ResponseMetadata"]["HTTPStatusCode"]) >= 300:
            kind = self._errors.from_code(parsed_response.get("Error", {}).get("Code"))
            attempt.permit.set_attributes({"http.response.status_code": status})
            attempt.permit.record_error(kind(parsed_response, attempt.operation))
        else:
            return  # Only `after-call` gives the body of a good response.
        del context[self.slot]

    def after_call(
        self, context: dict[str, Any], http_response: Any, parsed: Any, **_: object
    ) -> None:
        if (attempt := context.pop(self.slot, None)) is not None:
            attempt.watch(http_response, parsed)


class _Attempt(Exchange):
    rejections = CircuitOpenError, ConcurrencyLimitError
    operation: str
    _connect_timeout: float | None = None
    _read_timeout: float | None = None

    def begin(self, request: Any) -> None:
        context = request.context
        config = context["client_config"]
        self._connect_timeout = config.connect_timeout
        # The context lasts for all attempts, so the caller's own timeout is noted at the first.
        self._read_timeout = context.setdefault(
            "tripwatch-read-timeout", context.get("read_timeout") or config.read_timeout
        )
        if self.timeout is not None:
            context["read_timeout"] = self.shorten(self._read_timeout)
        request.body = hooks.watched_upload(request.body, self)
        self.resume()

    def watch(self, response: Any, parsed: object) -> None:
        raw = response.raw
        has_body = hooks.has_body_to_come(raw) and not raw.isclosed()
        if has_body and self.timeout is not None:
            hooks.limit_body(raw, self, self._read_timeout, is_stream=True)
        self.record_head(parsed, response.status_code, response.headers, not has_body)
        if self.awaits_body:
            hooks.watch_body(raw, self)

    def judge(self, error: Exception) -> None:
        # The bare `HTTPClientError` wraps whatever botocore has no class for.
        cause = error.__context__ if type(error) is aws_errors.HTTPClientError else error
        if isinstance(error, aws_errors.ConnectTimeoutError):
            self.record_timeout(error, self._connect_timeout, is_connect=True)
        elif isinstance(error, _READ_TIMEOUTS):
            self.record_timeout(error, self._read_timeout, is_connect=False)
        elif isinstance(cause, _SERVER_FAULTS):
            self.permit.record_error(error)
        else:
            self.permit.ignore(error)
