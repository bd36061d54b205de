"""The circuits that the patches use, and the log that tells of their faults."""

import logging
import os
from collections.abc import Callable
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Any

from tripwatch.breaker.circuit import DEFAULT_TELEMETRY
from tripwatch.breaker.group import BreakerGroup
from tripwatch.config.file import Path
from tripwatch.config.loader import Loaded, Loader
from tripwatch.telemetry import names
from tripwatch.telemetry.emitter import Emitter

if TYPE_CHECKING:
    from tripwatch.grpc.router import Router as GrpcRouter
    from tripwatch.http.exchange import Router as HttpRouter

AUTO_EVENT = "circuit_breaker.auto"

_OTLP_SERVICES = {
    f"opentelemetry.proto.collector.{signal.lower()}.v1.{signal}Service"
    for signal in ("Trace", "Metrics", "Logs")
}
_emitter = Emitter(DEFAULT_TELEMETRY, {})


class _Group(BreakerGroup):
    def _options_for(self, name: str) -> dict[str, Any]:
        # A timeout would change what callers get, which automatic shadow promises never to do.
        options = super()._options_for(name)
        return options | {"timeout": None} if options["shadow"] else options


class Circuits:
    """What one call of `instrument` made. Each adapter is imported when it is first needed."""

    def __init__(self, shadow: bool, config: Path | None) -> None:
        self._groups = Loaded(
            http=_Group("http", shadow=shadow), grpc=_Group("grpc", shadow=shadow)
        )
        self.loader = Loader(config, {"shadow": shadow}, self._groups) if config else None
        remember, http = lru_cache(maxsize=256), self._groups["http"]
        self.grpc_router = remember(partial(_grpc_router, self._groups["grpc"]))
        self.http_router = remember(partial(_http_router, http))
        """Takes the path of the client's Unix socket, or None."""
        self.aiohttp_sender = remember(partial(_aiohttp_sender, http))
        """Takes the same, and gives a function of aiohttp's handler and a request."""

    @cached_property
    def send_aiohttp(self) -> Callable[..., Any]:
        """The sender for a session with no Unix socket. This is quicker than `aiohttp_sender`."""
        return self.aiohttp_sender(None)


def _http_router(group: BreakerGroup, unix_socket: Any) -> "HttpRouter":
    from tripwatch.http.exchange import FAILURE_STATUSES, Router

    # Clients give any host name for a Unix socket, usually "localhost".
    prefix = f"unix:{os.fsdecode(unix_socket)}/" if unix_socket else ""
    return Router(group, None, FAILURE_STATUSES, prefix)


def _aiohttp_sender(group: BreakerGroup, unix_socket: Any) -> Callable[..., Any]:
    from tripwatch.http.aiohttp import make_sender

    return make_sender(_http_router(group, unix_socket), report_fault)


def _grpc_router(group: BreakerGroup, target: str | bytes) -> "GrpcRouter":
    from tripwatch.grpc.channels import server_fields
    from tripwatch.grpc.router import DEFAULT_BYPASS, Router

    target = target.decode() if isinstance(target, bytes) else target
    rules: Any = {"bypass": DEFAULT_BYPASS | _OTLP_SERVICES}
    return Router(group, rules, server_fields(target), f"{target.removeprefix('dns:///')}/")


circuits: Circuits | None = None
"""None while nothing is to be guarded. Each patch reads it at each call."""


def log(reason: str, level: int = logging.WARNING) -> None:
    _emitter.log(level, AUTO_EVENT, {names.REASON: reason})


def report_fault(fault: Exception) -> None:
    _emitter.fault("automatic guarding", fault)
