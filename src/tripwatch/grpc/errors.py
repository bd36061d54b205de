"""Our rejections and timeouts, as errors that work wherever gRPC's own do."""

from collections.abc import Callable
from datetime import timedelta
from types import TracebackType
from typing import Any, NamedTuple, NoReturn, Self

import grpc
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from grpc import StatusCode
from grpc.aio import AioRpcError, Metadata

from tripwatch import CircuitOpenError, ConcurrencyLimitError


class _Trailer(NamedTuple):
    key: str
    value: bytes


class _LocalStatus(grpc.RpcError):
    """Its parts are made on demand, so that a rejection is cheap and has no more to pickle."""

    _status: StatusCode
    retry_after: float | None = None

    def code(self) -> StatusCode:
        return self._status

    def details(self) -> str:
        return str(self)

    def debug_error_string(self) -> str:
        return str(self)

    def initial_metadata(self) -> Any:
        return ()

    def trailing_metadata(self) -> Any:
        # `rpc_status.from_call` raises unless the code and the message are the call's own.
        status = Status(code=self._status.value[0], message=str(self))
        if self.retry_after is not None:
            info = RetryInfo()
            info.retry_delay.FromTimedelta(timedelta(seconds=self.retry_after))
            status.details.add().Pack(info)
        return (_Trailer("grpc-status-details-bin", status.SerializeToString()),)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._status.name}: {self}>"


class FailedCall(_LocalStatus, grpc.Call, grpc.Future):  # type: ignore[type-arg]
    """On a sync channel one object is the error, the call, the future and the response stream."""

    def result(self, timeout: float | None = None) -> NoReturn:
        raise self

    def exception(self, timeout: float | None = None) -> Self:
        return self

    def traceback(self, timeout: float | None = None) -> TracebackType | None:
        try:
            raise self
        except FailedCall:
            return self.__traceback__

    def add_done_callback(self, fn: Callable[[Self], object]) -> None:
        fn(self)

    def add_callback(self, callback: Callable[[], object]) -> bool:
        return False

    def done(self) -> bool:
        return True

    def cancel(self) -> bool:
        return False

    cancelled = running = is_active = cancel

    def time_remaining(self) -> Any:
        return None

    def __iter__(self) -> Self:
        return self

    __next__ = next = result


class _AioStatus(_LocalStatus, AioRpcError):
    def initial_metadata(self) -> Metadata:
        return Metadata()

    def trailing_metadata(self) -> Any:
        return Metadata(*map(tuple, super().trailing_metadata()))


class CircuitOpenRpcError(CircuitOpenError, FailedCall):
    """A `CircuitOpenError` that is also a `grpc.RpcError` with the status UNAVAILABLE."""

    _status = StatusCode.UNAVAILABLE


class ConcurrencyLimitRpcError(ConcurrencyLimitError, FailedCall):
    """A `ConcurrencyLimitError` that is also a `grpc.RpcError` with RESOURCE_EXHAUSTED."""

    _status = StatusCode.RESOURCE_EXHAUSTED


class TimeoutRpcError(FailedCall):
    """The DEADLINE_EXCEEDED of a stream or upload that the breaker's `timeout` ended."""

    _status = StatusCode.DEADLINE_EXCEEDED


class CircuitOpenAioRpcError(CircuitOpenError, _AioStatus):
    """A `CircuitOpenError` that is also an `AioRpcError` with the status UNAVAILABLE."""

    _status = StatusCode.UNAVAILABLE


class ConcurrencyLimitAioRpcError(ConcurrencyLimitError, _AioStatus):
    """A `ConcurrencyLimitError` that is also an `AioRpcError` with RESOURCE_EXHAUSTED."""

    _status = StatusCode.RESOURCE_EXHAUSTED
