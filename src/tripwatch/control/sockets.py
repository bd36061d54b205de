"""One Unix socket for each process. A connection carries one line of JSON each way.

A reply may begin with spaces, which show that the process is still at work on it.
"""

import json
import os
import secrets
import selectors
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeAlias

from tripwatch._descriptors import high_socket, wait_to_read
from tripwatch._fork import reset_after_fork
from tripwatch._threads import start_thread

TIMEOUT = 0.9
"""How long a process may be silent before it counts as hung. A command asks twice."""
LARGEST_REQUEST = 4096
LARGEST_REPLY = 32 * 2**20

Message: TypeAlias = dict[str, Any]


class Reply:
    """From a process that is alive."""

    def __init__(self, process: Path) -> None:
        self.process = process
        self.message: Message | None = None
        """None if it gave no usable answer in time."""
        self.attached: socket.socket | None = None
        self.data = bytearray()

    def receive(self, connection: socket.socket) -> bool:
        """Read what has come, and say whether that is all."""
        try:
            chunk, descriptors, _, _ = socket.recv_fds(connection, 2**18, 1)
        except ConnectionError:
            return True
        for descriptor in descriptors:
            self.attached = socket.socket(fileno=descriptor)
            self.attached.set_inheritable(False)
        self.data += chunk
        if is_whole := b"\n" in chunk:
            self.message = _decode(self.data)
        return is_whole or not chunk or len(self.data) > LARGEST_REPLY


def processes_in(folder: Path) -> list[Path]:
    return sorted(each for each in folder.glob("*-*.sock") if each.name.split("-")[0].isdecimal())


def pid_of(process: Path) -> int:
    return int(process.name.partition("-")[0])


def listen(folder: Path) -> tuple[socket.socket, Path]:
    # Containers that share the folder can have the same process ids.
    path = folder / f"{os.getpid()}-{secrets.token_hex(3)}.sock"
    # A socket that does not listen yet would be taken for a dead one, so it gets its name last.
    draft = path.with_suffix(".new")
    with _address(draft) as address:
        listener = socket.create_server(address, family=socket.AF_UNIX)
    draft.rename(path)
    return high_socket(listener), path


class _Accepted:
    """A connection to answer. A forked child closes it, or under gevent it would answer too."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        reset_after_fork(self)

    def answer(self, handle: Callable[[socket.socket], object]) -> None:
        # A client that hangs up, stalls or talks nonsense is no fault of the service's.
        with suppress(Exception), self._connection:
            handle(self._connection)

    def after_fork(self) -> None:
        # `close` would wait for the files that were made from it.
        if self._connection.fileno() != -1:
            with suppress(OSError):
                os.close(self._connection.detach())


def accept_one(listener: socket.socket, handle: Callable[[socket.socket], object]) -> None:
    """Wait up to a second for a connection, and handle it on a thread of its own."""
    if not wait_to_read(listener.fileno(), 1.0):
        return
    listener.setblocking(False)
    with suppress(BlockingIOError, ConnectionError):  # Another process took it, or it is gone.
        connection, _ = listener.accept()
        start_thread(_Accepted(high_socket(connection)).answer, handle)


def read_question(connection: socket.socket) -> str:
    connection.settimeout(TIMEOUT)
    with connection.makefile("rb") as stream:
        return str((_decode(stream.readline(LARGEST_REQUEST)) or {}).get("ask"))


def send_reply(connection: socket.socket, reply: Message) -> None:
    connection.sendall(_encode(reply))


def attach(connection: socket.socket, attached: socket.socket) -> None:
    """Send a socket ahead of the reply."""
    socket.send_fds(connection, [b" "], [attached.fileno()])


def send(process: Path, question: str) -> socket.socket:
    """It never waits. The caller closes the connection."""
    with ExitStack() as on_error, _address(process) as address:
        connection = on_error.enter_context(socket.socket(socket.AF_UNIX))
        connection.setblocking(False)
        connection.connect(address)
        connection.send(_encode({"ask": question}))
        on_error.pop_all()
    return connection


def ping_and_prune(processes: Iterable[Path], question: str = "") -> list[Path]:
    """Send to all, and wait for none."""
    return [reply.process for reply in ask(processes, question, timeout=0)]


def ask(processes: Iterable[Path], question: str, timeout: float = TIMEOUT) -> Iterator[Reply]:
    """Send to all at once, and yield the replies as they come, until all are silent for `timeout`.

    The sockets of dead processes are cleared away.
    """
    pid = os.getpid()
    with selectors.DefaultSelector() as selector, ExitStack() as connections:
        for process in processes:
            try:
                connection = connections.enter_context(send(process, question))
            except (ConnectionRefusedError, FileNotFoundError):
                process.unlink(missing_ok=True)
            except (BlockingIOError, ConnectionError):  # A stopped process's queue fills up.
                yield Reply(process)
            else:
                selector.register(connection, selectors.EVENT_READ, (Reply(process), connection))
        # Under gevent a forked child inherits this loop, and must leave the replies to its parent.
        while selector.get_map() and (ready := selector.select(timeout)) and os.getpid() == pid:
            for reply, connection in (key.data for key, _ in ready):
                if reply.receive(connection):
                    selector.unregister(connection)
                    if reply.data.strip():  # Or the process ended without a word.
                        yield reply
        yield from [key.data[0] for key in selector.get_map().values()]


def _encode(message: Message) -> bytes:
    return json.dumps(message).encode() + b"\n"


def _decode(line: bytes | bytearray) -> Message | None:
    with suppress(ValueError, RecursionError):
        if isinstance(message := json.loads(line), dict) and "error" not in message:
            return message
    return None


@contextmanager
def _address(path: Path) -> Iterator[str]:
    """A socket's address holds about 100 bytes. Linux has a short name for any open folder."""
    if len(bytes(path)) < 100:
        yield str(path)
        return
    descriptor = os.open(path.parent, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{descriptor}/{path.name}"
    finally:
        os.close(descriptor)
