"""Guarding generators. The call begins at the first step and is current only during steps."""

import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from typing import Any, TypeAlias

from tripwatch.breaker.permit import Permit
from tripwatch.breaker.timeouts import Deadline
from tripwatch.core.states import SUCCESS

Begin: TypeAlias = Callable[..., tuple[Permit, Any]]
"""Given a generator function's arguments, admits the call and makes the generator."""


def guard_generator(begin: Begin) -> Callable[..., Generator[Any, Any, Any]]:
    def guarded(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        permit, generator = begin(*args, **kwargs)
        call = permit._call
        step, value = generator.send, None
        while True:
            with call:
                try:
                    item = step(value)
                except StopIteration as stop:
                    result = stop.value
                    break
                finally:
                    value = None
            if call.first_item_after is None:
                call.first_item()
            try:
                step, value = generator.send, (yield item)
            except GeneratorExit:
                call.was_left = True
                step = lambda _: _close(generator)  # noqa: E731
            except BaseException as thrown:
                step, value = generator.throw, thrown
        call.settle(SUCCESS)
        return result

    return guarded


def _close(generator: Generator[Any, Any, Any]) -> None:
    generator.close()
    raise GeneratorExit


def guard_async_generator(begin: Begin) -> Callable[..., AsyncGenerator[Any, Any]]:
    async def guarded(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        permit, generator = begin(*args, **kwargs)
        call = permit._call
        timeout = call.engine.settings.timeout
        step: Awaitable[Any] = first_step(generator)
        while True:
            with call:
                try:
                    if timeout is None:
                        item = await step
                    else:
                        async with Deadline(call, timeout):
                            item = await step
                except StopAsyncIteration:
                    break
                finally:
                    del step
            if call.first_item_after is None:
                call.first_item()
                timeout = None  # It bounds the wait for the first item, not the stream's life.
            try:
                step = generator.asend((yield item))
            except GeneratorExit:
                call.was_left = True
                step = _aclose(generator)
            except BaseException as thrown:
                step = generator.athrow(thrown)
        call.settle(SUCCESS)

    return guarded


def first_step(generator: AsyncGenerator[Any, Any]) -> Awaitable[Any]:
    """Start a generator that another one wraps, and will close."""
    # The event loop must not know of it, or the loop would close it and its wrapper at once.
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(firstiter=None, finalizer=hooks.finalizer and (lambda _: None))
    try:
        return generator.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)


async def _aclose(generator: AsyncGenerator[Any, Any]) -> None:
    await generator.aclose()
    raise GeneratorExit
