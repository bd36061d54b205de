"""Flushing before an unhandled SIGTERM ends the process, which runs no exit hook.

A handler from `signal.signal` will not do. An application that finds one may call it, or install
none of its own, and it never runs while the main thread is in C code. So `faulthandler`, which
works below Python, wakes a thread through a pipe. To the application, SIGTERM still has its
default action, and any handler that it installs simply replaces ours.
"""

import faulthandler
import os
import select
import signal
import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from signal import SIGTERM
from typing import Any

from tripwatch._descriptors import wait_to_read, with_high_number
from tripwatch._exit import on_exit
from tripwatch._fork import on_fork, reset_after_fork, unless_subprocess
from tripwatch._threads import start_thread

GRACE_SECONDS = 60
"""A container's first process ignores SIGTERM, so it flushes each second until it is killed."""

# The handler and the flags in Linux's `struct sigaction`, on these machines.
_SIGACTION, _MACHINES = struct.Struct("P128xi"), ("x86_64", "aarch64")
_SA_NODEFER = 0x40000000

_flushes: list[tuple[Callable[[], object], float]] = []


def on_sigterm(flush: Callable[[], object], timeout: float) -> None:
    """Give a function `timeout` seconds, on its own thread, before SIGTERM ends the process."""
    _flushes.append((flush, timeout))
    if os.name == "posix":
        with suppress(ImportError, AttributeError):  # Python can be built without ctypes.
            _watcher()


def _flush_all() -> None:
    def run(flush: Callable[[], object], finished: threading.Event) -> None:
        with suppress(Exception):
            flush()
        finished.set()

    began, events = time.monotonic(), [threading.Event() for _ in _flushes]
    for (flush, _), finished in zip(_flushes, events, strict=False):
        start_thread(run, flush, finished)
    for (_, timeout), finished in zip(_flushes, events, strict=False):
        finished.wait(max(0.0, began + timeout - time.monotonic()))


class _Watcher:
    def __init__(self) -> None:
        from ctypes import CDLL, PYFUNCTYPE, c_char, c_int, c_void_p, pythonapi

        # Unlike the `signal` module, these work on any thread and see handlers written in C.
        self._get_handler = PYFUNCTYPE(c_void_p, c_int)(("PyOS_getsig", pythonapi))
        self._set_handler = PYFUNCTYPE(c_void_p, c_int, c_void_p)(("PyOS_setsig", pythonapi))
        # uvicorn drains its requests, restores the default action, and raises the signal again.
        self._raise_signal, signal.raise_signal = signal.raise_signal, self._flush_and_raise
        if self._get_handler(SIGTERM) is not None:
            return
        self._register, faulthandler.register = faulthandler.register, self._release_and_register
        self._unregister, faulthandler.unregister = faulthandler.unregister, self._unregister_theirs
        self._masks: dict[int, set[int | signal.Signals]] = {}
        self._libc, self._buffer = CDLL(None), (c_char * 256)()
        self._is_installed = self._was_taken = False
        self._install()
        self._start()
        reset_after_fork(self)
        block, unblock = unless_subprocess(self._block), unless_subprocess(self._unblock)
        on_fork(self._start, before=block, after_in_parent=unblock)
        on_exit(self._stop, last=True)

    def _install(self) -> None:
        """Open a pipe for this process, and take SIGTERM if it has its default action."""
        self._inodes: list[int] = []
        self._reader, self._writer = map(with_high_number, os.pipe())
        self._inodes = self._find_inodes()
        os.set_blocking(self._writer, False)
        register = partial(
            self._register, SIGTERM, self._writer, all_threads=False, chain=os.getpid() != 1
        )
        if self._is_installed:
            register()
        elif self._get_handler(SIGTERM) is None and not self._was_taken:
            # C code that holds the GIL would keep the thread from running. So the next handler is
            # `alarm`, which is given SIGTERM's number and ends the process 15 seconds later.
            self._set_handler(SIGTERM, self._libc.alarm)
            register()
            self._is_installed, self._handler = True, self._get_handler(SIGTERM)
            # This clears SA_NODEFER. `faulthandler` sets it again, which shows that it has run.
            self._set_handler(SIGTERM, self._handler)

    def _release_and_register(self, signum: int, *args: Any, **kwargs: Any) -> None:
        """`faulthandler` has room for one user of each signal, and the application comes first."""
        if signum == SIGTERM:
            self._was_taken = True
            self._release()
        self._register(signum, *args, **kwargs)

    def _unregister_theirs(self, signum: int, /) -> Any:
        return False if signum == SIGTERM and self._is_installed else self._unregister(signum)

    def _release(self) -> None:
        if self._is_installed:
            self._is_installed, current = False, self._get_handler(SIGTERM)
            self._unregister(SIGTERM)
            self._set_handler(SIGTERM, None if current == self._handler else current)

    def _stop(self) -> None:
        """No thread runs while the interpreter shuts down, so SIGTERM gets its default back."""
        self._release()
        self._end_if_signalled()

    def _flush_and_raise(self, number: int, /) -> None:
        if number == SIGTERM and self._get_handler(SIGTERM) is None:
            _flush_all()
        self._raise_signal(number)

    def _start(self) -> None:
        start_thread(self._watch, os.getpid())

    def _watch(self, pid: int) -> None:
        while self._wait_for_signal(pid):
            for _ in range(GRACE_SECONDS):
                _flush_all()
                self._end_if_signalled()
                time.sleep(1.0)
            os.read(self._reader, 2**16)
        if os.getpid() == pid:
            self._release()  # With no pipe, no signal could wake this thread.

    def _wait_for_signal(self, pid: int) -> bool:
        # Under gevent, a forked child inherits this thread.
        while os.getpid() == pid and self._has_pipe():
            if self._is_signalled(timeout=1.0):
                return os.getpid() == pid
            if self._has_missed_signal():
                os.write(self._writer, b"!")
        return False

    def _has_pipe(self) -> bool:
        """A daemon closes every descriptor, and its own files may then get the same numbers."""
        with suppress(OSError):
            return self._inodes == self._find_inodes()
        return False

    def _find_inodes(self) -> list[int]:
        return [os.fstat(end).st_ino for end in (self._reader, self._writer)]

    def _is_signalled(self, timeout: float) -> bool:
        return bool(wait_to_read(self._reader, timeout) & select.POLLIN) and self._has_pipe()

    def _has_missed_signal(self) -> bool:
        """`faulthandler` writes nothing on a thread that is just starting, or is not Python's."""
        if not signal.getitimer(signal.ITIMER_REAL)[0] or os.uname().machine not in _MACHINES:
            return False
        self._libc.sigaction(SIGTERM, None, self._buffer)
        handler, flags = _SIGACTION.unpack_from(self._buffer)
        return self._is_installed and handler == self._handler and bool(flags & _SA_NODEFER)

    def _end_if_signalled(self) -> None:
        if os.getpid() != 1 and self._is_signalled(timeout=0):
            self._set_handler(SIGTERM, None)
            os.kill(os.getpid(), SIGTERM)

    # SIGTERM is blocked during a fork. Until the child has its own pipe, it would end the parent.

    def _block(self) -> None:
        self._masks[threading.get_ident()] = signal.pthread_sigmask(signal.SIG_BLOCK, [SIGTERM])

    def _unblock(self) -> None:
        if SIGTERM not in self._masks.pop(threading.get_ident(), [SIGTERM]):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [SIGTERM])

    def after_fork(self) -> None:
        # The old pipe stays open. A daemon may have closed it, and used its numbers again.
        try:
            self._install()
        except OSError:  # It has no descriptor to spare.
            self._release()
        finally:
            self._unblock()


_watcher = cache(_Watcher)
