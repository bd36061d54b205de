"""The patches for HTTP clients."""

import asyncio
import inspect
import sys
import weakref
from functools import partial, wraps
from types import MethodType
from typing import Any

from opentelemetry.context import get_current

from tripwatch._fork import ForkSafeLock
from tripwatch.auto import state
from tripwatch.auto.callers import (
    SUPPRESSED,
    adapters_request,
    imported_credential_libraries,
    is_exempt,
    is_httpx_exempt,
)
from tripwatch.auto.state import Circuits
from tripwatch.auto.wrappers import (
    FaultBarrier,
    Function,
    OriginalCall,
    adapter,
    async_guarded,
    guarded,
)

# httpx and httpx2


def _httpx_router(circuits: Circuits, transport: Any) -> Any:
    # A subclass may have no pool of httpx's.
    return circuits.http_router(getattr(getattr(transport, "_pool", None), "_uds", None))


def _send_httpx(circuits: Circuits, call: OriginalCall, request: Any) -> Any:
    router = _httpx_router(circuits, call.owner)
    return adapter("http.httpx").send_guarded(router, call.send, request)


def _async_send_httpx(circuits: Circuits, call: OriginalCall, request: Any) -> Any:
    # The stack does not show an adapter whose inner transport sends from a new task.
    if (sending := adapters_request()) and sending() is request:
        return call.async_send(request)
    router = _httpx_router(circuits, call.owner)
    return adapter("http.httpx").async_send_guarded(router, call.async_send, request)


# requests


def _send_requests(circuits: Circuits, call: OriginalCall, *args: Any, **kwargs: Any) -> Any:
    router = circuits.http_router(getattr(call.owner, "socket_path", None))  # Docker's has one.
    return adapter("http.requests").send_guarded(router, call.send, *args, **kwargs)


def _patch_requests_pool(get_pool: Function) -> Function:
    """Waiting for one of the client's own connections must not count against the server."""

    @wraps(get_pool)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        pool = get_pool(*args, **kwargs)
        if getattr(pool, "block", False):
            with FaultBarrier():
                adapter("http.urllib3_hooks").watch_pool(pool)
        return pool

    return wrapper


# aiohttp


def _pass_on(request: Any, handler: Function) -> Any:
    return handler(request)


# Each stands for "no middlewares". The first also says that the connector is aiohttp's usual one.
_PLAIN_TCP, _PLAIN = (_pass_on,), [_pass_on]


def _patch_aiohttp_request(request: Function) -> Function:
    """aiohttp builds no chain for a request without middlewares, so each gets at least one."""
    tcp = sys.modules["aiohttp"].TCPConnector

    @wraps(request)
    def wrapper(
        session: Any,
        method: Any,
        str_or_url: Any,
        *,
        allow_redirects: bool = True,
        middlewares: Any = None,
        **kwargs: Any,
    ) -> Any:
        given = (session._middlewares if middlewares is None else middlewares) or (
            _PLAIN_TCP if type(session._connector) is tcp else _PLAIN
        )
        if kwargs:
            kwargs["allow_redirects"], kwargs["middlewares"] = allow_redirects, given
            return request(session, method, str_or_url, **kwargs)
        # Unpacking even an empty dict would add nearly 1% to a plain GET.
        return request(
            session, method, str_or_url, allow_redirects=allow_redirects, middlewares=given
        )

    # An `async def` would cost more. This makes `mock.patch` take it for one all the same.
    if sys.version_info >= (3, 12):
        return inspect.markcoroutinefunction(wrapper)
    vars(wrapper)["_is_coroutine"] = vars(asyncio.coroutines)["_is_coroutine"]
    return wrapper


def _patch_aiohttp_chain(build: Function) -> Function:
    """The breaker goes between the last middleware and the network."""

    @wraps(build)
    def wrapper(handler: Function, middlewares: Any) -> Any:
        try:
            if (circuits := state.circuits) is not None:
                # Reading the stack is costly, so it is left out where it could find nothing.
                if (
                    middlewares is not _PLAIN_TCP
                    or imported_credential_libraries
                    or adapters_request()
                ):
                    handler = partial(_unless_exempt, circuits, handler)
                elif not get_current().get(SUPPRESSED):
                    return MethodType(circuits.send_aiohttp, handler)  # A cheaper `partial`.
        except Exception as fault:
            state.report_fault(fault)
        return build(handler, middlewares)

    return wrapper


def _unless_exempt(circuits: Circuits, handler: Function, request: Any) -> Any:
    try:
        if not is_exempt():
            unix_socket = getattr(request.session.connector, "path", None)
            return circuits.aiohttp_sender(unix_socket)(handler, request)
    except Exception as fault:
        state.report_fault(fault)
    return handler(request)


# botocore

_listening: weakref.WeakSet[Any] = weakref.WeakSet()
_registering = ForkSafeLock()


def _patch_botocore(make_api_call: Function) -> Function:
    @wraps(make_api_call)
    def wrapper(client: Any, *args: Any, **kwargs: Any) -> Any:
        with FaultBarrier():
            if client not in _listening:
                _listen_to(client)
        return make_api_call(client, *args, **kwargs)

    return wrapper


def _listen_to(client: Any) -> None:
    # Other threads wait, since botocore may cache a list of handlers that is not yet complete.
    with _registering.value:
        for event, method in adapter("http.botocore").EVENTS.items():
            handler = partial(_on_event, weakref.ref(client), method)
            client.meta.events.register_last(event, handler, unique_id=f"tripwatch-auto-{event}")
        _listening.add(client)


def _on_event(reference: weakref.ref[Any], method: str, /, **event: Any) -> None:
    with FaultBarrier():
        botocore, circuits, client = adapter("http.botocore"), state.circuits, reference()
        if circuits is None or client is None:
            return
        if method != "admit" or not (botocore.is_guarded(client) or is_exempt()):
            handlers = botocore.Handlers(circuits.http_router(None), client.exceptions)
            getattr(handlers, method)(**event)


_HTTPX: dict[str, Function] = {
    "HTTPTransport.handle_request": partial(guarded, _send_httpx, exempt=is_httpx_exempt),
    "AsyncHTTPTransport.handle_async_request": partial(
        async_guarded, _async_send_httpx, exempt=is_httpx_exempt
    ),
}
PATCHES: dict[str, dict[str, Function]] = {
    "httpx": _HTTPX,
    "httpx2": _HTTPX,
    "requests": {
        "adapters.HTTPAdapter.send": partial(guarded, _send_requests),
        "adapters.HTTPAdapter.get_connection_with_tls_context": _patch_requests_pool,
    },
    "aiohttp": {
        "ClientSession._request": _patch_aiohttp_request,
        "client.build_client_middlewares": _patch_aiohttp_chain,
    },
    "botocore.client": {"BaseClient._make_api_call": _patch_botocore},
}
