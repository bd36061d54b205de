"""The store that an application gives to its breakers."""

import os
import weakref
from typing import Any, Self

import redis

from tripwatch._exit import on_exit
from tripwatch._fork import ForkSafeLock, on_fork
from tripwatch.breaker.sharing import SharedCircuit
from tripwatch.control.service import URL_VARIABLE
from tripwatch.core import checks
from tripwatch.core.checks import Duration
from tripwatch.fleet.client import FleetClient
from tripwatch.fleet.hosts import LONGEST_HOST, find_host
from tripwatch.fleet.quorum import Quorum
from tripwatch.fleet.thread import StoreThread

DEFAULT_QUORUM = Quorum()
CLOSE_TIMEOUT = 0.5

Place = tuple[str, int, str]
"""A Redis's address, a database and a namespace."""

_stores: "weakref.WeakSet[RedisStore]" = weakref.WeakSet()
_unpickled: dict[Place, "RedisStore"] = {}
"""Kept alive, so that a worker does not connect again for each task."""
_unpickling = ForkSafeLock()


class RedisStore:
    """Shares circuits with every process that uses the same Redis and namespace.

    Make one for the process, and give it to each breaker as `store`. A background thread talks to
    Redis, so no call waits on it.

    A pickle of it holds no password. A process that loads one uses its own store for the same Redis
    and namespace, or makes one, from `TRIPWATCH_REDIS_URL` if a password or a client was given.

    Args:
        url_or_client: A `redis://`, `rediss://` or `unix://` URL, or a `redis.Redis`. The
            store opens its own connections with that client's settings, and a timeout of 2 s.
        namespace: Required. One for each service and environment, such as "checkout-staging".
        host: Processes with the same value count as one host. The default is the host name. In a
            container it is an id of the node, so that the pods of one node count once.
        quorum: How many processes must trip before the circuit opens for all.
        join_timeout: How long this constructor waits for the fleet's state, so that the first
            calls already follow it. None does not wait.
    """

    def __init__(
        self,
        url_or_client: str | redis.Redis,
        namespace: str | None = None,
        *,
        host: str | None = None,
        quorum: Quorum = DEFAULT_QUORUM,
        join_timeout: Duration | None = 0.5,
    ) -> None:
        if namespace is None:
            raise TypeError(
                "RedisStore needs a namespace, so that services which share a Redis cannot open "
                'each other\'s circuits; namespace="default" finds what was stored without one'
            )
        container = ""
        if host is None:
            host, container = find_host()
        if not (isinstance(host, str) and host.isprintable() and 0 < len(host) <= LONGEST_HOST):
            raise ValueError(
                f"host={host!r:.150} is not an id; give 1 to {LONGEST_HOST} printable characters"
            )
        if not isinstance(quorum, Quorum):
            raise TypeError(f"quorum={quorum!r} is not a Quorum; give Quorum(processes=2), say")
        wait = 0 if join_timeout is None else checks.seconds("join_timeout", join_timeout)
        self._client = FleetClient(url_or_client, namespace)
        self._quorum = quorum
        self._thread = StoreThread(self._client, host, container, quorum)
        weakref.finalize(self, self._thread.stop)
        _stores.add(self)
        self._thread.has_tried_once.wait(wait)

    @property
    def connected(self) -> bool:
        """Whether the last exchange with Redis went well."""
        return self._thread.is_connected

    def attach(self, circuit: SharedCircuit) -> None:
        """Called by a breaker that is given this store."""
        link = self._thread.attach(circuit)
        # This also keeps the store alive for as long as the breaker lives.
        circuit.subscribe(lambda change: self._thread.mark_dirty(link))

    def close(self) -> None:
        """Leave the fleet. The breakers go on working, each on its own."""
        self._thread.stop()
        self._thread.has_ended.wait(CLOSE_TIMEOUT)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        client = self._client
        return _find_or_make, (_place(client), client.has_address, client.public_url, self._quorum)

    def __repr__(self) -> str:
        return f"<RedisStore {self._client.namespace!r} at {self._client.address}>"


def _place(client: FleetClient) -> Place:
    return client.address, client.database, client.namespace


def _find_or_make(place: Place, has_address: bool, url: str | None, quorum: Quorum) -> RedisStore:
    """What a pickle becomes: this process's one store for that Redis and namespace."""
    address, database, namespace = place
    with _unpickling.value:
        same = [store for store in _stores.copy() if _place(store._client) == place]
        for store in filter(None, [_unpickled.get(place), *same]):
            if not store._thread.is_stopped:
                return store
        url = url or os.environ.get(URL_VARIABLE)
        if not url or (has_address and _place(FleetClient(url, namespace)) != place):
            raise ValueError(
                "a RedisStore's password or client is never pickled; in this process, set "
                f"{URL_VARIABLE} to a URL for database {database} at {address}"
            )
        _unpickled[place] = RedisStore(url, namespace, quorum=quorum)
        return _unpickled[place]


def _restart_all() -> None:
    for store in list(_stores):
        if not store._thread.is_stopped:
            store._client.after_fork()
            store._thread.start()


def _close_all() -> None:
    for store in list(_stores):
        store.close()


# Hooks run in the order of their registration, so the circuits have new locks by now.
on_fork(_restart_all)
on_exit(_close_all)
