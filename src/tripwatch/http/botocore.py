"""`guard_client` for botocore and boto3 clients, built on botocore's public events.

Each attempt is one call. It is admitted at `request-created`, since botocore does not retry an
error from that event, as it would one from `before-send`.
"""

from typing import Any, TypeVar
from urllib.parse import urlsplit
from weakref import WeakSet

import tripwatch
from tripwatch.adapter import Breakers, needs_extra
from tripwatch.http.exchange import (
    FAILURE_STATUSES,
    STATUS,
    Exchange,
    Key,
    Rejection,
    Router,
    shorter,
)

with needs_extra("botocore"):
    from botocore import exceptions as aws_errors
    from botocore.client import BaseClient
    from urllib3.exceptions import HTTPError, ReadTimeoutError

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

# A healthy server leaves these unanswered while it has no work to give.
_LONG_POLLS = {"GetActivityTask", "PollForActivityTask", "PollForDecisionTask", "ReceiveMessage"}

# After a failed upload, only this removes its parts, which are stored and billed until then.
_NEVER_GUARDED = "AbortMultipartUpload"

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


_REJECTIONS = CircuitOpenError, ConcurrencyLimitError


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
            event, getattr(handlers, method), f"{handlers.context_key}-{event}"
        )
    _guarded.add(client)
    return client


def is_guarded(client: object) -> bool:
    """Whether `client` was given to `guard_client`."""
    return client in _guarded


class Handlers:
    """The handlers of `EVENTS`. They keep an operation's current attempt in its `context`."""

    def __init__(self, router: Router, errors: Any) -> None:
        self._router, self._errors = router, errors
        self.context_key = f"tripwatch-{id(router.breakers)}"

    def admit(self, request: Any, operation_name: str, **_: object) -> None:
        if operation_name == _NEVER_GUARDED:
            return
        url = urlsplit(request.url)
        permit = self._router.admit(
            _REJECTIONS, request, request.method, url.scheme, url.hostname, url.port
        )
        attempt = _Attempt(self._router, permit)
        attempt.operation, attempt.is_long_poll = operation_name, operation_name in _LONG_POLLS
        attempt.pause()  # In the "adaptive" retry mode, botocore may now hold the request back.
        request.context[self.context_key] = attempt

    def before_send(self, request: Any, **_: object) -> None:
        if (attempt := request.context.get(self.context_key)) is not None:
            attempt.begin(request)

    def after_attempt(
        self,
        context: dict[str, Any],
        exception: Exception | None,
        parsed_response: Any = None,
        **_: object,
    ) -> None:
        if (attempt := context.get(self.context_key)) is None:
            return
        if exception is not None:
            attempt.record_error(exception)
        # S3 can send an error under the status 200, and only the parsed status says so.
        elif (status := parsed_response["ResponseMetadata"]["HTTPStatusCode"]) >= 300:
            kind = self._errors.from_code(parsed_response.get("Error", {}).get("Code"))
            attempt.permit.set_attributes({STATUS: status})
            attempt.permit.record_error(kind(parsed_response, attempt.operation))
        else:
            return  # Only `after-call` gives the body of a good response.
        del context[self.context_key]

    def after_call(
        self, context: dict[str, Any], http_response: Any, parsed: Any, **_: object
    ) -> None:
        if (attempt := context.pop(self.context_key, None)) is not None:
            hooks.follow_response(
                attempt, http_response, parsed, attempt.read_timeout, is_stream=True
            )


class _Attempt(Exchange):
    operation: str
    connect_timeout: float | None = None
    read_timeout: float | None = None

    def begin(self, request: Any) -> None:
        context = request.context
        config = context["client_config"]
        self.connect_timeout = config.connect_timeout
        # The context lasts for all attempts, so the caller's own timeout is noted at the first.
        self.read_timeout = context.setdefault(
            "tripwatch-read-timeout", context.get("read_timeout") or config.read_timeout
        )
        if self.timeout is not None:
            context["read_timeout"] = shorter(self.read_timeout, self.timeout)
        request.body = hooks.watched_upload(request.body, self)
        self.resume()

    def judge(self, error: Exception) -> None:
        if isinstance(error, aws_errors.ConnectTimeoutError):
            self.record_timeout(error, self.connect_timeout, is_connect=True)
        elif isinstance(error, aws_errors.ReadTimeoutError | ReadTimeoutError):
            self.record_timeout(error, self.read_timeout, is_connect=False)
        elif type(error) is aws_errors.HTTPClientError and not isinstance(
            error.__context__, HTTPError
        ):
            self.permit.ignore(error)  # The bare class wraps whatever botocore has no class for.
        else:
            super().judge(error)
