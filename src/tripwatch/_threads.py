"""Background threads that work with gevent, whether it patches before or after they start."""

import _thread
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tripwatch._fork import on_fork

_native_threads: set[object] = set()
"""A token for each native thread that was started under gevent and has not ended."""


def start_thread(function: Callable[..., object], *args: object, native: bool = False) -> None:
    """It does not hold up the exit. Under gevent it is a greenlet, unless it is `native`.

    Unlike `Thread.start`, it cannot wait for ever when the patching comes in the middle of it.
    A forked child goes on running its parent's greenlets, so a loop must check `os.getpid()`.
    """
    if not native or "gevent.monkey" not in sys.modules:
        _thread.start_new_thread(function, args)
        return

    def run() -> None:
        try:
            function(*args)
        finally:
            _native_threads.discard(token)

    _native_threads.add(token := object())
    unpatched("_thread", "start_new_thread")(run, ())


def join_native_threads(timeout: float) -> None:
    """A thread with greenlets of its own corrupts the heap if it ends as the interpreter does."""
    sleep, deadline = unpatched("time", "sleep"), time.monotonic() + timeout
    is_any_left = bool(_native_threads)
    while is_any_left and time.monotonic() < deadline:
        is_any_left = bool(_native_threads)
        sleep(0.05)  # The last of these lets a thread free its greenlets.


def unpatched(module: str, name: str) -> Any:
    """A function of the standard library as it was before gevent replaced it."""
    monkey = sys.modules.get("gevent.monkey")
    return monkey.get_original(module, name) if monkey else getattr(sys.modules[module], name)


def cpu_time_of(native_id: int) -> float:
    """The seconds of CPU that a thread has used, or where that is not known, the whole process."""
    if sys.platform == "linux":
        # This is Linux's number for a thread's clock. `time.pthread_getcpuclockid` would give it
        # too, but crashes on the id of a greenlet or of a thread that has ended.
        with suppress(OSError):
            return time.clock_gettime(~native_id << 3 | 6)
    return time.process_time()


def _prepare_gevent() -> None:
    """Get gevent ready for threads that start before it patches a forked worker."""
    if "gevent.monkey" in sys.modules:
        gevent = sys.modules["gevent"]
        # gevent does this after the fork hooks, and then loses the name lookups that they began.
        gevent.reinit()
        # Each thread makes a hub, which imports what these name. Once the import lock is patched,
        # waiting for it needs a hub, so two threads that import at once would deadlock.
        _ = gevent.config.loop, gevent.config.format_context


on_fork(_native_threads.clear)
on_fork(_prepare_gevent)
