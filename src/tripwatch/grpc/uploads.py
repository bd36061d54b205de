"""Request streams, with their faults and their pauses laid at the client's door."""

from collections.abc import AsyncIterable
from typing import Any, Self

from tripwatch.grpc.attempt import Attempt


def watched(requests: Any, attempt: Attempt) -> Any:
    if not attempt.streams:
        attempt.wait_for_server()
    return (AsyncRequests if isinstance(requests, AsyncIterable) else Requests)(requests, attempt)


class _Producer:
    """Entered while the caller's code produces a request."""

    def __init__(self, source: Any, attempt: Attempt) -> None:
        self._source, self.attempt = source, attempt

    def __enter__(self) -> None:
        if not self.attempt.streams:  # There, it is reading that shows the caller to be waiting.
            self.attempt.stop_waiting()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None or isinstance(error, StopIteration | StopAsyncIteration):
            if not self.attempt.streams:
                self.attempt.wait_for_server()
        elif isinstance(error, Exception):
            self.attempt.ignore(error)


class Requests(_Producer):
    def __iter__(self) -> Self:
        return type(self)(iter(self._source), self.attempt)

    def __next__(self) -> Any:
        with self:
            return next(self._source)


class AsyncRequests(_Producer):
    def __aiter__(self) -> Self:
        return type(self)(aiter(self._source), self.attempt)

    async def __anext__(self) -> Any:
        with self:
            return await anext(self._source)
