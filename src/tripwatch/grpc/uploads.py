"""Wraps a request iterator, so that the server is not blamed for its errors or its delays."""

from collections.abc import AsyncIterable
from typing import Any, Self

from tripwatch.grpc.guarded_call import GuardedCall


def watch_requests(requests: Any, guarded: GuardedCall) -> Any:
    if not guarded.streams:
        guarded.resume()
    return (AsyncRequests if isinstance(requests, AsyncIterable) else Requests)(requests, guarded)


class _Producer:
    """A `with` block around each request that the caller's code produces."""

    def __init__(self, source: Any, guarded: GuardedCall) -> None:
        self._source, self.guarded = source, guarded

    def __enter__(self) -> None:
        # With a response stream it is the first read, and not a request, that begins the wait.
        if not self.guarded.streams:
            self.guarded.pause()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None or isinstance(error, StopIteration | StopAsyncIteration):
            if not self.guarded.streams:
                self.guarded.resume()
        elif isinstance(error, Exception):
            self.guarded.ignore(error)


class Requests(_Producer):
    def __iter__(self) -> Self:
        return type(self)(iter(self._source), self.guarded)

    def __next__(self) -> Any:
        with self:
            return next(self._source)


class AsyncRequests(_Producer):
    def __aiter__(self) -> Self:
        return type(self)(aiter(self._source), self.guarded)

    async def __anext__(self) -> Any:
        with self:
            return await anext(self._source)
