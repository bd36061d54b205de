"""What is known of a function beneath a fallback, and of what it returns."""

import inspect
from collections.abc import AsyncIterator, Awaitable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import lru_cache
from io import IOBase

from tripwatch.breaker.circuit import CircuitBreaker
from tripwatch.breaker.functions import Function, is_kind
from tripwatch.telemetry.fields import function_name


class Target:
    """The function that a fallback decorates, with any breakers and other decorators on it."""

    def __init__(self, fn: Function) -> None:
        self.fn = fn
        self.name = function_name(fn)
        self.is_async = is_kind(fn, inspect.iscoroutinefunction)
        outermost = _breaker_of(fn)
        self.engine = None if outermost is None else outermost._engine
        self.guarded: list[Function] = []
        """The layers beneath it that a breaker may be guarding, ending with the body."""
        # `functools.wraps` hands `circuit_breaker` outwards, so the first layer without it is
        # what the innermost breaker guards.
        self.breakers: set[CircuitBreaker] = set()
        while (breaker := _breaker_of(fn)) is not None and hasattr(fn, "__wrapped__"):
            self.breakers.add(breaker)
            self.guarded.append(fn := fn.__wrapped__)
        self.body = fn

    def has_layer(self, fn: object) -> bool:
        return any(fn is layer for layer in self.guarded)


def _breaker_of(fn: Function) -> CircuitBreaker | None:
    breaker = getattr(fn, "circuit_breaker", None)
    return breaker if isinstance(breaker, CircuitBreaker) else None


# What `client.stream(...)` returns. The classes have no public name.
_MAKERS: tuple[Function, ...] = (contextmanager, asynccontextmanager)
_UNENTERED = tuple(type(make(list)()) for make in _MAKERS)


@lru_cache(maxsize=512)
def is_pending(kind: type) -> bool:
    """Whether such a value stands for a call that has yet to end, as gRPC's streams do."""
    return issubclass(kind, (Awaitable, *_UNENTERED)) or hasattr(kind, "add_done_callback")


@lru_cache(maxsize=512)
def is_lazy(kind: type) -> bool:
    is_stream = issubclass(kind, Iterator | AsyncIterator) and not issubclass(kind, IOBase)
    return is_stream or is_pending(kind)


def too_lazy(what: str) -> TypeError:
    return TypeError(
        f"{what}, whose errors come too late for a fallback; put the fallback on a function that "
        "awaits the result or collects the items"
    )
