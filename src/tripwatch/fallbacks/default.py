"""Answering with a fixed value."""

from copy import deepcopy
from dataclasses import is_dataclass
from typing import Any

from tripwatch.breaker.guarded import Invocation
from tripwatch.fallbacks.copies import StoredCopy
from tripwatch.fallbacks.handler import Handler, T_co


class Default(Handler[T_co]):
    """A fallback handler that answers with `value`.

    Each caller gets its own copy of the lists, dicts and dataclasses in it, and of objects that
    hold them. A sentinel, or a client that can be closed, is the same for all callers.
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
        elif _holds_data(part):
            deepcopy(part)  # It is copied whole or not at all, since it may hold a lock.
        else:
            return True
    except Exception:  # It cannot be copied.
        return True
    return False


def _holds_data(part: object) -> bool:
    if hasattr(part, "close") or hasattr(part, "aclose"):
        return False
    return any(isinstance(value, list | dict | set) for value in vars(part).values())
