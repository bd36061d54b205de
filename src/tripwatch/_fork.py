"""Starting afresh in a forked child, where the parent's other threads and their locks are gone."""

import os
import threading
from collections.abc import Callable
from typing import Protocol
from weakref import WeakSet


class ForkAware(Protocol):
    def after_fork(self) -> None: ...


_aware: WeakSet[ForkAware] = WeakSet()


def on_fork(action: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):  # Windows cannot fork.
        os.register_at_fork(after_in_child=action)


def tell_of_forks(thing: ForkAware) -> None:
    """Call `thing.after_fork()` in each child, for as long as it lives."""
    _aware.add(thing)


def _tell_all() -> None:
    for thing in list(_aware):
        thing.after_fork()


on_fork(_tell_all)


class SharedLock:
    """A re-entrant lock that a forked child finds free."""

    def __init__(self) -> None:
        self.after_fork()
        tell_of_forks(self)

    def after_fork(self) -> None:
        self.lock = threading.RLock()
