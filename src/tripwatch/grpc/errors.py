"""The errors that we give in gRPC's name. Each can stand wherever one of gRPC's own would."""

from collections.abc import Callable
from types import TracebackType
from typing import Any, NamedTuple, NoReturn, Self

import grpc
from grpc import StatusCode
from grpc.aio import AioRpcError, Metadata

from tripwatch.breaker.errors import CircuitOpenError, ConcurrencyLimitError
from tripwatch.grpc.retry_info import status_trailer


class _Trailer(NamedTuple):
    key: str
    value: bytes


class _LocalStatus(grpc.RpcError):
    """Worked out when asked for, so that a rejection is cheap and pickles as its base does."""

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
        return (_Trailer(*status_trailer(self._status, str(self), self.retry_after)),)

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
    _status = StatusCode.UNAVAILABLE


class ConcurrencyLimitRpcError(ConcurrencyLimitError, FailedCall):
    _status = StatusCode.RESOURCE_EXHAUSTED


class TimeoutRpcError(FailedCall):
    _status = StatusCode.DEADLINE_EXCEEDED


class CircuitOpenAioRpcError(CircuitOpenError, _AioStatus):
    _status = StatusCode.UNAVAILABLE


class ConcurrencyLimitAioRpcError(ConcurrencyLimitError, _AioStatus):
    _status = StatusCode.RESOURCE_EXHAUSTED
