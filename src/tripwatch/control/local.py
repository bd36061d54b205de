"""A service as its commands reach it with no Redis: through the sockets on this machine."""

import socket
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tripwatch.control import sockets
from tripwatch.control.folder import service_folder, service_names
from tripwatch.control.override_file import read_overrides, write_override
from tripwatch.control.overrides import Override
from tripwatch.control.reports import CircuitReport
from tripwatch.control.service import CircuitStatus, Service, ServiceError, summarise


def running_services() -> list[str]:
    return [
        name
        for name in service_names()
        if sockets.ping_and_prune(sockets.processes_in(service_folder(name)))
    ]


class LocalService(Service):
    kind = "service"
    where_to_look = "--service"

    def __init__(self, name: str) -> None:
        self.name = name
        self._unanswered: set[Path] = set()

    def circuits(self) -> list[CircuitStatus]:
        host, found = socket.gethostname(), defaultdict(list)
        self._unanswered.clear()
        with self._folder() as folder:
            for message in self._ask(sockets.processes_in(folder), "status"):
                for name, fields in message.get("circuits", {}).items():
                    found[name].append((host, host, CircuitReport.from_json(fields)))
            overrides = read_overrides(folder)
        names = found.keys() | {name for name, each in overrides.items() if each.action != "reset"}
        return [summarise(name, found[name], overrides.get(name)) for name in sorted(names)]

    def _may_have(self, name: str) -> bool:
        with self._folder() as folder:
            return bool(self._unanswered) and self._unanswered >= set(sockets.processes_in(folder))

    def _send(self, name: str, override: Override) -> None:
        with self._folder() as folder:
            write_override(folder, name, override)
            # These will find the request when they wake, and are not waited for a second time.
            sockets.ping_and_prune(self._unanswered, "overrides")
            self._ask(list(set(sockets.processes_in(folder)) - self._unanswered), "overrides")

    def _ask(self, processes: list[Path], question: str) -> list[sockets.Message]:
        replies = list(sockets.ask(processes, question))
        self._unanswered |= {reply.process for reply in replies if reply.message is None}
        self.unanswered = sorted(map(sockets.pid_of, self._unanswered))
        return [reply.message for reply in replies if reply.message]

    @contextmanager
    def _folder(self) -> Iterator[Path]:
        try:
            yield service_folder(self.name)
        except OSError as error:
            raise ServiceError(str(error)) from error
