"""How one request and its response are judged, whichever client sends it.

A failing status is settled at once. A good one is like a stream's first item: it passes a probe
and stops the clock of `slow_after`, and the call is settled when the body ends.

`timeout` is a deadline for a body that is read whole. One that is read piece by piece is a stream,
and may last as long as it likes.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from sys import is_finalizing
from time import monotonic
from typing import Any, TypeAlias
from weakref import ref

from tripwatch import (
    BreakerGroup,
    CircuitBreaker,
    CircuitOpenError,
    ConcurrencyLimitError,
    Permit,
    RejectedError,
)
from tripwatch.adapter import (
    Breakers,
    Fields,
    came_from_dependency,
    check_breakers,
    check_function,
    is_http_failure,
    recast,
    retry_after,
)

FAILURE_STATUSES = frozenset(filter(is_http_failure, range(100, 1000)))
STATUS = "http.response.status_code"
LATE_BODY = "the body did not come within the breaker's timeout"

Rejections: TypeAlias = tuple[type[CircuitOpenError], type[ConcurrencyLimitError]]
Key: TypeAlias = Callable[[Any], Hashable]
"""Takes the client's own request object, and returns the key of a group's member."""

in_adapter: ContextVar[ref[Any] | None] = ContextVar("in_adapter", default=None)
"""The request that an adapter for httpx or requests is sending. A new task inherits it."""

# A healthy server may need longer than this many seconds to accept a connection.
_SHORT_CONNECT_TIMEOUT = 0.05
_DEFAULT_PORTS = {"http": 80, "https": 443, "ws": 80, "wss": 443}
# Any other method is the caller's own text, which must stay out of telemetry.
_KNOWN_METHODS = frozenset(
    {"CONNECT", "DELETE", "GET", "HEAD", "OPTIONS", "PATCH", "POST", "PUT", "QUERY", "TRACE"}
)


class Rejection(RejectedError):
    """The base of rejections that are also a client library's connection error."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # An `OSError` drops these, and Celery's JSON backend rebuilds an error from them.
        self.args = super().__reduce__()[1]  # type: ignore[assignment]

    def __reduce__(self) -> tuple[Any, ...]:
        # The request is left out: it holds credentials, and perhaps a file or a lock.
        state = {key: value for key, value in vars(self).items() if key.strip("_") != "request"}
        return *super().__reduce__()[:2], state


def shorter(timeout: Any, limit: float | None) -> Any:
    """The shorter of a caller's timeout and a limit, either of which may be None."""
    if timeout is None or limit is None:
        return limit if timeout is None else timeout
    # Anything but a number is left for the client to refuse.
    return min(timeout, limit) if isinstance(timeout, int | float) else timeout


class Proxy:
    """Stands in for `target`. A subclass replaces the methods that it must watch."""

    def __init__(self, target: Any, exchange: Any = None) -> None:
        self._target, self._exchange = target, exchange

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)


class Router:
    """An adapter's checked options, which choose the breaker for each request."""

    def __init__(
        self,
        breakers: Breakers,
        key: Key | None,
        failure_statuses: Collection[int],
        prefix: str = "",
    ) -> None:
        """`prefix` goes before the host and port, where those are the key of a group's member."""
        check_breakers(breakers)
        if key is not None:
            check_function("key", key)
            if not isinstance(breakers, BreakerGroup):
                raise ValueError(
                    "key picks a member of a group; give a BreakerGroup, or leave key out"
                )
        if not isinstance(failure_statuses, Collection) or not all(
            isinstance(status, int) and 100 <= status < 1000 for status in failure_statuses
        ):
            raise ValueError(
                f"failure_statuses={failure_statuses!r} is not a set of HTTP statuses; "
                "give one such as {502, 503, 504}"
            )
        self.breakers: Any = breakers
        self._key, self._prefix, self._is_group = key, prefix, isinstance(breakers, BreakerGroup)
        self.failure_statuses = frozenset(failure_statuses)

    def admit(
        self,
        rejections: Rejections,
        request: object,
        method: str | None,
        scheme: str,
        host: str | None,
        port: int | None,
    ) -> Permit:
        """Ask the request's breaker. A rejection is raised as one of the client's `rejections`."""
        key, attributes = _describe(method, scheme, host, port)
        breaker: CircuitBreaker = self.breakers
        if self._is_group:
            breaker = self.breakers[self._prefix + key if self._key is None else self._key(request)]
        try:
            return breaker.admit(attributes, handles_timeout=True)
        except RejectedError as rejection:
            raise _for_client(rejection, rejections, request, attributes) from None


def _for_client(
    rejection: RejectedError, kinds: Rejections, request: object, attributes: Fields
) -> Any:
    error: Any = recast(rejection, *kinds)
    error.request = request
    error.host, error.port = attributes["server.address"], attributes["server.port"]
    return error


@lru_cache(maxsize=1024)
def _describe(
    method: str | None, scheme: str, host: str | None, port: int | None
) -> tuple[str, Fields]:
    """A request's default key and its attributes."""
    host, port = host or "", port or _DEFAULT_PORTS.get(scheme, 0)
    attributes: Fields = {
        "http.request.method": method if method in _KNOWN_METHODS else "_OTHER",
        "server.address": host,
        "server.port": port,
    }
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}", attributes


class Exchange:
    """One admitted request. Each client has a subclass, which knows its timeouts."""

    is_paused = False
    awaits_body = False
    is_long_poll = False

    def __init__(self, router: Router, permit: Permit, since: float | None = None) -> None:
        self.permit, self.timeout, self._router = permit, permit.timeout, router
        self._waiting_since = since or monotonic()

    @property
    def waited(self) -> float:
        """For how many seconds the request has been in the server's hands."""
        return monotonic() - self._waiting_since

    # Waits on the client's side

    def pause(self) -> None:
        """The request waits for the client's pool, or for the next piece of its own upload."""
        self.is_paused = True
        self.permit.pause()

    def resume(self) -> None:
        self.is_paused = False
        self._waiting_since = monotonic()
        self.permit.resume(may_be_silent=self.is_long_poll)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """A block in which the request is paused. An error while it is paused is the caller's."""
        self.pause()
        try:
            yield
        except Exception as error:
            if self.is_paused:
                self.permit.ignore(error)
            raise
        self.resume()

    def upload(self, pieces: Iterable[Any]) -> Iterator[Any]:
        with self.paused():
            for piece in pieces:
                self.resume()
                yield piece
                self.pause()

    # The breaker's timeout

    def time_for_body(self) -> float:
        """How much of `timeout` is left. Ask as soon as the head of the response has come."""
        assert self.timeout is not None
        left = self.timeout - self.waited
        # If a long upload or the client's own retries used it up, the body gets a new one.
        return left if left > 0 else self.timeout

    def idle_timeout(self, read_timeout: Any, headers: Mapping[str, str]) -> Any:
        """How long a streamed body may be silent.

        A body of known length is a download, and silence means that it has stalled. Any other may
        be a stream of events, so only the caller's `read_timeout` applies.
        """
        return shorter(read_timeout, self.timeout) if "Content-Length" in headers else read_timeout

    # Verdicts

    def record_head(
        self, response: object, status: int, headers: Mapping[str, str], is_complete: bool
    ) -> None:
        """Judge the status and headers. `awaits_body` then says whether the body will decide."""
        permit = self.permit
        permit.set_attributes({STATUS: status})
        if status in self._router.failure_statuses:
            permit.fail(None, retry_after(headers), error_type=str(status))
            return
        is_final = is_complete or status == 101  # What follows an upgrade is not HTTP.
        if not permit.is_plain and permit.judges_results:
            permit.record_result(response, retry_after=retry_after(headers), final=is_final)
            self.awaits_body = not permit.settled
        elif is_final:
            permit.succeed()
        else:
            permit.first_item()
            self.awaits_body = True

    def record_end(self) -> None:
        """The body was read, or the caller wants no more of it.

        Both are successes. Otherwise a caller who only looks at statuses would feed the trip rule
        nothing but failures.
        """
        if self.awaits_body:
            self.awaits_body = False
            self.permit.succeed()

    def __del__(self) -> None:
        # As the interpreter exits, a thread that it has stopped may hold the SDK's locks.
        if self.awaits_body and not is_finalizing():
            self.record_end()

    def record_error(self, error: BaseException) -> None:
        """Sending the request or reading its body raised."""
        if isinstance(error, Exception):
            self.judge(error)
        elif not isinstance(error, GeneratorExit):  # That reader may yet close the response.
            self.permit.record_error(error)

    def record_timeout(self, error: Exception, limit: float | None, is_connect: bool) -> None:
        """A wait ran out. `limit` is the caller's own timeout for that wait, if it has one.

        The permit ignores a caller's limit that is shorter than a usual good call.
        """
        is_callers = limit is not None and (self.timeout is None or limit < self.timeout)
        if is_connect and limit is not None and limit >= _SHORT_CONNECT_TIMEOUT:
            is_callers = False  # Connecting is quick, however long a whole call takes.
        self.permit.timed_out(error, callers_timeout=limit if is_callers else None)

    def judge(self, error: Exception) -> None:
        """Settle the permit by what this error means. A subclass adds its library's timeouts."""
        if came_from_dependency(error):
            self.permit.record_error(error)
        else:
            self.permit.ignore(error)
