"""How one request and its response are judged, whichever client sends it.

A failing status is settled at once. A good one is like a stream's first item: it passes a probe
and stops the clock of `slow_after`, and the call is settled when the body ends.

`timeout` is a deadline for a body that is read whole. One that is read piece by piece is a stream,
and may last as long as it likes.
"""

from collections.abc import Callable, Collection, Mapping
from contextvars import copy_context
from time import monotonic
from traceback import walk_tb
from types import TracebackType
from typing import Any, NamedTuple, Self

from tripwatch.breaker import errors
from tripwatch.breaker.call import Call, admit
from tripwatch.breaker.circuit import CircuitBreaker
from tripwatch.breaker.group import BreakerGroup, Breakers, check_breakers
from tripwatch.breaker.statuses import is_http_failure
from tripwatch.core.states import FAILURE, IGNORED, SUCCESS, TIMEOUT, Outcome
from tripwatch.http.retry_after import retry_after
from tripwatch.telemetry.config import Fields
from tripwatch.telemetry.fields import error_type_of

FAILURE_STATUSES = frozenset(filter(is_http_failure, range(100, 1000)))
LATE_BODY = "the body did not come within the breaker's timeout"

_PORTS = {"http": 80, "https": 443, "ws": 80, "wss": 443}
# Any other method is the caller's own text.
_METHODS = frozenset(
    {"CONNECT", "DELETE", "GET", "HEAD", "OPTIONS", "PATCH", "POST", "PUT", "QUERY", "TRACE"}
)


class Rejection(errors.RejectedError):
    """Mixed into a client's connection error."""

    def __reduce__(self) -> tuple[Any, ...]:
        # The request stays behind: it holds credentials, and perhaps a file or a lock.
        state = {key: value for key, value in vars(self).items() if key.strip("_") != "request"}
        return *super().__reduce__()[:2], state


class Client(NamedTuple):
    """What is particular to a client library."""

    circuit_open: type[errors.CircuitOpenError]
    concurrency_limit: type[errors.ConcurrencyLimitError]
    blame: Callable[[BaseException], Outcome | None]
    """What an error means: a timeout, a failure, or ignored as the client's own fault.

    None leaves it to the breaker, as for a cancellation.
    """


def trail(error: object) -> set[str]:
    """The functions that an error and its causes came through.

    Clients raise the same types for their own troubles as for the server's, so only this tells.
    """
    functions: set[str] = set()
    for _ in range(8):  # Causes can form a loop.
        if isinstance(error, BaseException):
            functions.update(frame.f_code.co_qualname for frame, _ in walk_tb(error.__traceback__))
            error = error.__cause__
    return functions


class Circuits:
    """Finds the breaker for each request, and asks it."""

    def __init__(
        self, client: Client, breakers: Breakers, failure_statuses: Collection[int]
    ) -> None:
        check_breakers(breakers)
        if not isinstance(failure_statuses, Collection) or not all(
            isinstance(status, int) and 100 <= status < 1000 for status in failure_statuses
        ):
            raise ValueError(
                f"failure_statuses={failure_statuses!r} is not a set of HTTP statuses; "
                "give one such as {502, 503, 504}"
            )
        self.client, self.breakers = client, breakers
        self.failure_statuses = frozenset(failure_statuses)

    def admit(
        self, request: object, method: str | None, scheme: str, host: str | None, port: int | None
    ) -> "Exchange":
        host, port = host or "", port or _PORTS.get(scheme, 0)
        breaker = self.breakers
        if isinstance(breaker, BreakerGroup):
            breaker = breaker[f"[{host}]:{port}" if ":" in host else f"{host}:{port}"]
        attributes: Fields = {
            "http.request.method": method if method in _METHODS else "_OTHER",
            "server.address": host,
            "server.port": port,
        }
        try:
            return Exchange(self, breaker, admit(breaker._engine, attributes))
        except errors.RejectedError as rejection:
            raise self._in_clients_terms(rejection, request, host, port) from None

    def _in_clients_terms(self, rejection: Any, request: object, host: str, port: int) -> Any:
        error: Any = errors.recast(
            rejection, self.client.circuit_open, self.client.concurrency_limit
        )
        error.request, error.host, error.port = request, host, port
        return error


class Exchange:
    """An admitted request. Send it in a `with` block, then tell of the response and its body."""

    __slots__ = (
        "_began",
        "_breaker",
        "_call",
        "_circuits",
        "_context",
        "_scope",
        "_status",
        "timeout",
    )

    def __init__(self, circuits: Circuits, breaker: CircuitBreaker, call: Call) -> None:
        # The breaker is held so that it outlives being dropped by its group.
        self._circuits, self._breaker, self._call = circuits, breaker, call
        self._status: Fields | None = None
        self._context = copy_context()
        self.timeout = call.engine.settings.timeout
        self._began = monotonic()

    def shorten(self, timeout: Any) -> Any:
        """The shorter of the caller's timeout and the breaker's."""
        if timeout is None or self.timeout is None:
            return self.timeout if timeout is None else timeout
        # Anything but a number is left for the client to refuse.
        return min(timeout, self.timeout) if isinstance(timeout, int | float) else timeout

    def time_for_body(self) -> float:
        """What the head has left of `timeout`. Ask as soon as it has come."""
        assert self.timeout is not None
        left = self._began + self.timeout - monotonic()
        # A long upload or the client's own retries were let through, so do not waste their answer.
        return left if left > 0 else self.timeout

    def silence(self, theirs: Any, headers: Mapping[str, str]) -> Any:
        """How long a streamed body may be quiet. An event stream may; a download has stalled."""
        return self.shorten(theirs) if "Content-Length" in headers else theirs

    def __enter__(self) -> Self:
        self._scope = self._call.enter()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._scope is not None:
            self._call.leave(self._scope)
        if error is not None:
            self.broke(error)

    def answered(
        self, response: object, status: int, headers: Mapping[str, str], complete: bool
    ) -> bool:
        """Judge the head of the response. True if the verdict now hangs on the body."""
        call = self._call
        self._status = {"http.response.status_code": status}
        call.add_attributes(self._status)
        if status in self._circuits.failure_statuses:
            call.settle(FAILURE, str(status), None, retry_after(headers))
        else:
            # After an upgrade, what follows is not HTTP.
            call.returned(response, complete or status == 101, retry_after(headers))
        return call in call.engine.in_flight

    def broke(self, error: BaseException) -> None:
        call = self._call
        blame = self._circuits.client.blame(error)
        if blame is IGNORED:
            call.settle(blame, error_type_of(error), error)
        elif not isinstance(error, GeneratorExit):  # That reader may yet close the response.
            call.raised(error, TIMEOUT if blame is TIMEOUT else None)

    def ended(self) -> None:
        """The body was read, or the caller wants no more of it.

        Both are successes. Otherwise a caller who only looks at statuses would feed the trip rule
        nothing but failures.
        """
        call = self._call
        if call in call.engine.in_flight:
            # A connection's callbacks and the collector run with some other request's log context.
            outcome = SUCCESS if self._status else IGNORED
            self._context.copy().run(call.settle, outcome)

    __del__ = ended
