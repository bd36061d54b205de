"""The one place that handles a process's end, which differs from one kind of worker to another."""

import atexit
import multiprocessing.util
import sys
from collections.abc import Callable

from tripwatch._fork import on_fork

_hooks: list[Callable[[], object]] = []


def on_exit(hook: Callable[[], object], *, last: bool = False) -> None:
    """Call a function once when this process or a forked child ends. The latest goes first."""
    _hooks.insert(0 if last else len(_hooks), hook)
    # Registered again, to run before the hooks that libraries have added in the meantime.
    atexit.unregister(_run_hooks)
    atexit.register(_run_hooks)


def _run_hooks(**ignored: object) -> None:
    while _hooks:
        _hooks.pop()()


# The workers of multiprocessing and of Celery end with os._exit, which skips atexit.


def _register_with_multiprocessing(ignored: object = None) -> None:
    multiprocessing.util.Finalize(None, _run_hooks, exitpriority=-100)


def _register_with_celery() -> None:
    if signals := sys.modules.get("celery.signals"):
        signals.worker_process_shutdown.connect(_run_hooks)


multiprocessing.util.register_after_fork(_run_hooks, _register_with_multiprocessing)
if multiprocessing.parent_process() is not None:
    _register_with_multiprocessing()
on_fork(_register_with_celery)
_register_with_celery()
