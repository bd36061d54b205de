"""What a gRPC status says of the server's health. It imports no gRPC, so codes are their names."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

PUSHBACK = "grpc-retry-pushback-ms"
STATUS = "grpc-status-details-bin"

_FAILURES = frozenset(
    {"UNAVAILABLE", "RESOURCE_EXHAUSTED", "INTERNAL", "UNKNOWN", "DATA_LOSS", "DEADLINE_EXCEEDED"}
)

# gRPC gives the client's own faults a status too, and only the details tell them from the server's.
# grpcio writes these itself. They are matched whole, since a server may use the same words.
_LOCAL_FAULTS = {
    ("CANCELLED", "Channel closed!"),
    ("INTERNAL", "Exception serializing request!"),
    ("INTERNAL", "Exception deserializing response!"),
    ("INTERNAL", "Invalid metadata"),
    ("UNKNOWN", "Exception iterating requests!"),
}

# How each implementation refuses a message or metadata that is too large.
_TOO_LARGE = {
    "RESOURCE_EXHAUSTED": re.compile(
        "message (after decompression )?larger than max"  # grpcio and grpc-go
        "|received metadata size exceeds"  # grpcio
        "|gRPC message exceeds maximum size"  # grpc-java
        "|message exceeds the maximum configured message size"  # grpc-dotnet
    ),
    "UNKNOWN": re.compile("http2 header with status: 431"),  # grpc-java and grpc-dotnet
    "UNAVAILABLE": re.compile("GOAWAY .* Header size exceeded max allowed size"),  # grpc-java
    "INTERNAL": re.compile(r"Received RST_STREAM with error code 6\b"),  # grpc-go
}

# For metadata far past their limits, grpc-go and grpc-dotnet drop the connection and give no
# reason. A server that is really down is still noticed, since the next call fails to connect.
_DROPPED = re.compile(
    r"(Stream removed \()?(Socket closed|GOAWAY received|\w+msg: ?(Connection reset|Broken pipe))"
)
_USUAL_METADATA_LIMIT = 8192

# grpc-java says this of a compressed message that expands past its limit, and of any uncaught
# exception too. Only the size of the request tells them apart.
_JAVA_FAULT = ("UNKNOWN", "Application error processing RPC")
_USUAL_MESSAGE_LIMIT = 4 * 1024 * 1024


def is_grpc_failure(code: str) -> bool:
    """Whether a status code, given by its name, means that the server is unhealthy."""
    return code in _FAILURES


def is_grpc_client_fault(
    code: str, details: str, metadata: Iterable[Any] | None = None, request: Any = None
) -> bool:
    """Whether a status comes from the client's own mistake, and says nothing of the server.

    Give the call's `metadata` and its `request`, a protobuf message, if they are known.
    """
    if (code, details) == _JAVA_FAULT and hasattr(request, "ByteSize"):
        return bool(request.ByteSize() > _USUAL_MESSAGE_LIMIT)
    if code == "UNAVAILABLE" and _DROPPED.match(details):
        size = sum(len(key) + len(value) for key, value in metadata or ())
        if size > _USUAL_METADATA_LIMIT:
            return True
    too_large = _TOO_LARGE.get(code)
    return (code, details) in _LOCAL_FAULTS or bool(too_large and too_large.search(details))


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
