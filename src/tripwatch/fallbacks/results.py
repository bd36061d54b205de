"""What can be told from a function's result without using it up."""

from collections.abc import AsyncIterator, Coroutine, Iterator
from functools import lru_cache
from io import IOBase
from typing import Any

from tripwatch.breaker.guarded import Invocation
from tripwatch.breaker.managers import GuardedManager, is_lazy_manager
from tripwatch.breaker.statuses import is_http_failure

_PLAIN = frozenset({dict, list, tuple, str, int, float, bool, bytes, type(None)})


@lru_cache(maxsize=512)
def is_pending(kind: type) -> bool:
    """Whether such a value stands for a call that has yet to end, as a future does.

    Having `__await__` is not enough: some ORMs give it to every row.
    """
    is_unentered = is_lazy_manager(kind) or kind is GuardedManager
    return is_unentered or issubclass(kind, Coroutine) or hasattr(kind, "add_done_callback")


@lru_cache(maxsize=512)
def is_lazy(kind: type) -> bool:
    is_stream = issubclass(kind, Iterator | AsyncIterator) and not issubclass(kind, IOBase)
    return is_stream or is_pending(kind)


def refuse_lazy(call: Invocation, result: object) -> None:
    kind: type = type(result)
    # Rows that a function hands over lazily, after its own breaker has judged it, are fine.
    if is_lazy(kind) and (is_pending(kind) or not call.began):
        if isinstance(result, Coroutine):
            result.close()
        raise TypeError(
            f"{call.function.name} returned a {kind.__name__}, whose errors come too late for a "
            "fallback; put the fallback on a function that awaits the result, or that yields or "
            "collects the items"
        )


def status_of(result: Any) -> int:
    """The status of an HTTP response, or 0 for any other value."""
    if type(result) in _PLAIN:
        return 0
    try:
        status = getattr(result, "status_code", None)
        # Many records have a `status` that has nothing to do with HTTP.
        if status is None and (hasattr(result, "headers") or hasattr(result, "body")):
            status = result.status
    except Exception:  # Any attribute of a proxy may raise.
        return 0
    return status if isinstance(status, int) and 100 <= status < 600 else 0


def is_failed_response(result: object) -> bool:
    return is_http_failure(status_of(result))


def is_client_error(result: object) -> bool:
    """Whether it is a response with a healthy "no", such as a 403 or a 404."""
    return (status := status_of(result)) >= 400 and not is_http_failure(status)
