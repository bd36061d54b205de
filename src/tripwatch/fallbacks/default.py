"""Answering with a fixed value."""

from dataclasses import is_dataclass
from typing import Any

from tripwatch.breaker.guarded import Invocation
from tripwatch.fallbacks.copies import StoredCopy
from tripwatch.fallbacks.handler import Handler, T_co


class Default(Handler[T_co]):
    """A fallback handler that answers with `value`.

    Each caller gets its own copy of the lists, dicts, dataclasses and other data in it. A part
    that is equal only to itself, such as a sentinel or a client, is the same for all callers.
    """

    def __init__(self, value: T_co) -> None:
        self._value = StoredCopy(value, _is_shared)

    async def answer(self, call: Invocation, error: Exception, fields: dict[str, Any]) -> T_co:
        value: T_co = self._value.copy()
        return value


def _is_shared(part: Any) -> bool:
    kind: Any = type(part)
    if kind.__eq__ is object.__eq__ and not is_dataclass(part):
        return True
    try:
        part.__reduce_ex__(5)
    except Exception:  # It cannot be copied.
        return True
    return False
