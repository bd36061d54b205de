"""The one place that handles forks. A child has none of its parent's other threads, so a lock
that one of them held would stay taken for ever.
"""

import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, Protocol, TypeVar
from weakref import WeakSet

T = TypeVar("T")

_SUBPROCESS_MODULES = "subprocess", "gevent.subprocess"


class Resettable(Protocol):
    def after_fork(self) -> None: ...


_resettable: WeakSet[Resettable] = WeakSet()


def reset_after_fork(thing: Resettable) -> None:
    """Call `thing.after_fork()` in each child, for as long as it lives."""
    _resettable.add(thing)


def on_fork(in_child: Callable[[], object], **hooks: Callable[[], object]) -> None:
    """Call a function in each child, after all objects are reset. It may start threads.

    It is not called in a child of `subprocess`. `hooks` are the other arguments of
    `os.register_at_fork`.
    """
    if hasattr(os, "register_at_fork"):  # Windows cannot fork.
        os.register_at_fork(after_in_child=unless_subprocess(in_child), **hooks)


@contextmanager
def guarding_sdk_hooks() -> Iterator[None]:
    """OpenTelemetry's fork hooks from this block do not run in a child of `subprocess`."""
    if not hasattr(os, "register_at_fork"):
        yield
        return
    original = os.register_at_fork

    def register(**hooks: Callable[[], object]) -> None:
        in_child = hooks.get("after_in_child")
        if in_child and str(getattr(in_child, "__module__", "")).startswith("opentelemetry."):
            hooks["after_in_child"] = unless_subprocess(in_child)
        original(**hooks)

    os.register_at_fork = register  # type: ignore[assignment]
    try:
        yield
    finally:
        os.register_at_fork = original


def unless_subprocess(hook: Callable[[], object]) -> Callable[[], object]:
    """A child of `subprocess` is about to run another program, so it needs no threads.

    Under gevent they would do harm. A hook that waits for one lets the application's greenlets run
    in the child, where they use the parent's connections.
    """

    def guarded() -> None:
        caller = sys._getframe().f_back
        while caller and caller.f_globals.get("__name__") == "gevent.os":
            caller = caller.f_back
        if not caller or caller.f_globals.get("__name__") not in _SUBPROCESS_MODULES:
            hook()

    return guarded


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
        try:
            thing.after_fork()
        except Exception:  # The others still need their new locks.
            traceback.print_exc()


on_fork(_reset_all)
