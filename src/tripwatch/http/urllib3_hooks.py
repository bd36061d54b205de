"""Following a request through urllib3: its upload, its wait for the pool and its response body."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from contextvars import ContextVar
from time import monotonic
from typing import Any

from urllib3 import HTTPResponse
from urllib3.exceptions import IncompleteRead, ReadTimeoutError

from tripwatch.http import internals
from tripwatch.http.exchange import LATE_BODY, Exchange

current_exchange: ContextVar[Exchange] = ContextVar("tripwatch_http_exchange")


class _Proxy:
    def __init__(self, target: Any) -> None:
        self._target = target

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)


# The pool


def watch_pool(pool: Any) -> None:
    """Pause `current_exchange` while it waits for one of this pool's connections."""
    if pool.block and not isinstance(pool.pool, _PoolQueue | None):
        pool.pool = _PoolQueue(pool.pool)


class _PoolQueue(_Proxy):
    def get(self, *args: Any, **kwargs: Any) -> Any:
        if (exchange := current_exchange.get(None)) is None:
            return self._target.get(*args, **kwargs)
        exchange.pause()
        connection = self._target.get(*args, **kwargs)
        exchange.resume()
        return connection


# The upload


def watched_upload(body: Any, exchange: Exchange) -> Any:
    """What to send in place of `body`. Only a file or an iterator runs the caller's code."""
    if body is None or isinstance(body, (bytes, str)):
        return body
    if hasattr(body, "read"):
        return _FileUpload(body, exchange)
    try:
        memoryview(body)  # urllib3 sends a buffer whole, though it is iterable too.
    except TypeError:
        return _Upload(body, exchange) if isinstance(body, Iterable) else body
    return body


class _Upload(_Proxy):
    def __init__(self, body: Any, exchange: Exchange) -> None:
        super().__init__(body)
        self._exchange = exchange

    def __iter__(self) -> Iterator[Any]:
        return self._exchange.upload(self._target)


class _FileUpload(_Upload):
    def read(self, *size: int) -> Any:
        with self._exchange.producing():
            return self._target.read(*size)


# The response body


def has_body_to_come(raw: Any) -> bool:
    """False also for a mock's response, which cannot be watched."""
    return type(raw) is HTTPResponse and raw.length_remaining != 0


def limit_body(raw: Any, exchange: Exchange, read_timeout: float | None, is_stream: bool) -> None:
    """Apply the breaker's `timeout` to the body, beside the caller's own `read_timeout`."""
    if raw.connection is None or raw.isclosed():
        return  # It is a mock, or there is nothing more to come.
    set_timeout = internals.socket_of(raw).settimeout
    if is_stream:
        set_timeout(exchange.idle_timeout(read_timeout, raw.headers))
        return
    deadline = monotonic() + exchange.time_for_body()

    # This replaces `raw.stream`, each of whose reads lasts for as long as bytes trickle in.
    def stream(amt: Any = None, decode_content: Any = None) -> Generator[bytes, None, None]:
        del raw.stream
        while True:
            if not raw.isclosed():
                if (left := deadline - monotonic()) <= 0:
                    late = ReadTimeoutError(internals.pool_of(raw), "", LATE_BODY)
                    exchange.record_error(late)
                    raw.close()
                    raw.release_conn()
                    raise late
                set_timeout(min(left, read_timeout or left))
            if not (piece := raw.read1(2**16, decode_content)):
                return
            yield piece

    raw.stream = stream


def watch_body(raw: Any, exchange: Exchange) -> None:
    """Tell `exchange` how the body ends."""
    if raw.isclosed():  # `failure_if` has read it all.
        exchange.record_end()
    else:
        # It is changed in place, since callers use it as a file, set its attributes and test its
        # type. It becomes a plain response again when the body ends.
        raw.__class__, raw.tripwatch_watcher = _WatchedResponse, _Watcher(exchange)


class _Watcher:
    def __init__(self, exchange: Exchange) -> None:
        self.exchange, self.is_reading = exchange, False

    def read(self, raw: HTTPResponse, read: Callable[..., Any], *args: Any) -> Any:
        self.is_reading = True
        try:
            data = read(*args)
        except BaseException as error:
            self.exchange.record_error(error)
            raise
        finally:
            self.is_reading = False
        if raw.isclosed():
            if raw.length_remaining:  # botocore tells urllib3 not to raise for a short body.
                self.exchange.record_error(IncompleteRead(raw.tell(), raw.length_remaining))
            self.end(raw)
        return data

    def end(self, raw: HTTPResponse) -> None:
        raw.__class__ = HTTPResponse
        self.exchange.record_end()


class _WatchedResponse(HTTPResponse):
    """Every way of reading a response comes down to these methods."""

    tripwatch_watcher: _Watcher

    # The arguments are named, since requests reads 10 kB at a time and repacking them is costly.
    def read(self, amt: Any = None, decode_content: Any = None, cache_content: Any = False) -> Any:
        watcher = self.tripwatch_watcher
        return watcher.read(self, HTTPResponse.read, self, amt, decode_content, cache_content)

    def read1(self, amt: Any = None, decode_content: Any = None) -> Any:
        return self.tripwatch_watcher.read(self, HTTPResponse.read1, self, amt, decode_content)

    def read_chunked(self, *args: Any, **kwargs: Any) -> Generator[bytes, None, None]:
        with closing(HTTPResponse.read_chunked(self, *args, **kwargs)) as chunks:
            while (chunk := self.tripwatch_watcher.read(self, next, chunks, None)) is not None:
                yield chunk

    def close(self) -> None:
        if not self.tripwatch_watcher.is_reading:  # urllib3 closes a broken body before it raises.
            self.tripwatch_watcher.end(self)
        HTTPResponse.close(self)
