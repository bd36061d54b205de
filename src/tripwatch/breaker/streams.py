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
            scope = call.enter()
            try:
                try:
                    item = step(value)
                finally:
                    value = None
                    if scope is not None:
                        call.leave(scope, resumable=True)
            except StopIteration as stop:
                call.settle(SUCCESS)
                return stop.value
            except BaseException as error:
                call.raised(error)
                raise
            if call.first_item_after is None:
                call.delivered()
            try:
                step, value = generator.send, (yield item)
            except GeneratorExit:
                step = lambda _: _close(generator)  # noqa: E731
            except BaseException as thrown:
                step, value = generator.throw, thrown

    return guarded


def _close(generator: Generator[Any, Any, Any]) -> None:
    generator.close()
    raise GeneratorExit


def guard_async_generator(begin: Begin) -> Callable[..., AsyncGenerator[Any, Any]]:
    async def guarded(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        permit, generator = begin(*args, **kwargs)
        call = permit._call
        timeout = call.engine.settings.timeout
        step: Awaitable[Any] = _first_step(generator)
        while True:
            scope = call.enter()
            try:
                try:
                    if timeout is None:
                        item = await step
                    else:
                        async with Deadline(call, timeout):
                            item = await step
                finally:
                    del step
                    if scope is not None:
                        call.leave(scope, resumable=True)
            except StopAsyncIteration:
                call.settle(SUCCESS)
                return
            except BaseException as error:
                call.raised(error)
                raise
            if call.first_item_after is None:
                call.delivered()
                timeout = None  # It bounds the wait for the first item, not the stream's life.
            try:
                step = generator.asend((yield item))
            except GeneratorExit:
                step = _aclose(generator)
            except BaseException as thrown:
                step = generator.athrow(thrown)

    return guarded


def _first_step(generator: AsyncGenerator[Any, Any]) -> Awaitable[Any]:
    # Hidden from the event loop, which would otherwise close it and its wrapper at the same time.
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(firstiter=None, finalizer=hooks.finalizer and (lambda _: None))
    try:
        return generator.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)


async def _aclose(generator: AsyncGenerator[Any, Any]) -> None:
    await generator.aclose()
    raise GeneratorExit
