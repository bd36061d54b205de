"""The patches for HTTP clients."""

import weakref
from functools import partial, wraps
from typing import Any

from opentelemetry.context import get_current

from tripwatch._fork import ForkSafeLock
from tripwatch.auto import state
from tripwatch.auto.callers import SUPPRESSED, has_no_credential_library, is_exempt, is_httpx_exempt
from tripwatch.auto.state import Circuits
from tripwatch.auto.wrappers import (
    FaultBarrier,
    Function,
    OriginalCall,
    adapter,
    async_guarded,
    guarded,
)
from tripwatch.http.exchange import in_async_transport

# httpx and httpx2


def _send_httpx(circuits: Circuits, call: OriginalCall, request: Any) -> Any:
    return adapter("http.httpx").send_guarded(circuits.http_router, call.send, request)


def _async_send_httpx(circuits: Circuits, call: OriginalCall, request: Any) -> Any:
    return adapter("http.httpx").async_send_guarded(circuits.http_router, call.async_send, request)


# requests


def _send_requests(circuits: Circuits, call: OriginalCall, *args: Any, **kwargs: Any) -> Any:
    return adapter("http.requests").send_guarded(circuits.http_router, call.send, *args, **kwargs)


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


def _patch_aiohttp(request: Function) -> Function:
    """A request's own middlewares replace its session's, so ours is added to each request."""

    @wraps(request)
    def wrapper(session: Any, *args: Any, middlewares: Any = None, **kwargs: Any) -> Any:
        try:
            if (circuits := state.circuits) is not None and not get_current().get(SUPPRESSED):
                given = session._middlewares if middlewares is None else middlewares
                ours = circuits.aiohttp_middleware
                # Reading the stack is costly, so it is left out where it could find nothing.
                if given or in_async_transport.get() or not has_no_credential_library():
                    middlewares = *(given or ()), partial(_unless_exempt, ours)
                else:
                    middlewares = (ours,)
        except Exception as fault:
            state.report_fault(fault)
        return request(session, *args, middlewares=middlewares, **kwargs)

    return wrapper


def _unless_exempt(middleware: Function, request: Any, handler: Function) -> Any:
    return handler(request) if is_exempt() else middleware(request, handler)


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
            getattr(botocore.Handlers(circuits.http_router, client.exceptions), method)(**event)


_HTTPX: dict[str, Function] = {
    "HTTPTransport.handle_request": partial(guarded, _send_httpx, exempt=is_httpx_exempt),
    "AsyncHTTPTransport.handle_async_request": partial(async_guarded, _async_send_httpx),
}
PATCHES: dict[str, dict[str, Function]] = {
    "httpx": _HTTPX,
    "httpx2": _HTTPX,
    "requests": {
        "adapters.HTTPAdapter.send": partial(guarded, _send_requests),
        "adapters.HTTPAdapter.get_connection_with_tls_context": _patch_requests_pool,
    },
    "aiohttp": {"ClientSession._request": _patch_aiohttp},
    "botocore.client": {"BaseClient._make_api_call": _patch_botocore},
}
