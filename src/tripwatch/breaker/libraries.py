"""What the errors of well-known libraries say of a dependency's health.

`LIBRARIES` knows each class by its name, so that none of these libraries is imported. Its readers
look only at values that an error already holds. They never read a body or format a message.
"""

import math
from asyncio import CancelledError
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

from tripwatch.breaker.grpc_statuses import grpc_retry_after, is_grpc_client_fault, is_grpc_failure
from tripwatch.breaker.statuses import is_aws_throttle, is_http_failure, retry_after
from tripwatch.core.states import FAILURE, IGNORED, SUCCESS, Outcome


class Verdict(NamedTuple):
    """What an error says of the dependency."""

    outcome: Outcome
    error_type: str | None = None
    """What to report in place of the error's own class. It must come from a small, fixed set."""
    retry_after: float = 0.0
    callers_timeout: float | None = None
    """For a caller's own limit that ran out: its seconds, or `UNSTATED` if the error lacks them."""


Reader: TypeAlias = Callable[[Any], Verdict | None]
"""Judges one error by itself, or returns None if it cannot tell."""

UNSTATED = math.inf

HEALTHY = Verdict(SUCCESS)
FAILED = Verdict(FAILURE)
CLIENT_FAULT = Verdict(IGNORED)
CALLER_TIMED_OUT = Verdict(FAILURE, callers_timeout=UNSTATED)


def _http_verdict(status: object, headers: Any, throttle: str | None = None) -> Verdict | None:
    # An error with a 1xx or 2xx status broke after the status line.
    if not (isinstance(status, int) and 300 <= status < 600):
        return None
    if not (throttle or is_http_failure(status)):
        return Verdict(SUCCESS, f"{status:d}")
    if isinstance(headers, dict):
        headers = {name.lower(): str(value) for name, value in headers.items()}
    return Verdict(FAILURE, throttle or f"{status:d}", retry_after(headers or {}))


def _http(error: Any) -> Verdict | None:
    """Most clients, and the SDKs built on them, keep the status on the error or its response."""
    response = getattr(error, "response", None)
    for holder in (error,) if response is None else (error, response):
        for attribute in ("status_code", "status"):
            if (status := getattr(holder, attribute, None)) is not None:
                headers = getattr(response, "headers", None) or getattr(error, "headers", None)
                if verdict := _http_verdict(status, headers):
                    return verdict
    return None


def _aiohttp(error: Any) -> Verdict | None:
    # For a response that it cannot parse, aiohttp makes up a 400 and names the parser's error.
    return FAILED if type(error.__cause__).__module__ == "aiohttp.http_exceptions" else None


def _timeout(error: Any) -> Verdict:
    # asyncio's timers, and aiohttp's `total` limit, work by cancelling the task.
    return CALLER_TIMED_OUT if isinstance(error.__cause__, CancelledError) else FAILED


def _aiohttp_timeout(error: Any) -> Verdict | None:
    words = ("Timeout on reading data from socket", "Connection timeout to host")
    return CALLER_TIMED_OUT if error.args[0].startswith(words) else None


def _httpx_timeout(error: Any) -> Verdict:
    wait = type(error).__name__.removesuffix("Timeout").lower()
    return Verdict(FAILURE, callers_timeout=float(error.request.extensions["timeout"][wait]))


def _urllib3_timeout(error: Any) -> Verdict:
    # Only its text has the limit: "Read timed out. (read timeout=0.005)".
    limit = error.args[-1].rpartition(" timeout=")[2].removesuffix(")")
    return Verdict(FAILURE, callers_timeout=float(limit))


def _requests(error: Any) -> Verdict | None:
    # It holds urllib3's error, which says more.
    return classify(error.args[0]) if error.args and isinstance(error.args[0], Exception) else None


def _urllib3_retries(error: Any) -> Verdict | None:
    # Only its text has the status that used up the retries: "too many 404 error responses".
    return _http_verdict(int(error.args[0].split()[2]), None)


def _aws(response: Any) -> Verdict | None:
    code = response.get("Error", {}).get("Code")
    head = response.get("ResponseMetadata", {})
    throttle = code if is_aws_throttle(code) else None
    return _http_verdict(head.get("HTTPStatusCode"), head.get("HTTPHeaders"), throttle)


def _aws_stream(error: Any) -> Verdict | None:
    # An error inside a stream has no status. This one is Bedrock's for a bad prompt.
    return HEALTHY if error.response["Error"]["Code"] == "validationException" else None


# An error inside a stream comes under the status 200. These types stand for a 4xx other than 429.
_LLM_ANSWERS = (
    "invalid_request_error",
    "authentication_error",
    "billing_error",
    "permission_error",
    "not_found_error",
    "conflict_error",
)


def _llm(error: Any) -> Verdict | None:
    return _http(error) or (HEALTHY if error.type in _LLM_ANSWERS else None)


# Some Google APIs, such as BigQuery, throttle with a 403 and one of these reasons.
_GOOGLE_THROTTLES = ("rateLimitExceeded", "userRateLimitExceeded")


def _google(error: Any) -> Verdict | None:
    if hasattr(error.response, "trailing_metadata"):
        return _grpc(error.response)
    reasons = [each.get("reason") for each in error.errors if isinstance(each, dict)]
    throttle = next(filter(reasons.__contains__, _GOOGLE_THROTTLES), None)
    verdict = _http_verdict(error.code, getattr(error.response, "headers", None), throttle)
    for detail in error.details:
        if verdict and isinstance(detail, dict) and "retryDelay" in detail:
            wait = retry_after({"retry-after": str(detail["retryDelay"]).removesuffix("s")})
            return verdict._replace(retry_after=max(wait, verdict.retry_after))
    return verdict


def _grpc(error: Any) -> Verdict:
    code, details = error.code().name, error.details() or ""
    if is_grpc_client_fault(code, details):
        return Verdict(IGNORED, code)
    if not is_grpc_failure(code):
        return Verdict(SUCCESS, code)
    # These are grpcio's own words. An error that a test made up has no debug text.
    is_local = details == "Deadline Exceeded" and getattr(error, "debug_error_string", str)()
    wait = grpc_retry_after(error.trailing_metadata())
    return Verdict(FAILURE, code, wait, UNSTATED if is_local else None)


# The classes of SQLSTATE in which the server, and not the statement, is at fault: connection,
# login, unknown database, resources, shutdown or statement timeout, system, snapshot too old,
# configuration, foreign server and internal error.
_SERVER_STATES = ("08", "28", "3D", "53", "57", "58", "72", "F0", "HV", "XX")


def _postgresql(state: str | None) -> Verdict:
    """An error without a SQLSTATE did not come from the server, so the connection failed."""
    return FAILED if not state or state.startswith(_SERVER_STATES) else HEALTHY


# PyMySQL raises `OperationalError` for these too: a table that exists, an unknown column, a
# deadlock, too many rows, a bad or missing value, NOWAIT, and CHECK in MySQL and in MariaDB.
_MYSQL_ANSWERS = frozenset({1050, 1054, 1213, 1242, 1292, 1364, 3572, 3819, 4025})


def _mysql(error: Any) -> Verdict:
    return HEALTHY if error.args[0] in _MYSQL_ANSWERS else FAILED


def _sqlite(error: Any) -> Verdict:
    # SQLITE_ERROR is a mistake in the statement. The rest are locks, full disks and bad files.
    return HEALTHY if error.sqlite_errorname == "SQLITE_ERROR" else FAILED


def _sqlalchemy_statement(error: Any) -> Verdict | None:
    # Its subclasses wrap a driver's error. The class itself means that nothing was sent: a value
    # could not be converted, unless it was the connection that could not be made again.
    is_unsent = type(error).__name__ == "StatementError" and not isinstance(error.orig, OSError)
    return (classify(error.orig) or CLIENT_FAULT) if is_unsent else None


def _redis(error: Any) -> Verdict:
    reply = error.args[0].rpartition(" of pipeline caused error: ")[2]
    # These have no class of their own: a script that blocks the server, a disk that it cannot
    # write to, and too few replicas.
    return FAILED if reply.startswith(("BUSY ", "MISCONF ", "NOREPLICAS ")) else HEALTHY


def _redis_watch(error: Any) -> Verdict:
    # The same class is raised when the connection is lost during WATCH.
    return HEALTHY if error.args[0].startswith("Watched variable changed") else FAILED


_HTTPX: dict[str, Verdict | Reader] = {
    "RequestError": FAILED,
    "TimeoutException": _httpx_timeout,
    "PoolTimeout LocalProtocolError UnsupportedProtocol InvalidURL": CLIENT_FAULT,
}

# For each top-level package, the names of its classes and what they mean. An error is looked up by
# its class and then by each base class, until an entry can tell.
LIBRARIES: dict[str, dict[str, Verdict | Reader]] = {
    "builtins": {
        # This covers urllib, azure-core, OpenAI, Anthropic, Starlette and the clients below.
        "Exception": _http,
        "ConnectionError": lambda error: _http(error) or FAILED,
        "TimeoutError": _timeout,
    },
    "socket": {"gaierror": FAILED},
    "ssl": {"SSLError": FAILED},
    "grpc": {"RpcError": _grpc},
    # HTTP clients
    "httpx": _HTTPX,
    "httpx2": _HTTPX,
    "requests": {
        "ConnectionError Timeout RetryError InvalidHeader": _requests,
        "ConnectionError Timeout": FAILED,
        "MissingSchema InvalidSchema InvalidURL InvalidHeader": CLIENT_FAULT,
    },
    "urllib3": {
        "MaxRetryError": lambda error: classify(error.reason),
        "ResponseError": _urllib3_retries,
        "TimeoutError": _urllib3_timeout,
        "EmptyPoolError ClosedPoolError LocationValueError UnrewindableBodyError": CLIENT_FAULT,
        "HTTPError": FAILED,
    },
    "aiohttp": {
        "ClientResponseError": _aiohttp,
        "ServerTimeoutError": _aiohttp_timeout,
        "ClientConnectionError ClientHttpProxyError ClientPayloadError HttpProcessingError": FAILED,
        "InvalidURL": CLIENT_FAULT,
    },
    # Cloud and LLM SDKs
    "botocore": {
        "ClientError": lambda error: _aws(error.response),
        "EventStreamError": _aws_stream,
        "WaiterError": lambda error: _aws(error.last_response) or HEALTHY,
        "ConnectTimeoutError ReadTimeoutError": lambda error: classify(error.kwargs["error"]),
        "ConnectionError HTTPClientError ChecksumError ResponseParserError": FAILED,
        "ParamValidationError": CLIENT_FAULT,
    },
    "google": {"GoogleAPICallError": _google},
    "openai": {
        "APIError": _llm,
        "LengthFinishReasonError ContentFilterFinishReasonError": HEALTHY,
    },
    "anthropic": {"APIStatusError": _llm},
    # Databases. "DB-API" stands for any package whose errors descend from a `DatabaseError`.
    "DB-API": {"IntegrityError DataError ProgrammingError NotSupportedError": HEALTHY},
    "psycopg": {"Error": lambda error: _postgresql(error.sqlstate)},
    "psycopg2": {"Error": lambda error: _postgresql(error.pgcode)},
    "asyncpg": {"PostgresError": lambda error: _postgresql(error.sqlstate)},
    "pymysql": {"OperationalError": _mysql},
    "sqlite3": {"OperationalError": _sqlite},
    "sqlalchemy": {
        "NoResultFound MultipleResultsFound StaleDataError ObjectDeletedError": HEALTHY,
        "StatementError": _sqlalchemy_statement,
        "InvalidRequestError ArgumentError CompileError": CLIENT_FAULT,
        "TimeoutError": CLIENT_FAULT,  # The wait for a pooled connection ran out.
    },
    "redis": {
        "ResponseError": _redis,
        "WatchError": _redis_watch,
        "LockError": HEALTHY,
        "ConnectionError TimeoutError OutOfMemoryError ReadOnlyError ClusterDownError": FAILED,
        "DataError MaxConnectionsError": CLIENT_FAULT,
    },
    # Web frameworks
    "django": {
        "Http404 PermissionDenied BadRequest SuspiciousOperation ValidationError": HEALTHY,
        "ObjectDoesNotExist MultipleObjectsReturned": HEALTHY,
    },
    "werkzeug": {"HTTPException": lambda error: _http_verdict(error.code, None)},
}


def classify(error: BaseException) -> Verdict | None:
    """What the table says of this error by itself, or None if it does not know the error."""
    kind: type = type(error)
    for entry in _entries(kind):
        try:
            if verdict := entry if isinstance(entry, Verdict) else entry(error):
                return verdict
        except Exception:
            continue  # A subclass or another version of the library may lack what is read.
    return None


# The cache is bounded because some libraries, botocore among them, make classes as they run.
@lru_cache(maxsize=512)
def _entries(kind: type) -> list[Verdict | Reader]:
    is_db_api = any(base.__name__ == "DatabaseError" for base in kind.__mro__)
    return [
        entry
        for base in kind.__mro__
        for package in (str(base.__module__).partition(".")[0], "DB-API" if is_db_api else "")
        for names, entry in LIBRARIES.get(package, {}).items()
        if base.__name__ in names.split()
    ]
