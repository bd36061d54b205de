"""Telling a service's workers from the other processes that have a copy of its breakers.

A master has started children, and has made no call since. A helper, such as a process in a pool,
has made no call, and its parent is a worker. The circuits of both mean nothing.
"""

import os
import socket
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from tripwatch._descriptors import close_if_open, high_socket
from tripwatch.breaker.circuit import live_circuits
from tripwatch.control import sockets


def count_calls() -> int:
    return sum(circuit.calls[0] for circuit in live_circuits())


class ProcessTree:
    """Each child keeps a request open to its parent, which replies if it is itself a worker."""

    def __init__(self) -> None:
        self._to_parent: socket.socket | None = None
        self._children: set[socket.socket] = set()
        self._calls_before_children: int | None = None

    def connect_to_parent(self, processes: Iterable[Path]) -> None:
        """The connection ends when this process does, or when it runs another program."""
        for process in processes:
            if sockets.pid_of(process) == os.getppid():
                with suppress(OSError):
                    self._to_parent = high_socket(sockets.send(process, "child"))

    def watch_child(self, connection: socket.socket) -> sockets.Message:
        if self._calls_before_children is None:
            self._calls_before_children = count_calls()
        self._children.add(connection)
        with suppress(OSError):
            connection.settimeout(None)
            connection.recv(1)
        self._children.discard(connection)
        return {}

    def reply_if_worker(self) -> None:
        if self._children and not self.is_master():
            for connection in self._children.copy():
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RD)  # This ends the wait in `watch_child`.

    def is_master(self) -> bool:
        return bool(self._children) and count_calls() == self._calls_before_children

    def is_worker(self) -> bool:
        with suppress(OSError):
            if self._to_parent and self._to_parent.recv(1, socket.MSG_PEEK) and not count_calls():
                return False
        return not self.is_master()

    def close(self) -> None:
        close_if_open(self._to_parent)
