"""Reading and writing the trailers in which one side asks the other to wait."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import timedelta
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status

PUSHBACK = "grpc-retry-pushback-ms"
STATUS = "grpc-status-details-bin"


def requested_wait(trailers: Iterable[Any] | None) -> float:
    """The longest wait asked for, in seconds. Garbage asks for none."""
    waits = [0.0]
    for key, value in trailers or ():
        with suppress(DecodeError, OverflowError, TypeError, ValueError):
            if key == PUSHBACK:
                waits.append(int(value) / 1000)
            elif key == STATUS:
                waits.extend(_retry_delays(value))
    return max(waits)


def _retry_delays(status: bytes) -> Iterator[float]:
    for detail in Status.FromString(status).details:
        info = RetryInfo()
        if detail.Unpack(info):
            yield info.retry_delay.seconds + info.retry_delay.nanos / 1e9


def status_trailer(code: grpc.StatusCode, message: str, wait: float | None) -> tuple[str, bytes]:
    """`rpc_status.from_call` insists that `code` and `message` are the call's own."""
    status = Status(code=code.value[0], message=message)
    if wait is not None:
        info = RetryInfo()
        info.retry_delay.FromTimedelta(timedelta(seconds=wait))
        status.details.add().Pack(info)
    return STATUS, status.SerializeToString()
