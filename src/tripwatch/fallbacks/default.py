"""Answering with a fixed value."""

from collections.abc import MutableMapping, MutableSequence, MutableSet
from copy import deepcopy
from dataclasses import is_dataclass
from functools import partial
from typing import Any

from tripwatch.breaker.guarded import Invocation
from tripwatch.fallbacks.copies import StoredCopy
from tripwatch.fallbacks.handler import Handler, T_co
from tripwatch.fallbacks.web import is_web_response

_CONTAINERS = MutableSequence, MutableMapping, MutableSet


class Default(Handler[T_co]):
    """A fallback handler that answers with `value`.

    Each caller gets its own copy of the containers, dataclasses and web responses in it, and of
    objects that hold containers. A constant, or a client that can be closed, stays the same object.
    """

    def __init__(self, value: T_co) -> None:
        self._value = StoredCopy(value, partial(_is_shared, copied={}), _reduce)

    async def answer(self, call: Invocation, error: Exception, fields: dict[str, Any]) -> T_co:
        value: T_co = self._value.copy()
        return value


def _is_shared(part: Any, copied: dict[int, Any]) -> bool:
    """`copied` is `deepcopy`'s memo, without which parts that refer to each other are slow."""
    kind: Any = type(part)
    try:
        if kind.__eq__ is not object.__eq__ or is_dataclass(part):
            part.__reduce_ex__(5)
        elif _holds_data(part):
            deepcopy(part, copied)  # It is copied whole or not at all, since it may hold a lock.
        else:
            return not is_web_response(part)
    except Exception:  # It cannot be copied.
        copied.clear()
        return not is_web_response(part)
    return False


def _holds_data(part: object) -> bool:
    if hasattr(part, "close") or hasattr(part, "aclose"):
        return False
    state: Any = object.__getstate__(part)  # With `__slots__`, this is two dicts.
    groups = filter(None, state if isinstance(state, tuple) else [state])
    return any(isinstance(value, _CONTAINERS) for group in groups for value in group.values())


def _reduce(part: object) -> Any:
    if is_web_response(part):  # Django's own method refuses a response that is not yet rendered.
        return _empty, (type(part),), object.__getstate__(part)
    return NotImplemented


def _empty(kind: Any) -> Any:
    return kind.__new__(kind)
