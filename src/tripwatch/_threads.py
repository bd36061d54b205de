"""Background threads that work with gevent, whether it patches before or after they start."""

import _thread
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from tripwatch._fork import on_fork


class Thread(threading.Thread):
    """One that outlives the patching gets a new id, and would end with a traceback."""

    def _delete(self) -> None:
        with suppress(KeyError):
            super()._delete()  # type: ignore[misc]


def start_thread(function: Callable[..., object], *args: object, native: bool = False) -> None:
    """It does not hold up the exit. Under gevent it is a greenlet, unless it is `native`.

    Unlike `Thread.start`, it cannot wait for ever when the patching comes in the middle of it.
    A forked child goes on running its parent's greenlets, so a loop must check `os.getpid()`.
    """
    if native and (monkey := sys.modules.get("gevent.monkey")):
        monkey.get_original("_thread", "start_new_thread")(function, args)
    else:
        _thread.start_new_thread(function, args)


def _prepare_gevent() -> None:
    """gevent does this after the fork hooks, and then loses the name lookups that they began."""
    if "gevent.monkey" in sys.modules:
        sys.modules["gevent"].reinit()


on_fork(_prepare_gevent)
