"""What an HTTP response says of the server's health, and how long it asks the client to wait."""

import re
import time
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Any, Protocol

# The codes that botocore's standard retry mode takes for throttling. Most come with status 400.
_AWS_THROTTLES = frozenset(
    {
        "BandwidthLimitExceeded",
        "EC2ThrottledException",
        "LimitExceededException",
        "PriorRequestNotComplete",
        "ProvisionedThroughputExceededException",
        "RequestLimitExceeded",
        "RequestThrottled",
        "RequestThrottledException",
        "SlowDown",
        "ThrottledException",
        "Throttling",
        "ThrottlingException",
        "TooManyRequestsException",
        "TransactionInProgressException",
    }
)

# OpenAI and Anthropic send the first, Azure the first two, and AWS the third.
_MILLISECOND_HEADERS = ("retry-after-ms", "x-ms-retry-after-ms", "x-amz-retry-after")
_NUMBER = re.compile(r"[0-9]+(\.[0-9]+)?")


class Headers(Protocol):
    """Any client's response headers. They must ignore case, or have lower-case names."""

    def get(self, name: str, /) -> Any: ...


def is_http_failure(status: int) -> bool:
    """Whether a status counts against the server: 407, 429, or any 5xx but 501.

    A 407 is a proxy's refusal, so the server was never reached.
    """
    return status in (407, 429) or (status >= 500 and status != 501)


def is_aws_throttle(code: object) -> bool:
    """Whether the error code of an AWS response asks the client to slow down."""
    return isinstance(code, str) and code in _AWS_THROTTLES


def retry_after(headers: Headers) -> float:
    """The seconds that the server asked for, or 0 if it did not ask in a way that can be read.

    `headers` must ignore case, as every HTTP client's do, or have lower-case names.
    """
    for name in _MILLISECOND_HEADERS:
        if (value := headers.get(name)) and _NUMBER.fullmatch(value.strip()):
            return float(value) / 1000
    if not (value := headers.get("retry-after")):
        return 0.0
    if _NUMBER.fullmatch(value.strip()):
        return float(value)
    until = _timestamp(value)
    if until is None:
        return 0.0
    # The server's own clock is used where it is given, since ours may differ.
    return max(0.0, until - (_timestamp(headers.get("date") or "") or time.time()))


def _timestamp(date: str) -> float | None:
    try:
        moment = parsedate_to_datetime(date)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        return None
