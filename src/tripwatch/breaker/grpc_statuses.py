"""What a gRPC status says of the server's health. It imports no gRPC, so codes are their names."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

PUSHBACK = "grpc-retry-pushback-ms"
STATUS = "grpc-status-details-bin"

_FAILURES = frozenset(
    {"UNAVAILABLE", "RESOURCE_EXHAUSTED", "INTERNAL", "UNKNOWN", "DATA_LOSS", "DEADLINE_EXCEEDED"}
)

# gRPC gives the client's own faults a status too, and only the details tell them from the server's.
_CLIENT_FAULTS = {
    "CANCELLED": ("Channel closed!",),
    "INTERNAL": (
        "Exception serializing request!",
        "Exception deserializing response!",
        "Invalid metadata",
    ),
    "RESOURCE_EXHAUSTED": ("message larger than max",),
    "UNKNOWN": ("Exception iterating requests!",),
}


def is_grpc_failure(code: str) -> bool:
    """Whether a status code, given by its name, means that the server is unhealthy."""
    return code in _FAILURES


def is_grpc_client_fault(code: str, details: str) -> bool:
    """Whether a status comes from the client's own mistake, and says nothing of the server."""
    return any(sign in details for sign in _CLIENT_FAULTS.get(code, ()))


def grpc_retry_after(trailers: Iterable[Any] | None) -> float:
    """The longest wait that a call's trailers ask for, in seconds. Garbage asks for none."""
    waits = [0.0]
    for key, value in trailers or ():
        with suppress(OverflowError, TypeError, ValueError):
            if key == PUSHBACK:
                waits.append(int(value) / 1000)
            elif key == STATUS:
                waits.extend(_retry_delays(value))
    return max(waits)


def _retry_delays(status: bytes) -> Iterator[float]:
    # These are imported here so that `import tripwatch` does not load protobuf.
    from google.protobuf.message import DecodeError
    from google.rpc.error_details_pb2 import RetryInfo
    from google.rpc.status_pb2 import Status

    with suppress(DecodeError):
        for detail in Status.FromString(status).details:
            info = RetryInfo()
            if detail.Unpack(info):
                yield info.retry_delay.seconds + info.retry_delay.nanos / 1e9
