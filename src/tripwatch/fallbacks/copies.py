"""Keeping a result where its caller cannot change it.

Pickling is many times faster than `deepcopy`, and lets each part be looked at before it is
touched: copying an unread response would use it up. The bytes never leave this process.
"""

import pickle
from io import BytesIO
from types import FunctionType
from typing import Any

from tripwatch.breaker.statuses import is_http_failure
from tripwatch.fallbacks.target import is_lazy

_IMMUTABLE = frozenset({str, int, float, bool, bytes, type(None)})


class FailedResponse(Exception):
    """The result holds an HTTP response that is no good answer."""


class Frozen:
    """Raises for a value that cannot be copied."""

    __slots__ = ("_pickled", "_shared")

    def __init__(self, value: object) -> None:
        self._pickled: bytes | None = None
        self._shared = [value]
        if type(value) not in _IMMUTABLE:
            pickler = _Pickler(file := BytesIO(), pickle.HIGHEST_PROTOCOL)
            self._shared = pickler.shared = []
            pickler.dump(value)
            self._pickled = file.getvalue()

    def copy(self) -> Any:
        if self._pickled is None:
            return self._shared[0]
        unpickler = _Unpickler(BytesIO(self._pickled))
        unpickler.shared = self._shared
        return unpickler.load()


class _Shared:
    """Stands in the pickle for an object that is kept by reference."""


class _Pickler(pickle.Pickler):
    shared: list[object]

    def reducer_override(self, part: Any) -> Any:
        kind: type = type(part)
        # By reference, since a class made inside a function cannot be found by its name.
        if isinstance(part, type | FunctionType) or kind is object:
            if part is _Shared:
                return NotImplemented
            self.shared.append(part)
            return _Shared, (len(self.shared) - 1,)
        if is_lazy(kind):
            raise TypeError(f"a {kind.__name__} can be read only once")
        if hasattr(kind, "raise_for_status") and hasattr(part, "status_code"):
            if is_http_failure(part.status_code):
                raise FailedResponse
            # The one place where httpx and requests both show it without reading the body.
            if not isinstance(getattr(part, "_content", None), bytes):
                raise TypeError("the response has not been read")
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    shared: list[object]

    def find_class(self, module: str, name: str, /) -> Any:
        if (module, name) == (__name__, _Shared.__name__):
            return self.shared.__getitem__
        return super().find_class(module, name)
