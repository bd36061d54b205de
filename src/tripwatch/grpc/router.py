"""Which breaker a call goes through, if any. Shared by sync and asyncio."""

from collections.abc import Callable, Hashable, Iterable
from functools import lru_cache, partial
from time import monotonic
from typing import Any, Literal, TypeAlias, TypedDict

import grpc

from tripwatch import BreakerGroup
from tripwatch.adapter import (
    Breakers,
    Fields,
    check_breakers,
    check_function,
    known_options,
    printable,
)
from tripwatch.grpc.guarded_call import GuardedCall, StartTimer, copy_details

DEFAULT_BYPASS = frozenset(
    {
        "grpc.health.v1.Health",
        "grpc.reflection.v1.ServerReflection",
        "grpc.reflection.v1alpha.ServerReflection",
    }
)

Key: TypeAlias = Literal["service", "method"] | Callable[[grpc.aio.ClientCallDetails], Hashable]


class Rules(TypedDict, total=False):
    """The keyword options that the channels and `interceptors` take.

    Attributes:
        key: What picks a group's member: "service" (the default), "method", or a function of the
            call's details (`method`, `metadata` and `timeout`).
        failure_codes: The `grpc.StatusCode`s that are failures, in place of the breaker's
            `failure_on`. DEADLINE_EXCEEDED is always a timeout.
        bypass: Services (`shop.Stock`) and methods (`shop.Stock/Watch`) that are neither guarded
            nor counted. The default is `DEFAULT_BYPASS`: health checks and reflection.
    """

    key: Key
    failure_codes: Iterable[grpc.StatusCode]
    bypass: Iterable[str]


class Router:
    """`server` describes the target on spans, and `prefix` begins each service's key."""

    def __init__(
        self, breakers: Breakers, rules: Rules, server: Fields | None = None, prefix: str = ""
    ) -> None:
        check_breakers(breakers)
        known_options(rules, Rules.__annotations__)
        is_group = isinstance(breakers, BreakerGroup)
        if "key" in rules and not is_group:
            raise ValueError("key picks a member of a group; give a BreakerGroup, or leave key out")
        self._breakers: Any = breakers
        self._key: Any = _check_key(rules.get("key", "service")) if is_group else None
        codes = rules.get("failure_codes")
        self._failure_codes = None if codes is None else _check_codes(codes)
        bypass = _members("bypass", rules.get("bypass", DEFAULT_BYPASS), str, "'shop.Stock/Watch'")
        unguarded = {name.strip("/") for name in bypass}
        self._route = lru_cache(maxsize=1024)(
            partial(_route, unguarded, server or {}, self._key, prefix)
        )

    def admit(
        self, details: Any, streams: bool, start_timer: StartTimer | None
    ) -> GuardedCall | None:
        """A guarded call, None for a call left unguarded, or a `RejectedError`."""
        route = self._route(details.method)
        if route is None:
            return None
        path, key, attributes = route
        if self._key is None:
            breaker = self._breakers
        elif key is not None:
            breaker = self._breakers[key]
        else:
            breaker = self._breakers[self._key(copy_details(details, path, details.timeout))]
        # It is filled in here, which spares every unary call the cost of an `__init__`.
        call = GuardedCall()
        call.permit = permit = breaker.admit(attributes, handles_timeout=True)
        call.details, call.started, call.failure_codes = details, monotonic(), self._failure_codes
        if streams or not permit.is_plain:
            call.prepare(streams, start_timer)
        return call


def _route(
    unguarded: set[str], server: Fields, key_by: Key | None, prefix: str, path: str | bytes
) -> tuple[str, str | None, Fields] | None:
    """A method's path, its key unless a function picks that, and its attributes."""
    if isinstance(path, bytes):  # It is bytes in asyncio, and str in sync gRPC.
        path = path.decode(errors="replace")
    method = path.lstrip("/")
    service = method.rpartition("/")[0] or method
    if service in unguarded or method in unguarded:
        return None
    attributes = {"rpc.system.name": "grpc", "rpc.method": printable(method), **server}
    key = prefix + service if key_by == "service" else method if key_by == "method" else None
    return path, key, attributes


def _check_key(key: Key) -> Key:
    if not isinstance(key, str):
        check_function("key", key)
    elif key not in ("service", "method"):
        raise ValueError(f"key={key!r} is not known; give 'service', 'method' or a function")
    return key


def _check_codes(codes: object) -> frozenset[grpc.StatusCode]:
    checked = _members("failure_codes", codes, grpc.StatusCode, "grpc.StatusCode.UNAVAILABLE")
    if grpc.StatusCode.OK in checked:
        raise ValueError("failure_codes holds OK; to judge responses, give the breaker failure_if")
    return checked


def _members(option: str, value: object, kind: type, example: str) -> frozenset[Any]:
    if isinstance(value, Iterable) and not isinstance(value, str):
        members = list(value)
        if all(isinstance(member, kind) for member in members):
            return frozenset(members)
    raise TypeError(f"{option}={value!r} is not a set of {kind.__name__}; give, say, {{{example}}}")
