"""The one place that hears of forks. A child has none of its parent's other threads, so a lock
that one of them held would stay taken for ever.
"""

import os
import threading
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar
from weakref import WeakSet

T = TypeVar("T")


class Resettable(Protocol):
    def after_fork(self) -> None: ...


_resettable: WeakSet[Resettable] = WeakSet()


def reset_after_fork(thing: Resettable) -> None:
    """Call `thing.after_fork()` in each child, for as long as it lives."""
    _resettable.add(thing)


def on_fork(in_child: Callable[[], object], **hooks: Callable[[], object]) -> None:
    """Call a function in each child, after all objects are reset. It may start threads.

    `hooks` are the other arguments of `os.register_at_fork`.
    """
    if hasattr(os, "register_at_fork"):  # Windows cannot fork.
        os.register_at_fork(after_in_child=in_child, **hooks)


class PerProcess(Generic[T]):
    """Holds a `value` from `make()`, which a forked child calls again."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        """Make the value anew."""
        self.value = self._make()


class ForkSafeLock(PerProcess["threading.RLock"]):
    """A re-entrant lock that a forked child finds free. Use it as `with lock.value:`."""

    def __init__(self) -> None:
        super().__init__(threading.RLock)


def _reset_all() -> None:
    for thing in list(_resettable):
        thing.after_fork()


on_fork(_reset_all)
