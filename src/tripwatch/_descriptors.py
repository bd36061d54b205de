"""File descriptors that our threads keep using, even if the application closes them all.

A program does that to become a daemon, and its next files get the lowest free numbers.
"""

import os
import select
import socket
from contextlib import suppress
from typing import IO

DAEMON_PAUSE = 1.0
"""How long to wait before replacing a closed descriptor. A daemon must first get 0, 1 and 2."""

_last_number = 0
_pipes: list["Pipe"] = []
"""One for each generation. They are never used, except to see whether they are still open."""


def with_high_number(descriptor: int) -> int:
    """Move a descriptor to a number that the application's files will not soon get.

    Numbers are given in turn, since an owner may yet close its own, not knowing that it is gone.
    """
    global _last_number
    import fcntl  # Windows has none.

    limit = min(os.sysconf("SC_OPEN_MAX"), 4096)
    lowest = max(limit * 3 // 4, (_last_number + 1) % limit)
    try:
        _last_number = moved = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, lowest)
    except OSError:  # Every high number is taken.
        return descriptor
    os.close(descriptor)
    return moved


def high_socket(original: socket.socket) -> socket.socket:
    """The same socket, not blocking, under a high number. The original is used up."""
    moved = socket.socket(fileno=with_high_number(original.detach()))
    moved.setblocking(False)
    return moved


def close_if_open(file: socket.socket | IO[str] | None) -> None:
    if file is not None:
        with suppress(OSError):  # A daemon has closed it already.
            file.close()


def generation() -> int:
    """A number that grows each time that the program is found to have closed its descriptors."""
    if os.name != "posix":
        return 0
    if not _pipes or not _pipes[-1].is_open():
        _pipes.append(Pipe())
    return len(_pipes)


def wait_to_read(descriptor: int, seconds: float | None) -> int:
    """The `select.POLL` flags, or 0 after `seconds`. Unlike epoll, it opens no descriptor."""
    poll = select.poll()  # It is looked up now, since gevent may have patched the module.
    poll.register(descriptor, select.POLLIN)
    return sum(flags for _, flags in poll.poll(None if seconds is None else seconds * 1000))


class Pipe:
    """A pipe that knows when the application has closed it. Writing to it never blocks."""

    def __init__(self) -> None:
        self.reader, self.writer = map(with_high_number, os.pipe())
        os.set_blocking(self.writer, False)
        self._identity = self._identify()

    def _identify(self) -> list[int]:
        return [os.fstat(end).st_ino for end in (self.reader, self.writer)]

    def is_open(self) -> bool:
        """False also if the application's own files have since got the same numbers."""
        with suppress(OSError):
            return self._identify() == self._identity
        return False

    def has_data(self, timeout: float = 0.0) -> bool:
        is_readable = self.is_open() and wait_to_read(self.reader, timeout) & select.POLLIN
        return bool(is_readable) and self.is_open()
