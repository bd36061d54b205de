"""One Prometheus port for all the workers of a service.

They all hold the same listening socket, and whichever is free answers a scrape. So the port
outlives any of them, and one that is stopped cannot block it.
"""

import errno
import gzip
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import quote

from tripwatch._descriptors import DAEMON_PAUSE, close_if_open, high_socket
from tripwatch._exit import on_exit
from tripwatch._extras import needs_extra
from tripwatch._fork import guarding_sdk_hooks, on_fork, reset_after_fork
from tripwatch._sigterm import on_sigterm
from tripwatch.control import sockets
from tripwatch.control.agent import Agent, start_agent
from tripwatch.export import slots
from tripwatch.export.providers import create_resource, meter_provider
from tripwatch.export.saver import HUNG_AFTER, Saver
from tripwatch.telemetry import sdk
from tripwatch.telemetry.metrics import mirror_to

with needs_extra("prometheus"):
    from opentelemetry.exporter.prometheus import PrometheusMetricReader
    from prometheus_client import REGISTRY, start_http_server

CHILD_DELAY = 1.5
"""A forked child takes no scrape for this long, since many end at once, and with no exit hook."""
BIND_ATTEMPTS = 15
"""They outlast the second in which a new daemon may have the port and yet not answer for it."""


@guarding_sdk_hooks()
def serve_beside_global_provider(service_name: str, host: str, port: int) -> None:
    """For an application whose meter provider is already set. It shows tripwatch's metrics."""
    opened = Port(start_agent(service_name), host, port)
    mirror_to(meter_provider([opened.reader], create_resource(service_name)))
    opened.start()


class Port:
    """Open once it is made. Give its `reader` to a provider, and then call `start`."""

    def __init__(self, agent: Agent, host: str, number: int) -> None:
        self.number = number
        self._shared = SharedPort(agent, host, number) if agent.path else None
        try:
            self._shared.open() if self._shared else _serve_alone(host, number)
        except OSError as error:
            raise OSError(
                error.errno,
                f"cannot serve metrics on {host}:{number} ({error.strerror}): "
                "choose another prometheus_port or prometheus_host",
            ) from error
        self.reader = PrometheusMetricReader()

    def start(self) -> None:
        on_fork(lambda: sdk.reset_prometheus(self.reader, REGISTRY))
        if self._shared:
            self._shared.start()


def _serve_alone(host: str, port: int) -> None:
    """With no run folder the port shows the first process, and the others must still start."""
    try:
        server, _ = start_http_server(port, host)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
    else:
        # A child has no thread to answer with, and would hold the port after its parent exits.
        on_fork(server.socket.close)


class SharedPort:
    def __init__(self, agent: Agent, host: str, port: int) -> None:
        self._agent, self._host, self._port = agent, host, port
        self._name = quote(f"{host}-{port}", safe="")
        self._server_id = f"{os.getppid()}-{os.getpgrp()}"
        """The same for all the workers that one server starts, and for those that replace them."""
        self._listener: socket.socket | None = None
        self._clients: set[socket.socket] = set()
        self._accepts_from, self._is_exiting = 0.0, False
        agent.handlers[f"share {self._name}"] = self._share

    def _share(self, connection: socket.socket) -> sockets.Message:
        if (listener := self._listener) is not None:
            sockets.attach(connection, listener)
        return {}

    @property
    def _folder(self) -> Path:
        return self._agent.own_socket().parent / f"metrics-{self._name}"

    def open(self) -> None:
        """Bind the port, or get it from a worker that has. Raises if another program has it."""
        family, *_, address = socket.getaddrinfo(self._host, self._port, type=socket.SOCK_STREAM)[0]
        # Another worker may have just bound it, or be about to exit.
        for attempts_left in reversed(range(BIND_ATTEMPTS)):
            try:
                listener = socket.create_server(address, family=family)
            except OSError as error:
                if error.errno == errno.EADDRINUSE and self._ask_for_listener():
                    return
                if not attempts_left:
                    raise
                time.sleep(0.1)
            else:
                self._listener = high_socket(listener)
                return

    def _ask_for_listener(self) -> bool:
        """Whether a worker gave it, or one that did not answer may do so later."""
        is_unsure = False
        for reply in sockets.ask(self._agent.others(), f"share {self._name}"):
            if reply.attached:
                self._listener = high_socket(reply.attached)
                return True
            is_unsure |= reply.message is None
        return is_unsure

    def _take_slot(self, handed_over: str) -> slots.Slot:
        return slots.Slot(self._folder, self._agent.own_socket(), self._server_id, handed_over)

    def start(self) -> None:
        self._saver = Saver(self._agent, self._take_slot)
        # From now on, no process that starts can clear the totals.
        with suppress(OSError):
            self._saver.own_slot()
        self._start_threads()
        reset_after_fork(self)
        on_fork(self._start_threads)
        on_exit(self._stop)
        on_sigterm(lambda: self._saver.save(), HUNG_AFTER)

    def after_fork(self) -> None:
        """The child saves nothing until the other fork hooks have cleared the parent's metrics."""
        self._agent.handlers.pop(f"save {self._name}", None)
        self._saver.close()
        self._saver = Saver(self._agent, self._take_slot)
        self._clients = set()
        self._accepts_from = time.monotonic() + CHILD_DELAY

    def _start_threads(self) -> None:
        self._agent.handlers[f"save {self._name}"] = self._saver.save_for_scrape
        self._agent.repeat_in_background(self._answer_one)
        self._agent.repeat_in_background(self._saver.save_when_due)

    def _answer_one(self) -> None:
        if self._is_exiting or time.monotonic() < self._accepts_from:
            time.sleep(0.1)
        elif (listener := self._listener) is None or self._has_lost_its_workers():
            time.sleep(DAEMON_PAUSE)
            if listener is None and not self._is_exiting:
                self.open()
        else:
            try:
                sockets.accept_one(listener, self._answer)
            except (OSError, ValueError) as error:
                if getattr(error, "errno", None) == errno.EBADF:
                    self._close_listener()  # A daemon has closed it, so it is opened again.
                elif not self._is_exiting:
                    raise

    def _close_listener(self) -> None:
        listener, self._listener = self._listener, None
        close_if_open(listener)

    def _answer(self, client: socket.socket) -> None:
        self._clients.add(client)
        try:
            _Scrape(client, self._scrape)
        finally:
            self._clients.discard(client)

    def _has_lost_its_workers(self) -> bool:
        """If the workers run as another user, the master cannot see them and must free the port."""
        return self._agent.process_tree.is_master() and not self._agent.others()

    def _scrape(self) -> str:
        folder = self._folder
        replies = sockets.ask(sockets.processes_in(folder.parent), f"save {self._name}", HUNG_AFTER)
        return slots.render(folder, {each.process: each.message is not None for each in replies})

    def _stop(self) -> None:
        """Take no more scrapes, finish those in hand, and save for the last time."""
        self._is_exiting = True
        self._close_listener()
        deadline = time.monotonic() + 2 * sockets.TIMEOUT
        time.sleep(0.01)  # A scrape that was just accepted is not in the set yet.
        while self._clients and time.monotonic() < deadline:
            time.sleep(0.01)
        with suppress(Exception):
            self._saver.save()
        self._agent.stop()


class _Scrape(BaseHTTPRequestHandler):
    timeout = 10

    def __init__(self, connection: socket.socket, render: Callable[[], str]) -> None:
        self._render = render
        super().__init__(connection, ("", 0), None)  # type: ignore[arg-type]

    def do_GET(self) -> None:
        try:
            body = self._render().encode()
        except OSError as error:
            self.send_error(503, explain=f"The run folder cannot be used: {error.strerror}")
            return
        self.send_response(200)
        self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
        if "gzip" in self.headers.get("Accept-Encoding", ""):
            body = gzip.compress(body, 1)
            self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        """A scrape is not worth a line on stderr."""
