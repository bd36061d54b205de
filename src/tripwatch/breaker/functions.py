"""Guarding functions of every kind."""

import asyncio
import concurrent.futures
import inspect
from collections.abc import Callable, Coroutine
from contextvars import ContextVar
from functools import partial, wraps
from types import AsyncGeneratorType, GeneratorType
from typing import Any, Protocol

from tripwatch.breaker.call import Call, admit
from tripwatch.breaker.engine import Engine
from tripwatch.breaker.managers import GuardedManager, is_lazy_manager
from tripwatch.breaker.permit import Permit
from tripwatch.breaker.streams import guard_async_generator, guard_generator
from tripwatch.breaker.timeouts import Deadline, refuse_timeout, run_on_worker
from tripwatch.core.states import CLOSED, IGNORED, SUCCESS, TIMEOUT
from tripwatch.telemetry.fields import function_name

Function = Callable[..., Any]

_FUTURES = (asyncio.Future, concurrent.futures.Future)
_SYNC_GENERATOR = "a sync generator", "an async generator"
_non_lazy_types: set[type] = set()


class Run:
    """One time that a breaker was asked to run a function that a fallback is watching."""

    fn: Function
    call: Call | None = None
    """None if the breaker rejected it."""
    returned = False


class _Watch(Protocol):
    watched_ids: frozenset[int]
    runs: list[Run]
    abandoned: "list[ThreadedRun] | None"
    """During a replay it collects the runs that time out, so that the replay learns their end."""


watching: ContextVar[_Watch | None] = ContextVar("watching", default=None)


def _new_run(watch: _Watch, fn: Function) -> Run | None:
    if id(fn) not in watch.watched_ids:
        return None
    watch.runs.append(run := Run())
    run.fn = fn
    return run


class ThreadedRun(concurrent.futures.Future[Any]):
    """A run of `fn` on another thread, which goes on even if its caller stops waiting."""

    def __init__(self, fn: Function) -> None:
        super().__init__()
        self.fn = fn

    def run(self, work: Callable[[], Any]) -> Any:
        if not self.set_running_or_notify_cancel():
            return None
        try:
            self.set_result(result := work())
        except BaseException as error:
            self.set_exception(error)
            raise
        return result


def _run_with_timeout(call: Call, timeout: float, fn: Function, work: Callable[[], Any]) -> Any:
    if (watch := watching.get()) is None or (abandoned := watch.abandoned) is None:
        return run_on_worker(call, timeout, work)
    threaded = ThreadedRun(fn)
    try:
        return run_on_worker(call, timeout, partial(threaded.run, work))
    finally:
        if call.outcome is TIMEOUT:
            abandoned.append(threaded)


def run(engine: Engine, fn: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    settings = engine.settings
    timeout = settings.timeout
    watched = (watch := watching.get()) and _new_run(watch, fn)
    call = admit(engine, fn, timeout is not None)
    if watched:
        watched.call = call
    # This is `with call:` written out, which saves a fifth of the cost of the commonest call.
    scope = None if call.span is None and call.state is CLOSED else call.enter()
    try:
        try:
            if timeout is not None:
                result = _run_with_timeout(call, timeout, fn, partial(fn, *args, **kwargs))
            else:
                result = fn(*args, **kwargs) if kwargs else fn(*args)
        finally:
            if scope is not None:
                call.leave(scope)
    except BaseException as error:
        call.raised(error)
        raise
    if watched:
        watched.returned = True
    if type(result) not in _non_lazy_types and _is_lazy(type(result)):
        return _follow(call, fn, result)
    if settings.failure_if is None:
        call.settle(SUCCESS)
    else:
        call.returned(result)
    return result


async def arun(engine: Engine, fn: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    timeout = engine.settings.timeout
    watched = (watch := watching.get()) and _new_run(watch, fn)
    with admit(engine, fn) as call:
        if watched:
            watched.call = call
        try:
            pending = fn(*args, **kwargs)
            if not inspect.isawaitable(pending):
                call.settle(IGNORED)
                raise TypeError(f"{function_name(fn)} gave nothing to await; use breaker.call")
            if timeout is None:
                result = await pending
            else:
                async with Deadline(call, timeout):
                    result = await pending
        finally:
            pending = None  # A failed future holds its error, whose traceback holds this frame.
    if watched:
        watched.returned = True
    call.returned(result)
    return result


def _is_lazy(kind: type) -> bool:
    if kind in (GeneratorType, AsyncGeneratorType) or issubclass(kind, (Coroutine, *_FUTURES)):
        return True
    if is_lazy_manager(kind):
        return True
    if len(_non_lazy_types) >= 512:  # Mocks make a class for each instance.
        _non_lazy_types.clear()
    _non_lazy_types.add(kind)
    return False


def _follow(call: Call, fn: Function, result: Any) -> Any:
    """The function returned work that has not been done yet, which is no success."""
    permit = Permit(call)
    if isinstance(result, Coroutine):
        result.close()
        permit.ignore()
        raise TypeError(
            f"{function_name(fn)} returned a coroutine, which a sync call cannot judge; "
            "use `await breaker.acall(...)`, or make it `async def`"
        )
    if isinstance(result, _FUTURES):
        _refuse_if_timed(permit, "a returned future", "a function that waits for it")
        result.add_done_callback(partial(_judge_future, permit))
        return result
    if is_lazy_manager(type(result)):
        return GuardedManager(permit, result)
    if isinstance(result, AsyncGeneratorType):
        return guard_async_generator(lambda: (permit, result))()
    if is_kind(inspect.unwrap(fn), inspect.isgeneratorfunction):
        _refuse_if_timed(permit, *_SYNC_GENERATOR)
        return guard_generator(lambda: (permit, result))()
    call.returned(result)  # A plain function did its work, and hands the rows over lazily.
    return result


def _judge_future(permit: Permit, future: Any) -> None:
    if future.cancelled():
        permit.record_error(asyncio.CancelledError())
    # After `exception()`, asyncio would not log an error that nobody awaits.
    elif (error := getattr(future, "_exception", None) or future.exception()) is not None:
        permit.record_error(error)
    else:
        permit.record_result(future.result())


def is_kind(fn: object, test: Callable[[object], bool]) -> bool:
    """Whether the test holds for a function, or for an object's `__call__`."""
    return test(fn) or test(type(fn).__call__)


def _refuse_if_timed(permit: Permit, form: str, instead: str) -> None:
    try:
        refuse_timeout(permit._call.engine, form, instead)
    except TypeError:
        permit.ignore()
        raise


def decorate(engine: Engine, fn: Function) -> Function:
    def begin(*args: Any, **kwargs: Any) -> tuple[Permit, Any]:
        generator = fn(*args, **kwargs)
        if isinstance(generator, GeneratorType):
            refuse_timeout(engine, *_SYNC_GENERATOR)
        return Permit(admit(engine, fn)), generator

    async def guarded_coroutine(*args: Any, **kwargs: Any) -> Any:
        return await arun(engine, fn, args, kwargs)

    def guarded(*args: Any, **kwargs: Any) -> Any:
        return run(engine, fn, args, kwargs)

    if is_kind(fn, inspect.isgeneratorfunction):
        refuse_timeout(engine, *_SYNC_GENERATOR)
        return wraps(fn)(guard_generator(begin))
    if is_kind(fn, inspect.isasyncgenfunction):
        return wraps(fn)(guard_async_generator(begin))
    return wraps(fn)(guarded_coroutine if is_kind(fn, inspect.iscoroutinefunction) else guarded)
