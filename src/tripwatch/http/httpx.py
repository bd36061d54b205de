"""Transports for httpx and httpx2, and `guard_client`, which puts them into a client."""

import sys
from collections.abc import Awaitable, Callable, Collection
from functools import cache, lru_cache
from importlib import import_module
from importlib.util import find_spec
from itertools import chain
from operator import methodcaller
from typing import TYPE_CHECKING, Any, Self, TypeVar
from weakref import ref

import tripwatch
from tripwatch.adapter import Breakers, needs_extra, run_outside_gc
from tripwatch.http import internals
from tripwatch.http.exchange import FAILURE_STATUSES, Key, Rejection, Router, in_adapter
from tripwatch.http.httpx_exchange import HttpxExchange, Library

__all__ = [
    "AsyncBreakerTransport",
    "BreakerTransport",
    "CircuitOpenError",
    "ConcurrencyLimitError",
    "guard_client",
    "is_guarded",
]

AnyClient = TypeVar("AnyClient")

_PACKAGES = ("httpx", "httpx2")

if TYPE_CHECKING:
    import httpx
else:
    # The public classes derive from one package's, and the other is loaded only if it is used:
    # `httpx2.alias_httpx()` fails once httpx has been imported.
    _usable = [*filter(sys.modules.get, _PACKAGES)] or [*filter(find_spec, _PACKAGES), "httpx"]
    with needs_extra("httpx"):
        httpx = import_module(_usable[0])


class _Rejection(Rejection, httpx.ConnectError):
    _request = None


class CircuitOpenError(_Rejection, tripwatch.CircuitOpenError):
    """Both a `tripwatch.CircuitOpenError` and the `ConnectError` of the client's package."""


class ConcurrencyLimitError(_Rejection, tripwatch.ConcurrencyLimitError):
    """Both a `tripwatch.ConcurrencyLimitError` and the `ConnectError` of the client's package."""


def guard_client(
    client: AnyClient,
    breakers: Breakers,
    *,
    key: Key | None = None,
    failure_statuses: Collection[int] = FAILURE_STATUSES,
) -> AnyClient:
    """Send each request of `client` through a breaker, and return the same client.

    Its proxies, mounts, limits and TLS settings all hold. If it is guarded again with the same
    `breakers`, each request still counts once.

    Args:
        client: A `Client` or an `AsyncClient`, of httpx or httpx2.
        breakers: A breaker, or a group that gets one breaker for each host and port.
        key: Takes the `Request` and returns the key of the group's member, such as a tenant or a
            route, in place of the host and port.
        failure_statuses: The statuses that count as failures.
    """
    is_sync = _is_a(client, "Client")
    if not is_sync and not _is_a(client, "AsyncClient"):
        raise TypeError(f"client is a {type(client).__name__}; give an httpx.Client or AsyncClient")
    kind = BreakerTransport if is_sync else AsyncBreakerTransport
    internals.wrap_transports(
        client, lambda inner: kind(breakers, inner, key=key, failure_statuses=failure_statuses)
    )
    return client


def is_guarded(client: object) -> bool:
    """Whether `client` was given to `guard_client`, or has a breaker's transport."""
    return any(isinstance(each, _Transport) for each in internals.transports_of(client))


class _Transport:
    _inner_class: str
    _client_class: str

    def __init__(
        self,
        breakers: Breakers,
        transport: Any = None,
        *,
        key: Key | None = None,
        failure_statuses: Collection[int] = FAILURE_STATUSES,
    ) -> None:
        self._router: Router = Router(breakers, key, failure_statuses)
        if transport is None:
            transport = _DefaultTransport(self._client_class)
        elif not _is_a(transport, self._inner_class):
            raise TypeError(
                f"transport is a {type(transport).__name__}; give an httpx.{self._inner_class}"
            )
        elif isinstance(transport, _Transport) and transport._router.breakers is breakers:
            transport = transport._inner  # This one takes its place, so a request counts once.
        self._inner: Any = transport


class BreakerTransport(_Transport, httpx.BaseTransport):
    """A transport for httpx or httpx2 that sends each request through a breaker.

    Use it where a library takes only a transport, and `guard_client` elsewhere.

    Args:
        breakers: A breaker, or a group that gets one breaker for each host and port.
        transport: What sends the requests, and where limits, TLS and proxies are set. The default
            is the package's own, with the environment's proxies.
        key: Takes the `Request` and returns the key of the group's member.
        failure_statuses: The statuses that count as failures.
    """

    _inner_class, _client_class = "BaseTransport", "Client"

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        """Send the request, or raise a rejection and send nothing."""
        token = in_adapter.set(ref(request))
        try:
            return send_guarded(self._router, self._inner.handle_request, request)
        finally:
            in_adapter.reset(token)

    def __enter__(self) -> Self:
        self._inner.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._inner.__exit__(*error)

    def close(self) -> None:
        """Close the inner transport."""
        self._inner.close()


class AsyncBreakerTransport(_Transport, httpx.AsyncBaseTransport):
    """`BreakerTransport` for an `AsyncClient`.

    It takes the same `breakers`, `transport`, `key` and `failure_statuses`.
    """

    _inner_class, _client_class = "AsyncBaseTransport", "AsyncClient"

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        """Send the request, or raise a rejection and send nothing."""
        # A token will not do, because another task or the collector may close this coroutine.
        outer = in_adapter.get()
        in_adapter.set(ref(request))
        try:
            return await async_send_guarded(self._router, self._inner.handle_async_request, request)
        finally:
            run_outside_gc(in_adapter.set, outer)

    async def __aenter__(self) -> Self:
        await self._inner.__aenter__()
        return self

    async def __aexit__(self, *error: Any) -> None:
        await self._inner.__aexit__(*error)

    async def aclose(self) -> None:
        """Close the inner transport."""
        await self._inner.aclose()


class _DefaultTransport(httpx.BaseTransport, httpx.AsyncBaseTransport):
    """Routes as a default client of the request's package would, by the environment's proxies."""

    def __init__(self, client_class: str) -> None:
        self._make_client = methodcaller(client_class)
        # Loading certificates is slow, so the likely client is made before the first request.
        self._clients = {httpx: self._make_client(httpx)}

    def _transports(self) -> list[Any]:
        return [*chain.from_iterable(map(internals.transports_of, self._clients.values()))]

    def _route(self, request: Any) -> Any:
        module = _library_of(request.__class__).module
        if module not in self._clients:
            self._clients.setdefault(module, self._make_client(module))
        return internals.transport_for(self._clients[module], request.url)

    def handle_request(self, request: httpx.Request) -> Any:
        return self._route(request).handle_request(request)

    async def handle_async_request(self, request: httpx.Request) -> Any:
        return await self._route(request).handle_async_request(request)

    def close(self) -> None:
        for transport in self._transports():
            transport.close()

    async def aclose(self) -> None:
        for transport in self._transports():
            await transport.aclose()


def send_guarded(
    router: Router, send: Callable[[Any], httpx.Response], request: Any
) -> httpx.Response:
    """Call a transport's `send` through the breaker that `router` chooses."""
    exchange = HttpxExchange(router, _library_of(request.__class__), request)
    with exchange, exchange.permit.active():
        response = send(request)
    exchange.follow(response)
    return response


async def async_send_guarded(
    router: Router, send: Callable[[Any], Awaitable[httpx.Response]], request: Any
) -> httpx.Response:
    """`send_guarded` for an async transport."""
    exchange = HttpxExchange(router, _library_of(request.__class__), request)
    with exchange, exchange.permit.active():
        response = await send(request)
    exchange.follow(response)
    return response


# Telling the two packages apart


def _is_a(value: object, class_name: str) -> bool:
    modules = filter(None, map(sys.modules.get, _PACKAGES))
    return any(isinstance(value, getattr(module, class_name)) for module in modules)


@lru_cache(maxsize=16)
def _library_of(request_class: type) -> Library:
    roots = (base.__module__.partition(".")[0] for base in request_class.__mro__)
    return _library(next(root for root in roots if root in _PACKAGES))


@cache
def _library(package: str) -> Library:
    module = import_module(package)
    if module is httpx:
        return Library(module, (CircuitOpenError, ConcurrencyLimitError))

    def reduce(self: Rejection) -> tuple[Any, ...]:
        # Pickle finds a class by its name, and this one has the name of its public base.
        _, args, state = Rejection.__reduce__(self)
        return _rebuild, (package, isinstance(self, CircuitOpenError), *args), state

    def derive(public: type) -> Any:
        namespace = {"__module__": __name__, "__doc__": public.__doc__, "__reduce__": reduce}
        return type(public.__name__, (public, module.ConnectError), namespace)

    return Library(module, (derive(CircuitOpenError), derive(ConcurrencyLimitError)))


def _rebuild(package: str, is_open: bool, *args: Any) -> Exception:
    return _library(package).rejections[0 if is_open else 1](*args)
