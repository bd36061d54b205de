"""The store that an application gives to its breakers."""

import socket
import weakref
from typing import Self

import redis

from tripwatch._exit import on_exit
from tripwatch._fork import on_fork
from tripwatch.breaker.sharing import SharedCircuit
from tripwatch.core import checks
from tripwatch.core.checks import Duration
from tripwatch.fleet.quorum import Quorum
from tripwatch.fleet.server import DEFAULT_NAMESPACE, Server
from tripwatch.fleet.thread import StoreThread

DEFAULT_QUORUM = Quorum()
LONGEST_HOST = 128
LONGEST_GOODBYE = 0.5

_stores: "weakref.WeakSet[RedisStore]" = weakref.WeakSet()


class RedisStore:
    """Shares circuits with every process that uses the same Redis and namespace.

    Make one for the process, and give it to each breaker as `store`. A background thread talks to
    Redis, so no call waits on it.

    Args:
        url_or_client: A `redis://`, `rediss://` or `unix://` URL, or a `redis.Redis` that has a
            `socket_timeout`.
        namespace: One for each service and environment, such as "checkout-staging".
        host: Processes with the same value count as one host. The default is the host name; in
            containers, give the node's name.
        quorum: How many processes must trip before the circuit opens for all.
        join_timeout: How long this constructor waits for the fleet's state, so that the first
            calls already follow it. None does not wait.
    """

    def __init__(
        self,
        url_or_client: str | redis.Redis,
        namespace: str = DEFAULT_NAMESPACE,
        *,
        host: str | None = None,
        quorum: Quorum = DEFAULT_QUORUM,
        join_timeout: Duration | None = 0.5,
    ) -> None:
        host = socket.gethostname()[:LONGEST_HOST] if host is None else host
        if not (isinstance(host, str) and host.isprintable() and 0 < len(host) <= LONGEST_HOST):
            raise ValueError(
                f"host={host!r:.150} is not an id; give 1 to {LONGEST_HOST} printable characters"
            )
        if not isinstance(quorum, Quorum):
            raise TypeError(f"quorum={quorum!r} is not a Quorum; give Quorum(processes=2), say")
        wait = 0 if join_timeout is None else checks.seconds("join_timeout", join_timeout)
        self._server = Server(url_or_client, namespace)
        self._thread = StoreThread(self._server, host, quorum)
        weakref.finalize(self, self._thread.stop)
        _stores.add(self)
        self._thread.has_tried_once.wait(wait)

    @property
    def connected(self) -> bool:
        """Whether the last exchange with Redis went well."""
        return self._thread.health.is_connected

    def attach(self, circuit: SharedCircuit) -> None:
        """Called by a breaker that is given this store."""
        link = self._thread.attach(circuit)
        # This also keeps the store alive for as long as the breaker lives.
        circuit.subscribe(lambda change: self._thread.mark_dirty(link))

    def close(self) -> None:
        """Leave the fleet. The breakers go on working, each on its own."""
        self._thread.stop()
        self._thread.wait_for_end(LONGEST_GOODBYE)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<RedisStore {self._server.namespace!r} at {self._server.address}>"


def _restart_all() -> None:
    for store in list(_stores):
        if not store._thread.is_stopped:
            store._server.after_fork()
            store._thread.start()


def _close_all() -> None:
    for store in list(_stores):
        store.close()


# Hooks run in the order of their registration, so the circuits have new locks by now.
on_fork(_restart_all)
on_exit(_close_all)
