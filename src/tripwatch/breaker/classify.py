"""Which errors count against a circuit."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from tripwatch.breaker.errors import RejectedError
from tripwatch.breaker.grpc_statuses import is_grpc_failure
from tripwatch.breaker.statuses import is_http_failure
from tripwatch.core import checks
from tripwatch.core.states import FAILURE, IGNORED, SUCCESS, Outcome

ErrorTest: TypeAlias = Callable[[Any], object]
ErrorFilter: TypeAlias = type[BaseException] | tuple[type[BaseException], ...] | ErrorTest


class Verdict(NamedTuple):
    outcome: Outcome
    error_type: str | None = None
    """What to report in place of the error's own class."""
    retry_after: float = 0.0


def judge_error(
    error: BaseException,
    ignore: ErrorTest,
    failure_on: ErrorTest,
    on_fault: Callable[[str, Exception], None],
    outcome: Outcome | None = None,
) -> Verdict | None:
    """What an error says of the dependency, or None for a cancellation.

    An adapter's `outcome` takes the place of `failure_on`.
    """
    if not isinstance(error, Exception):
        if names_kind_of(ignore, error):
            return Verdict(IGNORED)
        if names_kind_of(failure_on, error):
            return Verdict(FAILURE)
        # Anything but these is how asyncio, trio and gevent cancel.
        is_exit = isinstance(error, KeyboardInterrupt | SystemExit | GeneratorExit)
        return Verdict(IGNORED) if is_exit else None
    culprit = "ignore"
    try:
        if is_rejection(error) or ignore(error):
            return Verdict(IGNORED)
        culprit = "failure_on"
        return Verdict(outcome or (FAILURE if failure_on(error) else SUCCESS))
    except Exception as fault:
        on_fault(culprit, fault)
        return Verdict(IGNORED)


def is_failure_by_default(error: Exception) -> bool:
    """Any error, unless it carries a status that says the dependency answered."""
    try:
        if any(kind.__name__ == "RpcError" for kind in type(error).__mro__):
            code = error.code().name  # type: ignore[attr-defined]
            return is_grpc_failure(code)
        # Where httpx, requests, aiohttp, urllib and the clients built on them keep it.
        for holder in (error, getattr(error, "response", None)):
            for attribute in ("status_code", "status"):
                status = getattr(holder, attribute, None)
                # An error with a 1xx or 2xx status broke after the status line.
                if isinstance(status, int) and 300 <= status < 600:
                    return is_http_failure(status)
    except Exception:
        return True  # An error whose status cannot be read carries none.
    return True


def is_rejection(error: BaseException) -> bool:
    """Also when a task group has wrapped it."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_rejection, error.exceptions))
    return isinstance(error, RejectedError)


def as_test(option: str, value: ErrorFilter) -> ErrorTest:
    if not isinstance(value, type | tuple | list):
        if not callable(value):
            raise TypeError(
                f"{option}={value!r} selects no errors; give an exception class, a tuple of them "
                "or a predicate"
            )
        checks.function(option, value)
        return value
    kinds = (value,) if isinstance(value, type) else tuple(value)
    for kind in kinds:
        if not (isinstance(kind, type) and issubclass(kind, BaseException)):
            raise TypeError(f"{option}={value!r} holds {kind!r}; give only exception classes")
    return Kinds(kinds) if kinds else _NO_KINDS


class Kinds(tuple[type[BaseException], ...]):
    def __call__(self, error: BaseException) -> bool:
        return isinstance(error, self)


_NO_KINDS = Kinds()


def names_kind_of(test: ErrorTest, error: BaseException) -> bool:
    """For what is no `Exception`, which predicates do not expect to be given."""
    kinds = test if isinstance(test, Kinds) else ()
    return any(kind is not BaseException and isinstance(error, kind) for kind in kinds)
