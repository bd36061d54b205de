"""One call of a function that is under a fallback, or that is being replayed."""

from collections.abc import Coroutine
from typing import Any

from tripwatch.breaker.guarded import Function, GuardedFunction, Watch
from tripwatch.fallbacks.results import is_lazy, is_pending


class Attempt(Watch):
    """Its arguments, and what its own breakers made of it."""

    __slots__ = ("args", "cache_keys", "id", "kwargs")

    def __init__(
        self,
        function: GuardedFunction,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        wrapper: Function | None = None,
    ) -> None:
        super().__init__(function, wrapper)
        self.args, self.kwargs = args, kwargs
        self.cache_keys: dict[object, tuple[tuple[object, ...], int]] = {}
        self.id = deferred_id()

    def refuse_lazy(self, result: object) -> None:
        kind: type = type(result)
        # Rows that a function hands over lazily, after its own breaker has judged it, are fine.
        if is_lazy(kind) and (is_pending(kind) or not self.began):
            if isinstance(result, Coroutine):
                result.close()
            raise TypeError(
                f"{self.function.name} returned a {kind.__name__}, whose errors come too late for "
                "a fallback; put the fallback on a function that awaits the result, or that "
                "yields or collects the items"
            )


def deferred_id() -> str | None:
    """While a deferred call is being replayed, the id on its receipt. Otherwise None.

    It is the same on every replay of a call, so it can serve as an idempotency key.
    """
    attempt = Watch.current()
    return attempt.id if isinstance(attempt, Attempt) else None
