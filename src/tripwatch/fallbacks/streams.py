"""Running a generator up to its first item, which is as long as a fallback can take its place."""

from collections.abc import AsyncGenerator, AsyncIterable, Generator, Iterable
from typing import Any, Self

from tripwatch.breaker.guarded import first_step


class Started:
    """An iterator whose first item is ready. `yield from` reaches the original through it."""

    def __init__(self, items: Iterable[Any]) -> None:
        self._items = iter(items)
        self._first: list[Any] = []
        try:
            self._first.append(next(self._items))
        except StopIteration as stop:
            self._items = _returning(stop.value)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return self._first.pop() if self._first else next(self._items)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._items, name)  # `send`, `throw` and `close`.


def _returning(value: object) -> Generator[Any, Any, object]:
    yield from ()
    return value


async def start(items: Any, is_async: bool) -> Any:
    """A `Started`, or for async items their generator and a list of its first item, if any."""
    if not is_async:
        return Started(items)
    generator = items if isinstance(items, AsyncGenerator) else _as_generator(items)
    try:
        return generator, [await first_step(generator)]
    except StopAsyncIteration:
        return generator, []


async def _as_generator(items: AsyncIterable[Any]) -> AsyncGenerator[Any, Any]:
    async for item in items:
        yield item
