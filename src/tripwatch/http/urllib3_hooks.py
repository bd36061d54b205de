"""Following a request through urllib3: its upload, its wait for the pool and its response body."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from contextvars import ContextVar
from time import monotonic
from typing import Any

from urllib3 import HTTPResponse
from urllib3.exceptions import IncompleteRead, ReadTimeoutError

from tripwatch.http import internals
from tripwatch.http.exchange import LATE_BODY, Exchange, Proxy

current_exchange: ContextVar[Exchange] = ContextVar("tripwatch_http_exchange")


# The pool


def watch_pool(pool: Any) -> None:
    """Pause `current_exchange` while it waits for one of this pool's connections."""
    if pool.block and not isinstance(pool.pool, _PoolQueue | None):
        pool.pool = _PoolQueue(pool.pool)


class _PoolQueue(Proxy):
    def get(self, *args: Any, **kwargs: Any) -> Any:
        if (exchange := current_exchange.get(None)) is None:
            return self._target.get(*args, **kwargs)
        with exchange.paused():
            return self._target.get(*args, **kwargs)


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


class _Upload(Proxy):
    def __iter__(self) -> Iterator[Any]:
        yield from self._exchange.upload(self._target)


class _FileUpload(_Upload):
    def read(self, *size: int) -> Any:
        with self._exchange.paused():
            return self._target.read(*size)


# The response body


def follow_response(
    exchange: Exchange, response: Any, result: object, read_timeout: float | None, is_stream: bool
) -> None:
    """Judge the head of a response of requests or botocore, and follow its body.

    `result` is what `failure_if` is given, and `read_timeout` is the caller's own.
    """
    raw = response.raw
    # A mock's response is of another class, or has no connection.
    has_body = type(raw) is HTTPResponse and raw.length_remaining != 0 and not raw.isclosed()
    if has_body and exchange.timeout is not None and raw.connection is not None:
        _limit_body(raw, exchange, read_timeout, is_stream)
    exchange.record_head(result, response.status_code, response.headers, not has_body)
    if exchange.awaits_body and not raw.isclosed():
        # It is changed in place, since callers use it as a file, set its attributes and test its
        # type. It becomes a plain response again when the body ends.
        raw.__class__, raw.tripwatch_exchange = _WatchedResponse, exchange
    else:
        exchange.record_end()  # `failure_if` may have read it all.


def _limit_body(raw: Any, exchange: Exchange, read_timeout: float | None, is_stream: bool) -> None:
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


class _WatchedResponse(HTTPResponse):
    """Tells the exchange how the body ends. Every way of reading comes down to these methods."""

    tripwatch_exchange: Exchange
    tripwatch_is_reading = False

    # The arguments are named, since requests reads 10 kB at a time and repacking them is costly.
    def read(self, amt: Any = None, decode_content: Any = None, cache_content: Any = False) -> Any:
        return _watch(self, HTTPResponse.read, self, amt, decode_content, cache_content)

    def read1(self, amt: Any = None, decode_content: Any = None) -> Any:
        return _watch(self, HTTPResponse.read1, self, amt, decode_content)

    def read_chunked(self, *args: Any, **kwargs: Any) -> Generator[bytes, None, None]:
        with closing(HTTPResponse.read_chunked(self, *args, **kwargs)) as chunks:
            while (chunk := _watch(self, next, chunks, None)) is not None:
                yield chunk

    def close(self) -> None:
        if not self.tripwatch_is_reading:  # urllib3 closes a broken body before it raises.
            _stop_watching(self)
        HTTPResponse.close(self)


def _watch(raw: Any, read: Callable[..., Any], *args: Any) -> Any:
    raw.tripwatch_is_reading = True
    try:
        data = read(*args)
    except BaseException as error:
        raw.tripwatch_exchange.record_error(error)
        raise
    finally:
        raw.tripwatch_is_reading = False
    if raw.isclosed():
        if raw.length_remaining:  # botocore tells urllib3 not to raise for a short body.
            raw.tripwatch_exchange.record_error(IncompleteRead(raw.tell(), raw.length_remaining))
        _stop_watching(raw)
    return data


def _stop_watching(raw: Any) -> None:
    raw.__class__ = HTTPResponse
    raw.tripwatch_exchange.record_end()
