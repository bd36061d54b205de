"""Cache keys that are equal only if nothing tells two calls' arguments apart."""

import dataclasses
import weakref
from collections.abc import Hashable
from datetime import datetime, time
from decimal import Decimal
from typing import Any

from tripwatch.fallbacks.results import is_lazy
from tripwatch.fallbacks.web import is_request, key_for_request

MAX_DEPTH = 64

_PLAIN = frozenset({str, int, bool, bytes, type(None)})
# Equal values of these can still differ: 0.0 and -0.0, or one instant in two time zones.
_COMPARED_BY_REPR = (float, complex, Decimal, datetime, time)


def key_for_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Hashable]:
    """A key for each argument. The order of keyword arguments makes no difference."""
    keys = list(map(key_for, args))
    if kwargs:
        keys += [(name, key_for(kwargs[name])) for name in sorted(kwargs)]
    return keys


def key_for(value: Any, depth: int = 0) -> Hashable:
    """A snapshot of the value, with the type of each part. Raises if there can be none."""
    kind: Any = type(value)
    if kind in _PLAIN:
        return kind, value
    if depth > MAX_DEPTH:  # With a high recursion limit, going on could crash the interpreter.
        raise ValueError("the value holds itself, or is nested too deeply")
    if kind is tuple or kind is list:
        return kind, *[key_for(part, depth + 1) for part in value]
    if kind is dict:
        return kind, *[key_for(part, depth + 1) for part in (*value, *value.values())]
    if kind is set or kind is frozenset:
        return kind, frozenset([key_for(part, depth + 1) for part in value])
    if hasattr(kind, "SerializeToString"):  # A protobuf message.
        return kind, value.SerializeToString(deterministic=True)
    if is_request(kind):
        return kind, key_for_request(value)
    if is_lazy(kind):
        raise TypeError(f"a {kind.__name__} can be read only once")
    hash(value)
    if kind.__eq__ is object.__eq__ and kind.__weakrefoffset__:
        # Once nothing else holds such an object, as with a session, no call can have it again.
        return kind, weakref.ref(value)
    return kind, value, key_for(_hidden_from_equality(value), depth + 1)


def _hidden_from_equality(value: Any) -> object:
    if isinstance(value, _COMPARED_BY_REPR):
        return repr(value)
    if isinstance(value, tuple):
        return tuple(value)
    if dataclasses.is_dataclass(value) and type(value).__eq__ is not object.__eq__:
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    return None


def size_of(key: object) -> int:
    """About how many bytes a key takes. What its other objects refer to is not counted."""
    size, parts = 0, [key]
    for part in parts:
        if type(part) is tuple or type(part) is frozenset:
            parts += part
        size += 0 if isinstance(part, type) else part.__sizeof__()
    return size
