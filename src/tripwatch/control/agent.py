"""A process's side of local control: it answers on its socket, and applies the overrides."""

import errno
import logging
import os
import socket
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from tripwatch._descriptors import DAEMON_PAUSE, close_if_open
from tripwatch._exit import on_exit
from tripwatch._fork import ForkSafeLock, on_fork, unless_subprocess
from tripwatch._threads import join_native_threads, start_thread
from tripwatch.breaker.circuit import live_circuits
from tripwatch.breaker.sharing import SharedCircuit, on_new_circuit
from tripwatch.control import sockets
from tripwatch.control.folder import service_folder
from tripwatch.control.override_file import read_overrides
from tripwatch.control.overrides import Override, OverrideTracker
from tripwatch.control.process_tree import ProcessTree
from tripwatch.control.reports import report_on
from tripwatch.control.sockets import Message
from tripwatch.telemetry import names
from tripwatch.telemetry.changes import TracedOrigin

STOP_TIMEOUT = 2.0

_ORIGIN = TracedOrigin("command")
_log = logging.getLogger(names.SCOPE)
_agents: list["Agent"] = []
_starting = ForkSafeLock()


def enable_control(service_name: str) -> None:
    """Let `tripwatch status`, `open`, `close` and `reset` reach this process with no Redis.

    It covers every breaker, made before or after, and every forked child. The process listens on
    a Unix socket in a folder that only its user can enter (`TRIPWATCH_RUN_DIR`). Where that
    cannot work, one warning is logged. `setup_telemetry` calls this. A second call does nothing.

    Args:
        service_name: The same in all the service's workers. `--service` takes it.
    """
    start_agent(service_name)


def check_service_name(name: str) -> None:
    if not isinstance(name, str) or not name.strip():
        raise ValueError(f"service_name={name!r}: give a name, such as 'checkout'")


def start_agent(service_name: str) -> "Agent":
    check_service_name(service_name)
    with _starting.value:
        if not _agents:
            _agents.append(Agent(service_name))
        return _agents[0]


def is_worker() -> bool:
    """False for a process that is known to be a server's master, or a worker's helper."""
    return all(agent.process_tree.is_worker() for agent in _agents)


class Agent:
    """There is one to a process. `handlers` answer the requests that come to its socket."""

    def __init__(self, service_name: str) -> None:
        self.service_name = service_name
        self.handlers: dict[str, Callable[[socket.socket], Message]] = {
            "status": lambda _: self._report(),
            "overrides": lambda _: self._reload_overrides(),
            "child": lambda connection: self.process_tree.watch_child(connection),
        }
        self.path: Path | None = None
        """This process's socket, or None if it could have none."""
        self._listener: socket.socket | None = None
        self.process_tree = ProcessTree()
        self._has_warned = False
        self._overrides: dict[str, Override] = {}
        # A plain dict, because a copy of it is atomic while other threads make breakers.
        self._appliers: dict[weakref.ref[Callable[[], None]], None] = {}
        on_new_circuit.append(self._track)
        for circuit in live_circuits():
            self._track(circuit)
        self._start()
        on_fork(self._start, after_in_parent=unless_subprocess(self._move_to_native_threads))
        on_exit(self.stop)

    # The socket

    def _start(self) -> None:
        self.process_tree.close()  # In a forked child it is the parent's.
        self.process_tree, self.path = ProcessTree(), None
        self._reloading = threading.Lock()
        self._uses_native_threads = False
        self._loops: list[Callable[[], None]] = []
        """What the threads repeat. They end when this list is replaced."""
        try:
            self._listen()
            self.process_tree.connect_to_parent(self.others())
        except OSError as error:
            self._warn(error)
        else:
            self.repeat_in_background(self._answer_one)

    def _listen(self) -> None:
        # In a forked child these are the parent's, which would seem to live on while they are open.
        close_if_open(self._listener)
        self._listener = None
        try:
            self._listener, self.path = sockets.listen(service_folder(self.service_name))
        except OSError:
            self.path = None
            raise
        # The overrides are read after the socket exists, so that no command is missed.
        self._reload_overrides()
        sockets.ping_and_prune(self.others())  # This clears away the sockets of dead processes.

    def stop(self) -> None:
        self._loops = []
        if self.path is not None:
            with suppress(OSError):
                self.path.unlink()
        join_native_threads(STOP_TIMEOUT)

    def repeat_in_background(self, step: Callable[[], None]) -> None:
        """Repeat a step on a new thread until this process exits."""
        self._loops.append(step)
        start_thread(self._repeat, step, self._loops, native=self._uses_native_threads)

    def _repeat(self, step: Callable[[], None], steps: list[Callable[[], None]]) -> None:
        while self._loops is steps:
            try:
                step()
            except Exception as error:
                if self._loops is steps:
                    self._warn(error)
                time.sleep(1.0)

    def _move_to_native_threads(self) -> None:
        """gunicorn's master lets no greenlet run, so under gevent a parent needs real threads."""
        if not self._uses_native_threads and "gevent.monkey" in sys.modules:
            steps, self._loops, self._uses_native_threads = self._loops, [], True
            for step in steps:
                self.repeat_in_background(step)

    def _warn(self, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            _log.warning(
                "local commands cannot reach this process, and a Prometheus port cannot show it "
                "with the other workers: %s",
                error,
            )

    def _answer_one(self) -> None:
        self.process_tree.reply_if_worker()
        # The folder may have been cleared out, or the process may have changed its user.
        if self._listener is None or self.path is None or not os.path.exists(self.path):
            self._listen()
        else:
            try:
                sockets.accept_one(self._listener, self._answer)
            except OSError as error:
                if error.errno != errno.EBADF:
                    raise
                close_if_open(self._listener)
                self._listener = None  # A daemon has closed it, so it is opened again.
                time.sleep(DAEMON_PAUSE)

    def _answer(self, connection: socket.socket) -> None:
        handler = self.handlers.get(sockets.read_question(connection))
        try:
            reply = handler(connection) if handler else {}
        except ConnectionError:
            return  # The asker stopped waiting, which says nothing about this process.
        except Exception as error:
            self._warn(error)
            reply = {"error": type(error).__name__}
        sockets.send_reply(connection, reply)

    def own_socket(self) -> Path:
        if (path := self.path) is None:
            raise FileNotFoundError("this process cannot use the run folder")
        return path

    def others(self) -> list[Path]:
        own = self.own_socket()
        return [process for process in sockets.processes_in(own.parent) if process != own]

    # The breakers

    def _report(self) -> Message:
        circuits = live_circuits() if self.process_tree.is_worker() else []
        reports = report_on((circuit, circuit.snapshot()) for circuit in circuits)
        return {"circuits": {name: report.as_json() for name, report in reports.items()}}

    def _reload_overrides(self) -> Message:
        with self._reloading:
            self._overrides = read_overrides(self.own_socket().parent)
        for reference in self._appliers.copy() if self._overrides else ():
            if apply := reference():
                apply()
        return {}

    def _track(self, circuit: SharedCircuit) -> None:
        name, find_circuit, tracker = circuit.name, circuit.weak(), OverrideTracker(_ORIGIN)

        def apply(change: object = None) -> None:
            if name in self._overrides and (circuit := find_circuit()):
                with circuit.locked():
                    now, override = time.monotonic(), self._overrides.get(name)
                    if override and override.expires > now:
                        tracker.apply(circuit, override, now)

        # The breaker keeps the function alive, and calls it again after a reset in code.
        circuit.subscribe(apply)
        self._appliers[weakref.ref(apply, self._appliers.pop)] = None
        apply()
