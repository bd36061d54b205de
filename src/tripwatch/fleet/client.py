"""One namespace of one Redis: its keys, its channel and its script."""

import json
import re
import time
from contextlib import suppress
from importlib.resources import files
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tripwatch.fleet.records import FORMAT, ClockOffset, Record, read_record

TIMEOUT = 2.0

_SCRIPT = files("tripwatch.fleet").joinpath("script.lua").read_text(encoding="utf-8")


class Reply(NamedTuple):
    revision: int
    is_forgotten: bool
    """Redis has forgotten the sender, and ignored its reports."""
    records: dict[str, Record] | None
    """All the records, or None if the sender can catch up from the updates alone."""


class FleetClient:
    def __init__(self, url_or_client: "str | redis.Redis", namespace: str) -> None:
        if not isinstance(namespace, str) or not re.fullmatch(r"[\w.:/-]{1,100}", namespace):
            shown = "<a URL>" if "://" in repr(namespace) else f"{namespace!r:.120}"
            raise ValueError(
                f"namespace={shown} cannot be part of a key; give up to 100 letters, "
                "digits and . : / _ -"
            )
        self._source = url_or_client
        self.after_fork()
        self.namespace = namespace
        self.prefix = f"tripwatch:{FORMAT}:{{{namespace}}}:"
        options = self.redis.connection_pool.connection_kwargs
        self.database = int(options.get("db") or 0)
        # A server's databases share their channels.
        self.channel = f"{self.prefix}news:{self.database}"
        self.address: str = options.get("path") or (
            f"{options['host']}:{options.get('port', 6379)}"
            if "host" in options
            else getattr(options.get("connection_pool"), "service_name", "the client's address")
        )
        self.has_address = "host" in options or "path" in options
        is_secret = any("password" in key and value for key, value in options.items())
        self.public_url = (
            url_or_client if isinstance(url_or_client, str) and not is_secret else None
        )
        """The URL, if it was given one with no password in it."""

    def after_fork(self) -> None:
        """A new client, since a thread of the parent may have held the old one's lock."""
        # A client that made its own pool would take the pool's lock when it is finalised. At exit
        # that can wait for ever, since the interpreter may have stopped the thread that holds it.
        self.redis = redis.Redis(connection_pool=_pool_for(self._source))
        self._script = self.redis.register_script(_SCRIPT)

    def ask(self, **request: object) -> Reply:
        request = {"channel": self.channel, "reports": [], **request}
        answer: Any = self._script([f"{self.prefix}circuits"], [json.dumps(request)])
        revision, now, is_forgotten, *rest = answer
        if not rest:
            return Reply(revision, bool(is_forgotten), None)
        moment, records = ClockOffset(now, time.monotonic()), {}
        for name, text in zip(rest[0][::2], rest[0][1::2], strict=True):
            with suppress(ValueError):
                records[as_text(name)] = read_record(text, moment)
        return Reply(revision, bool(is_forgotten), records)

    def disconnect(self) -> None:
        self.redis.connection_pool.disconnect()


def as_text(value: bytes | str) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _pool_for(url_or_client: object) -> redis.ConnectionPool:
    """Connections of our own, since those of the application may wait for ever."""
    options: dict[str, Any] = {
        "socket_timeout": TIMEOUT,
        "socket_connect_timeout": TIMEOUT,
        "retry": Retry(NoBackoff(), 0),
        "health_check_interval": 30,
    }
    if isinstance(url_or_client, redis.Redis):
        theirs = url_or_client.connection_pool
        return redis.ConnectionPool(theirs.connection_class, **theirs.connection_kwargs | options)
    if not isinstance(url_or_client, str):
        kind = type(url_or_client)
        raise TypeError(
            f"a {kind.__module__}.{kind.__name__} cannot be used; give a URL or a redis.Redis, "
            "in async programs too, since Redis is spoken to from a thread"
        )
    # What redis-py says of a bad URL can quote the password, so its error is not even chained.
    with suppress(Exception):
        url = urlsplit(url_or_client)
        # A raw / ? or # in a password would make its first part pass for the address.
        # And redis-py would take a mistyped database for database 0.
        is_clear = re.fullmatch(r"/?[0-9]*/?", url.path) and "@" not in url.query + url.fragment
        if url.scheme == "unix" or (url.hostname and is_clear):
            pool = redis.ConnectionPool.from_url(url_or_client, **options)
            pool.connection_class(**pool.connection_kwargs)  # Refuses an unknown option now.
            return pool
    raise ValueError(
        "the Redis URL cannot be read (it is not shown, as it may hold a password); give "
        "redis://[user:password@]host[:port][/db], rediss://... or unix://path, with redis-py's "
        "options only, and percent-encode any / ? # or @ in the password"
    )
