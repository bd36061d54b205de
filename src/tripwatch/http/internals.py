"""Every private attribute of a client library that the adapters use.

None of these has a public equivalent. A test calls each one on the installed library, and each
extra has an upper bound on its library's major version.
"""

from collections.abc import Callable, Iterable
from math import inf
from socket import socket
from typing import Any

# httpx and httpx2


def transports_of(client: Any) -> list[Any]:
    """A client's own transport, and those of its proxies and mounts."""
    return [client._transport, *filter(None, client._mounts.values())]


def wrap_transports(client: Any, wrap: Callable[[Any], Any]) -> None:
    client._transport = wrap(client._transport)
    client._mounts = {pattern: each and wrap(each) for pattern, each in client._mounts.items()}


def transport_for(client: Any, url: object) -> Any:
    return client._transport_for_url(url)


def decompressor_of(response: Any) -> Any:
    """The decoder that a response has chosen for its body, or None if it has none to run."""
    decoder = getattr(response, "_decoder", None)
    return None if type(decoder).__name__ == "IdentityDecoder" else decoder


# urllib3


def socket_of(response: Any) -> socket:
    # `response.connection.sock` is gone if the server said `Connection: close`.
    found: socket = response._fp.fp.raw._sock
    return found


def pool_of(response: Any) -> Any:
    return response._pool


# aiohttp

LAST_HANDLER = "_connect_and_send_request"
"""The name of the handler that the last middleware is given."""


def middlewares_of(session: Any) -> Iterable[object]:
    return session._middlewares or ()


def must_wait_for_pool(request: Any) -> bool:
    connector = request.session.connector
    return bool(connector._available_connections(request.connection_key) <= 0)


def has_room_in_pool(request: Any) -> bool:
    """A quick test that counts every host's connections. If it fails, ask `must_wait_for_pool`."""
    connector = request._session._connector
    used = len(connector._acquired)
    return used < (connector._limit or inf) and used < (connector._limit_per_host or inf)


def was_reading_whole_body(error: Any) -> bool:
    """Whether `error`, which is being handled, was caught by a response's `read`."""
    return bool(error.__traceback__.tb_frame.f_code.co_qualname == "ClientResponse.read")


def traces_of(request: Any) -> list[Any]:
    """The list of traces that the connector will notify while it connects this request."""
    traces: list[Any] = request._traces
    return traces
