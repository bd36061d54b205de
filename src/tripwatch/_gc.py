"""The one place that knows when the garbage collector is running our code.

The collector finalises an abandoned call at any line of any thread. It may have interrupted the
SDK or a logger that holds a lock, or `ContextVar.set`, which on Python 3.11 crashes the
interpreter if its context changes meanwhile. So such work is skipped or postponed.
"""

import gc
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context, copy_context
from functools import partial, wraps
from threading import get_ident
from typing import ParamSpec, TypeVar

from tripwatch._fork import on_fork

P = ParamSpec("P")
R = TypeVar("R")

# Both lists are nearly always empty, so a fast path can test them before it calls a function.
collecting: list[int] = []
"""The collector's thread, while it runs."""
postponed: list[Callable[[], object]] = []


def is_finalising() -> bool:
    return get_ident() in collecting


def skipped_in_gc(function: Callable[P, R]) -> Callable[P, R | None]:
    """Make a function do nothing when the collector calls it."""

    @wraps(function)
    def unless_finalising(*args: P.args, **kwargs: P.kwargs) -> R | None:
        return None if collecting and is_finalising() else function(*args, **kwargs)

    return unless_finalising


def run_outside_gc(action: Callable[..., object], *args: object) -> None:
    """Call `action(*args)` now, or if the garbage collector is running, at a breaker's next use.

    Use it in `__del__` for work that takes a lock or ends a span. The action must not raise.
    """
    if is_finalising():
        postponed.append(partial(Context().run, action, *args))
    else:
        action(*args)


@skipped_in_gc
def run_postponed() -> None:
    with suppress(IndexError):
        while True:
            postponed.pop(0)()


def own_context() -> Context:
    """A copy of the context, or an empty one if the collector interrupted another request."""
    return Context() if is_finalising() else copy_context()


# What it needs is bound early, since it is still called while the interpreter exits.
def _track(
    phase: str, info: object, threads: list[int] = collecting, me: Callable[[], int] = get_ident
) -> None:
    threads[:] = [me()] if phase == "start" else ()


gc.callbacks.append(_track)
on_fork(postponed.clear)
