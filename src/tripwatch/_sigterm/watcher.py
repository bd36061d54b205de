"""The thread that waits for SIGTERM, flushes, and then lets the signal end the process."""

import os
import signal
import threading
import time
from collections.abc import Callable
from signal import SIGTERM

from tripwatch._descriptors import DAEMON_PAUSE, Pipe
from tripwatch._exit import on_exit
from tripwatch._fork import on_fork, reset_after_fork, unless_subprocess
from tripwatch._sigterm.handler import Handler, end_process, has_default_action
from tripwatch._threads import start_thread

GRACE_SECONDS = 60
"""A container's first process ignores SIGTERM, so it flushes each second until it is killed."""


class Watcher:
    """There is one to a process, and a forked child goes on with its parent's."""

    def __init__(self, flush: Callable[[], None]) -> None:
        self._flush = flush
        # uvicorn drains its requests, restores the default action, and raises the signal again.
        self._raise_signal, signal.raise_signal = signal.raise_signal, self._flush_and_raise
        if not has_default_action():
            return
        self._handler = Handler()
        self._masks: dict[int, set[int | signal.Signals]] = {}
        self._pipe: Pipe | None = None
        self._open_pipe()
        self._start()
        reset_after_fork(self)
        block, unblock = unless_subprocess(self._block), unless_subprocess(self._unblock)
        on_fork(self._start, before=block, after_in_parent=unblock)
        on_exit(self._stop, last=True)

    def _open_pipe(self) -> None:
        # The old one is not closed. A daemon may have done so, and used its numbers again.
        try:
            self._pipe = Pipe()
        except OSError:  # There is no descriptor to spare, so no signal could wake the thread.
            self._pipe = None
            self._handler.uninstall()
        else:
            self._handler.write_to(self._pipe.writer)

    def _start(self) -> None:
        start_thread(self._watch, os.getpid())

    def _watch(self, pid: int) -> None:
        # Under gevent a forked child inherits this thread, so `pid` is checked after each wait.
        while self._wait_for_signal(pid):
            for _ in range(GRACE_SECONDS):
                self._flush()
                if os.getpid() != pid:
                    return
                if pid != 1:
                    end_process()
                time.sleep(1.0)
            if self._pipe is not None and self._pipe.has_data():
                os.read(self._pipe.reader, 2**16)

    def _wait_for_signal(self, pid: int) -> bool:
        while os.getpid() == pid:
            if self._is_signalled(timeout=1.0):
                return os.getpid() == pid
            if self._pipe is None or not self._pipe.is_open():
                time.sleep(DAEMON_PAUSE)
                if os.getpid() == pid:
                    self._open_pipe()
        return False

    def _is_signalled(self, timeout: float) -> bool:
        return self._handler.has_run() or (self._pipe is not None and self._pipe.has_data(timeout))

    def _stop(self) -> None:
        """No thread runs while the interpreter shuts down, so SIGTERM gets its default back."""
        has_run = self._handler.has_run()
        self._handler.give_up()
        if (has_run or self._is_signalled(timeout=0)) and os.getpid() != 1:
            end_process()

    def _flush_and_raise(self, number: int, /) -> None:
        if number == SIGTERM and has_default_action():
            self._flush()
        self._raise_signal(number)

    # SIGTERM is blocked during a fork. Until the child has its own pipe, it would end the parent.

    def _block(self) -> None:
        self._masks[threading.get_ident()] = signal.pthread_sigmask(signal.SIG_BLOCK, [SIGTERM])

    def _unblock(self) -> None:
        if SIGTERM not in self._masks.pop(threading.get_ident(), [SIGTERM]):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [SIGTERM])

    def after_fork(self) -> None:
        try:
            self._handler.forget_signal()  # It was meant for the parent.
            self._open_pipe()
        finally:
            self._unblock()
