"""Answering with a fixed value."""

from copy import deepcopy
from dataclasses import is_dataclass
from typing import Any

from tripwatch.breaker.guarded import Invocation
from tripwatch.fallbacks.copies import StoredCopy
from tripwatch.fallbacks.handler import Handler, T_co


class Default(Handler[T_co]):
    """A fallback handler that answers with `value`.

    Each caller gets its own copy. Sentinels and clients in it are the same for all callers.
    """

    def __init__(self, value: T_co) -> None:
        self._value = StoredCopy(value, _is_shared)

    async def answer(self, call: Invocation, error: Exception, fields: dict[str, Any]) -> T_co:
        value: T_co = self._value.copy()
        return value


def _is_shared(part: Any) -> bool:
    kind: Any = type(part)
    try:
        if kind.__eq__ is not object.__eq__ or is_dataclass(part):
            part.__reduce_ex__(5)
            return False
        # It is copied whole or not at all, since it may hold a lock.
        return _is_client(part) or _is_sentinel(part) or deepcopy(part) is part
    except Exception:  # It cannot be copied.
        return True


def _is_client(part: object) -> bool:
    # An HTTP response can be closed too, and a web framework puts each user's cookies on it.
    is_response = isinstance(getattr(part, "status_code", None), int)
    return (hasattr(part, "close") or hasattr(part, "aclose")) and not is_response


def _is_sentinel(part: object) -> bool:
    """Whether it holds nothing, or only its name."""
    state: Any = object.__getstate__(part)  # With `__slots__`, this is two dicts.
    groups = state if isinstance(state, tuple) else [state]
    return [type(value) for group in groups if group for value in group.values()] in ([], [str])
