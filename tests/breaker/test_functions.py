import asyncio
import concurrent.futures
import functools
import gc
import inspect
import io
from contextlib import asynccontextmanager, contextmanager, nullcontext

import pytest
from opentelemetry.trace import get_current_span

from tests.contract import MARKER, call_spans, everything
from tests.support import counts


def passing_through(fn):
    return functools.wraps(fn)(lambda *args: fn(*args))


def test_the_decorator_keeps_the_kind_name_and_signature(make_breaker):
    def plain(a: int, *, b="x") -> str: ...
    async def coroutine(a): ...
    def generator(a):
        yield

    async def async_generator(a):
        yield

    kinds = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
    for fn in (plain, coroutine, generator, async_generator):
        guarded = make_breaker()(fn)
        assert (guarded.__name__, inspect.signature(guarded)) == (
            fn.__name__,
            inspect.signature(fn),
        )
        assert [kind(guarded) for kind in kinds] == [kind(fn) for kind in kinds]


def test_no_argument_name_is_reserved(make_breaker):
    arguments = {"fn": 1, "self": 2, "engine": 3, "func": 4}
    for breaker in (make_breaker(), make_breaker(timeout=60)):
        assert breaker.call(dict, **arguments) == breaker(dict)(**arguments) == arguments


async def test_every_sort_of_method_and_callable_object_is_guarded(make_breaker):
    breaker = make_breaker()

    class Client:
        @breaker
        @classmethod
        def of_class(cls):
            return cls

        @breaker
        @staticmethod
        def static():
            return 1

        async def __call__(self):
            return 2

    assert (Client().of_class(), Client().static(), await breaker(Client())()) == (Client, 1, 2)
    assert counts(breaker) == {"success": 3}


def test_a_returned_coroutine_is_no_success(make_ready):
    async def fetch(): ...

    breaker = make_ready()
    with pytest.raises(TypeError, match="acall"):
        breaker.call(lambda: fetch())
    assert (breaker.state, counts(breaker)["ignored"]) == ("half_open", 1)


async def test_acall_on_a_plain_function_is_the_callers_mistake(make_breaker):
    breaker = make_breaker()
    with pytest.raises(TypeError, match=r"breaker\.call"):
        await breaker.acall(int)
    assert counts(breaker) == {"ignored": 1}


async def test_generators_behind_call_or_another_decorator_are_judged_by_iteration(make_breaker):
    def rows():
        yield 1
        raise OSError

    async def async_rows():
        yield 1
        raise OSError

    breaker = make_breaker()
    with pytest.raises(OSError):
        list(breaker.call(rows))
    with pytest.raises(OSError):
        [row async for row in breaker(passing_through(async_rows))()]
    breaker.call(rows)
    assert counts(breaker) == {"failure": 2, "ignored": 1}


@contextmanager
def connection(error=None):
    if error:
        raise error
    yield "connection"


@asynccontextmanager
async def async_connection(wait=0):
    await asyncio.sleep(wait)
    yield "connection"


def test_a_returned_context_manager_is_judged_as_it_is_entered(make_breaker, clock):
    breaker = make_breaker(slow_after=1)
    manager = breaker(connection)()
    clock.advance(5)
    assert counts(breaker) == {}
    with pytest.raises(KeyError), manager as got:
        raise KeyError(got)
    with pytest.raises(OSError), breaker.call(connection, OSError()):
        pass
    breaker.call(connection)
    assert got == "connection"
    assert counts(breaker) == {"success": 1, "failure": 1, "ignored": 1}


async def test_entering_an_async_context_manager_has_the_timeout(make_breaker):
    breaker = make_breaker(timeout=0.5)
    async with breaker.call(async_connection) as got:
        assert got == "connection"
    with pytest.raises(TimeoutError):
        async with breaker.call(async_connection, 60):
            pass
    assert counts(breaker) == {"success": 1, "timeout": 1}


class Lease:
    def __enter__(self): ...
    def __exit__(self, *error): ...


@pytest.mark.parametrize("result", [io.BytesIO(), Lease(), nullcontext()])
def test_any_other_context_manager_is_returned_as_it_is(make_breaker, result):
    breaker = make_breaker()
    assert breaker.call(lambda: result) is result and counts(breaker) == {"success": 1}


def test_a_returned_context_manager_still_decorates(make_breaker):
    assert make_breaker().call(connection)(lambda: 1)() == 1


async def test_asyncio_still_logs_a_returned_futures_lost_error(make_breaker):
    breaker, logged = make_breaker(), []
    asyncio.get_running_loop().set_exception_handler(lambda _, what: logged.append(what["message"]))
    breaker.call(asyncio.Future).set_exception(OSError())
    await asyncio.sleep(0)
    gc.collect()
    assert counts(breaker) == {"failure": 1}
    assert logged == ["Future exception was never retrieved"]


async def test_the_calls_span_is_current_while_guarded_code_runs(make_breaker, signals):
    async def current():
        return get_current_span()

    breaker = make_breaker()
    seen = [breaker.call(get_current_span), await breaker.acall(current)]
    with breaker.guard():
        seen.append(get_current_span())
    assert [span.context for span in seen] == [span.context for span in call_spans(signals)]
    assert not get_current_span().get_span_context().is_valid


def test_a_partial_is_named_without_its_arguments(make_breaker, signals):
    make_breaker().call(functools.partial(inspect.cleandoc, MARKER))
    assert call_spans(signals)[0].attributes["code.function.name"] == "inspect.cleandoc"
    assert MARKER not in everything(signals)


def test_one_guard_cannot_be_entered_twice_at_once(make_breaker):
    guard = make_breaker().guard()
    with guard, pytest.raises(RuntimeError, match="in use"), guard:
        pass


@pytest.mark.parametrize("make_future", [asyncio.Future, concurrent.futures.Future])
async def test_a_returned_future_is_judged_when_it_ends(make_breaker, make_future):
    breaker = make_breaker()
    good, bad, dropped = (breaker.call(make_future) for _ in range(3))
    assert counts(breaker) == {}
    good.set_result(1), bad.set_exception(OSError()), dropped.cancel()
    await asyncio.sleep(0)
    assert counts(breaker) == {"success": 1, "failure": 1, "ignored": 1}


async def test_passing_a_result_in_place_of_a_function_counts_nothing(make_breaker):
    breaker = make_breaker()
    with pytest.raises(TypeError, match="not a Future"):
        await breaker.acall(asyncio.Future())
    with pytest.raises(TypeError, match="not a int"):
        breaker.call(1)
    assert counts(breaker) == {}
