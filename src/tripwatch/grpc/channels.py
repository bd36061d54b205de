"""What our channels add to gRPC's own. Shared by sync and asyncio."""

import re
from collections.abc import Sequence
from typing import Any, TypeAlias

from tripwatch.adapter import Fields, printable
from tripwatch.grpc.outliers import with_outlier_detection

ChannelOptions: TypeAlias = Sequence[tuple[str, Any]]

# gRPC waits up to two minutes to reconnect, and 30 s to look a name up again. Until then every
# probe fails, though the server is back.
_PROMPT_RECOVERY = {
    "grpc.max_reconnect_backoff_ms": 1000,
    "grpc.dns_min_time_between_resolutions_ms": 1000,
}

_HOST_AND_PORT = re.compile(
    r"(?:dns:(?://[^/]*/)?)?(?:\[(?P<ipv6>[^\]]+)\]|(?P<host>[^:/]+))(?::(?P<port>[0-9]{1,5}))?"
)


def channel_options(
    options: ChannelOptions | None, outlier_detection: bool = False
) -> ChannelOptions:
    """The user's options, with ours for whatever they do not set."""
    given = list(options or ())
    if not isinstance(outlier_detection, bool):
        raise TypeError(f"outlier_detection={outlier_detection!r} is not True or False")
    if outlier_detection:
        given = with_outlier_detection(given)
    return given + [option for option in _PROMPT_RECOVERY.items() if option[0] not in dict(given)]


def server_fields(target: str) -> Fields:
    """The span attributes that name a target's address and port."""
    if not isinstance(target, str):
        raise TypeError(f"target is a {type(target).__name__}; give one such as 'localhost:50051'")
    match = _HOST_AND_PORT.fullmatch(target)
    address = printable(match["ipv6"] or match["host"] if match else target)
    if match and match["port"]:
        return {"server.address": address, "server.port": int(match["port"])}
    return {"server.address": address}
