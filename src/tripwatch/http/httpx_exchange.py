"""One request through httpx or httpx2, which have the same interface but share no class."""

import re
import weakref
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterable, Iterator
from functools import partial
from math import inf
from time import monotonic
from typing import Any

from tripwatch.http import internals
from tripwatch.http.exchange import LATE_BODY, Exchange, Proxy, Rejections, Router, shorter

# HTTP/2 sends this many bytes of an upload before it must wait for the server to ask for more.
_HTTP2_WINDOW = 65_535
# OpenAI and Anthropic report a server's fault in the middle of a stream with such an event.
_ERROR_EVENT = re.compile(
    rb'"error"\s*[:,][^\n]{0,500}?"(?:type|code)"\s*:\s*'
    rb'"((?:api|overloaded|rate_limit|server|timeout)_error|rate_limit_exceeded)"'
)
_EVENT_ENDS = b"\n\n", b"\r\n"


class Library:
    """One of the two packages, and the classes that must derive from its own."""

    def __init__(self, module: Any, rejections: Rejections) -> None:
        self.module, self.rejections = module, rejections
        streams = module.SyncByteStream, module.AsyncByteStream
        self.upload: Any = type("Upload", (_Upload, *streams), {})
        self.body: Any = type("Body", (_Body, *streams), {})
        # A transport is not told whether the caller streams. If not, the client calls one of these,
        # which start the body's deadline and give the response its own class back.
        readers = {"read": _read_whole, "aread": _aread_whole}
        self.unread_response = type("Response", (module.Response,), readers)


class HttpxExchange(Exchange):
    """In its `with` block, the request carries timeouts and an upload that report to it."""

    def __init__(self, router: Router, library: Library, request: Any) -> None:
        url, kinds = request.url, library.rejections
        permit = router.admit(kinds, request, request.method, url.scheme, url.host, url.port)
        super().__init__(router, permit)
        self._library, self._request = library, request

    def __enter__(self) -> None:
        request, httpx = self._request, self._library.module
        self._extensions, self._stream = extensions, stream = request.extensions, request.stream
        caller_timeouts = extensions.get("timeout", {})
        self.timeouts = timeouts = _Timeouts(caller_timeouts)
        timeouts.exchange, timeouts.caller_timeouts = self, caller_timeouts
        request.extensions = {**extensions, "timeout": timeouts}
        if self.timeout is not None:
            timeouts.limit_all(self.timeout, httpx.ReadTimeout)
        if not isinstance(stream, httpx.ByteStream) or (
            self.timeout is not None and sum(map(len, stream)) > _HTTP2_WINDOW
        ):
            request.stream = self._library.upload(stream, self)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # The pool keeps the timeouts, and must not keep a dropped response's call alive by them.
        self.timeouts.exchange = None
        # A redirect must not carry this breaker's timeout to the next host.
        request = self._request
        request.extensions = self._extensions
        if isinstance(request.stream, _Upload):  # A transport that read it all has replaced it.
            request.stream = self._stream
        if error is not None:
            self.record_error(error)

    def follow(self, response: Any) -> None:
        """Judge the head of the response, and follow its body."""
        response.request = self._request  # The client sets it too late for `failure_if`.
        if not response.is_closed:
            response.stream = self._library.body(response.stream, self)
            self._response = weakref.ref(response)
            if self.timeout is not None:
                self._limit_body(response)
        self.record_head(response, response.status_code, response.headers, response.is_closed)
        if response.is_closed:  # `failure_if` has read it all.
            self.record_end()

    def _limit_body(self, response: Any) -> None:
        timeouts = self.timeouts
        timeouts.read_limit, timeouts.silent_since = self.idle_timeout(None, response.headers), None
        if type(response) is self._library.module.Response:
            response.__class__ = self._library.unread_response
            response.extensions[__name__] = timeouts, self.time_for_body()

    def watch_decompression(self) -> None:
        """httpx decompresses above the transport. Call this once the body is being read."""
        if decoder := internals.decompressor_of(self._response()):
            decoder.decode = partial(self._decode, decoder.decode)

    def _decode(self, decode: Any, data: bytes) -> Any:
        try:
            decoded = decode(data)
        except Exception as error:
            self.record_error(error)
            raise
        if not isinstance(decoded, bytes):
            return self.watch(decoded)  # httpx2's is lazy.
        if decoded[-2:] in _EVENT_ENDS:
            self.check_events(decoded)
        return decoded

    def check_events(self, chunk: bytes) -> None:
        """Call this for a chunk that ends as a server-sent event does."""
        if (error := _ERROR_EVENT.search(chunk)) and (response := self._response()):  # noqa: SIM102
            if response.headers.get("Content-Type", "").startswith("text/event-stream"):
                self.permit.fail(error_type=error[1].decode())

    def watch(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        try:
            for chunk in chunks:
                if self.timeout is not None:
                    self.timeouts.note_chunk()
                if chunk[-2:] in _EVENT_ENDS:
                    self.check_events(chunk)
                yield chunk
        except BaseException as error:
            self.record_error(error)
            raise

    def judge(self, error: Exception) -> None:
        httpx, caller_timeouts = self._library.module, dict(self.timeouts.caller_timeouts)
        if isinstance(error, httpx.ConnectTimeout):
            self.record_timeout(error, caller_timeouts.get("connect"), is_connect=True)
        elif isinstance(error, httpx.WriteTimeout):
            self.record_timeout(error, caller_timeouts.get("write"), is_connect=False)
        elif isinstance(error, httpx.ReadTimeout | TimeoutError):
            self.record_timeout(error, caller_timeouts.get("read"), is_connect=False)
        else:
            super().judge(error)


class _Timeouts(dict[str, float | None]):
    """A request's timeouts. httpcore looks each one up just before the wait that it limits.

    So the lookups tell when the request waits for the pool and when it has a connection, through
    any transports in between. A transport that has no such pool, such as a mock, pauses nothing.

    They also end a hung HTTP/2 request. Its socket never times out while other requests share the
    connection, but "read" is looked up again each time that data comes for one of those.
    """

    caller_timeouts: dict[str, float | None]
    """Each lookup reads these again, since the Anthropic SDK changes them once a stream begins."""
    exchange: Exchange | None = None
    _is_first_lookup = True
    limit: float | None = None
    """The breaker's `timeout`. Without one, the attributes below are not used."""
    timeout_error: type[Exception]
    read_limit: float | None
    """The limit for a silence, which changes once the head of the response has come."""
    deadline = inf
    """When a body that is read whole must have ended."""
    silent_since: float | None = None
    """None until the next wait to read begins, and infinite while the upload is being sent."""

    def limit_all(self, seconds: float, error: type[Exception]) -> None:
        self.timeout_error, self.limit, self.read_limit = error, seconds, seconds
        # Other transports than httpcore may not use `get`.
        for wait in ("connect", "read", "write", "pool"):
            dict.__setitem__(self, wait, shorter(dict.get(self, wait), seconds))

    def __setitem__(self, wait: str, seconds: float | None) -> None:
        self.caller_timeouts[wait] = seconds
        super().__setitem__(wait, seconds)

    def get(self, wait: str, default: Any = None) -> Any:
        if (exchange := self.exchange) is not None:
            if self._is_first_lookup:
                self._is_first_lookup = False
                if wait == "pool":
                    exchange.pause()
            elif exchange.is_paused:
                exchange.resume()
                if self.limit is None:  # Nothing is left to learn, so later lookups skip this.
                    vars(self)["get"] = self.caller_timeouts.get
        seconds = self.caller_timeouts.get(wait, default)
        if self.limit is None:
            return seconds
        if wait == "read":
            self._check_silence()
            return shorter(seconds, self.read_limit)
        if wait == "pool":  # An inner transport may be trying again.
            self.silent_since = None
        return shorter(seconds, self.limit)

    def _check_silence(self) -> None:
        now = monotonic()
        if self.silent_since is None:
            self.silent_since = now
        elif now > min(self.silent_since + (self.read_limit or inf), self.deadline):
            raise self.timeout_error("no answer came within the breaker's timeout")

    def note_chunk(self) -> None:
        self.silent_since = None
        if monotonic() > self.deadline:
            raise self.timeout_error(LATE_BODY)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class _Upload(Proxy):
    """While it is sent, the server owes no answer, so its silence is not timed."""

    def __iter__(self) -> Iterator[bytes]:
        self._exchange.timeouts.silent_since = inf
        yield from self._exchange.upload(self._target)
        self._exchange.timeouts.silent_since = None

    async def __aiter__(self) -> AsyncIterator[bytes]:
        self._exchange.timeouts.silent_since = inf
        pieces = aiter(self._target)
        try:
            with self._exchange.paused():
                async for piece in pieces:
                    self._exchange.resume()
                    yield piece
                    self._exchange.pause()
        finally:
            await _close_generator(pieces)
        self._exchange.timeouts.silent_since = None


class _Body(Proxy):
    def __iter__(self) -> Any:
        self._exchange.watch_decompression()
        return self._exchange.watch(self._target)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        self._exchange.watch_decompression()
        chunks = aiter(self._target)
        try:
            async for chunk in chunks:
                if self._exchange.timeout is not None:
                    self._exchange.timeouts.note_chunk()
                if chunk[-2:] in _EVENT_ENDS:
                    self._exchange.check_events(chunk)
                yield chunk
        except BaseException as error:
            self._exchange.record_error(error)
            await _close_generator(chunks)
            raise

    def close(self) -> None:
        self._exchange.record_end()
        self._target.close()

    async def aclose(self) -> None:
        self._exchange.record_end()
        await self._target.aclose()


async def _close_generator(pieces: AsyncIterable[bytes]) -> None:
    """httpx2 closes the generators that it leaves early, and a wrapper must pass that on."""
    if isinstance(pieces, AsyncGenerator):
        await pieces.aclose()


def _read_whole(response: Any) -> Any:
    _start_deadline(response)
    return response.read()


async def _aread_whole(response: Any) -> Any:
    _start_deadline(response)
    return await response.aread()


def _start_deadline(response: Any) -> None:
    response.__class__ = type(response).__base__
    if __name__ in response.extensions:
        timeouts, seconds = response.extensions.pop(__name__)
        timeouts.deadline = monotonic() + seconds
        timeouts.read_limit = shorter(timeouts.read_limit, seconds)
