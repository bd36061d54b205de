"""A handler for SIGTERM that works below Python, and writes to a pipe.

One from `signal.signal` will not do. An application that finds one may call it, or install none of
its own, and it never runs while the main thread is in C code. So this one is `faulthandler`'s. To
the application, SIGTERM still has its default action, and any handler that it installs simply
replaces ours.
"""

import faulthandler
import os
import struct
from ctypes import CDLL, PYFUNCTYPE, c_char, c_int, c_void_p, pythonapi
from signal import SIGTERM
from typing import Any

# The handler and the flags in Linux's `struct sigaction`, on these machines.
_SIGACTION, _MACHINES = struct.Struct("P128xi"), ("x86_64", "aarch64")
_SA_NODEFER = 0x40000000

# Unlike the `signal` module, these work on any thread and see handlers written in C.
_get_handler = PYFUNCTYPE(c_void_p, c_int)(("PyOS_getsig", pythonapi))
_set_handler = PYFUNCTYPE(c_void_p, c_int, c_void_p)(("PyOS_setsig", pythonapi))


def has_default_action() -> bool:
    return _get_handler(SIGTERM) is None


def end_process() -> None:
    _set_handler(SIGTERM, None)
    os.kill(os.getpid(), SIGTERM)


class Handler:
    """`faulthandler` has room for one user of each signal, and the application comes first."""

    def __init__(self) -> None:
        self._register, faulthandler.register = faulthandler.register, self._register_theirs
        self._unregister, faulthandler.unregister = faulthandler.unregister, self._unregister_theirs
        self._libc, self._buffer = CDLL(None), (c_char * 256)()
        self._is_installed = self._is_given_up = False

    def write_to(self, descriptor: int) -> None:
        """Have each SIGTERM write there, unless the application has a handler of its own."""
        is_new = not self._is_installed
        if is_new:
            if self._is_given_up or not has_default_action():
                return
            # C code that holds the GIL would keep our threads from running. So the next handler is
            # `alarm`, which is given SIGTERM's number and ends the process 15 seconds later.
            _set_handler(SIGTERM, self._libc.alarm)
        self._register(SIGTERM, descriptor, all_threads=False, chain=os.getpid() != 1)
        if is_new:
            self._address = _get_handler(SIGTERM)
            _set_handler(SIGTERM, self._address)  # This clears SA_NODEFER, for `has_run`.
            self._is_installed = True

    def uninstall(self) -> None:
        if self._is_installed:
            self._is_installed, current = False, _get_handler(SIGTERM)
            self._unregister(SIGTERM)
            _set_handler(SIGTERM, None if current == self._address else current)

    def give_up(self) -> None:
        """Uninstall it for good."""
        self._is_given_up = True
        self.uninstall()

    # Each time that it runs, `faulthandler` sets SA_NODEFER. That shows a signal for which it wrote
    # nothing: one that came while the pipe was closed, or on a thread that Python does not know.

    def has_run(self) -> bool:
        if not self._is_installed or os.uname().machine not in _MACHINES:
            return False
        self._libc.sigaction(SIGTERM, None, self._buffer)
        address, flags = _SIGACTION.unpack_from(self._buffer)
        return address == self._address and bool(flags & _SA_NODEFER)

    def forget_signal(self) -> None:
        if self.has_run():
            _set_handler(SIGTERM, self._address)

    # These stand in for `faulthandler`'s own functions.

    def _register_theirs(self, signum: int, *args: Any, **kwargs: Any) -> None:
        if signum == SIGTERM:
            self.give_up()
        self._register(signum, *args, **kwargs)

    def _unregister_theirs(self, signum: int, /) -> Any:
        return False if signum == SIGTERM and self._is_installed else self._unregister(signum)
