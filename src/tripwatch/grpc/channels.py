"""What our channels add to gRPC's own. Shared by sync and asyncio."""

import re
from collections.abc import Sequence
from typing import Any, TypeAlias

from tripwatch.adapter import Fields, printable

ChannelOptions: TypeAlias = Sequence[tuple[str, Any]]

_BACKOFF_CAP = "grpc.max_reconnect_backoff_ms"
_HOST_AND_PORT = re.compile(
    r"(?:dns:(?://[^/]*/)?)?(?:\[(?P<ipv6>[^\]]+)\]|(?P<host>[^:/]+))(?::(?P<port>[0-9]{1,5}))?"
)


def with_backoff_cap(options: ChannelOptions | None) -> ChannelOptions:
    """gRPC waits up to two minutes to reconnect, and until then every probe fails."""
    given = list(options or ())
    return given if _BACKOFF_CAP in dict(given) else [*given, (_BACKOFF_CAP, 1000)]


def server_fields(target: str) -> Fields:
    """The span attributes that name a target's address and port."""
    if not isinstance(target, str):
        raise TypeError(f"target is a {type(target).__name__}; give one such as 'localhost:50051'")
    match = _HOST_AND_PORT.fullmatch(target)
    address = printable(match["ipv6"] or match["host"] if match else target)
    if match and match["port"]:
        return {"server.address": address, "server.port": int(match["port"])}
    return {"server.address": address}
