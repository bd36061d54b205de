"""Keeping a value where its callers cannot change it.

Pickling is many times faster than `deepcopy`, gives the value's size, and lets each part be
looked at before it is touched. The bytes are never stored or sent by themselves.
"""

import pickle
from collections.abc import Callable
from io import BytesIO
from sys import getsizeof
from types import FunctionType
from typing import Any

_IMMUTABLE = frozenset({str, int, float, bool, bytes, type(None)})


class StoredCopy:
    """Gives copies of `value`, or raises now if it cannot be copied.

    `is_shared` is asked about each part that is not a plain value or container. It says whether
    all copies use that very object, and may raise to refuse the value. `reduce` may then say how
    to copy the part, as pickle's `reducer_override` does.
    """

    __slots__ = ("_pickled", "_shared", "size")

    def __init__(
        self,
        value: object,
        is_shared: Callable[[Any], bool],
        reduce: Callable[[Any], Any] = lambda _: NotImplemented,
    ) -> None:
        self._pickled, self._shared = b"", [value]
        if type(value) not in _IMMUTABLE:
            pickler = _Pickler(file := BytesIO(), pickle.HIGHEST_PROTOCOL)
            self._shared = pickler.shared = []
            pickler.is_shared, pickler.reduce = is_shared, reduce
            pickler.dump(value)
            self._pickled = file.getvalue()
        self.size = len(self._pickled) or getsizeof(value)

    def copy(self) -> Any:
        if not self._pickled:
            return self._shared[0]
        unpickler = _Unpickler(BytesIO(self._pickled))
        unpickler.shared = self._shared
        return unpickler.load()


class _Shared:
    """Stands in the pickle for an object that is kept by reference."""


class _Pickler(pickle.Pickler):
    shared: list[object]
    is_shared: Callable[[Any], bool]
    reduce: Callable[[Any], Any]

    def reducer_override(self, part: Any) -> Any:
        if part is _Shared:
            return NotImplemented
        # A class or a function that was made inside a function cannot be found by its name.
        if isinstance(part, type | FunctionType) or type(part) is object or self.is_shared(part):
            self.shared.append(part)
            return _Shared, (len(self.shared) - 1,)
        return self.reduce(part)


class _Unpickler(pickle.Unpickler):
    shared: list[object]

    def find_class(self, module: str, name: str, /) -> Any:
        if (module, name) == (__name__, _Shared.__name__):
            return self.shared.__getitem__
        return super().find_class(module, name)
