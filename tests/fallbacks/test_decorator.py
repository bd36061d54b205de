import asyncio
import gc
import inspect
import logging
import threading
import weakref
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import MISSING, dataclass
from types import MappingProxyType
from unittest.mock import Mock, sentinel

import httpx
import pytest
import requests

from tests.support import boom, fail
from tripwatch import CircuitOpenError, fallback
from tripwatch.fallbacks import Default, LastGood


@pytest.fixture
def tripped(make_breaker):
    breaker = make_breaker()
    fail(breaker, 3)
    return breaker


def passes(error, *args, **kwargs):
    raise error


def test_while_open_the_handler_answers_and_the_function_does_not_run(tripped):
    ran = []
    guarded = fallback(lambda *args, **kwargs: (args, kwargs))(tripped(ran.append))
    (error, argument), keywords = guarded(1, error="mine", self=2)
    assert isinstance(error, CircuitOpenError)
    assert (argument, keywords, ran) == (1, {"error": "mine", "self": 2}, [])


def test_while_closed_results_and_failures_pass_through(make_breaker):
    guarded = fallback(Default("spare"))(make_breaker()(lambda action: action()))
    assert guarded(lambda: "real") == "real"
    with pytest.raises(ConnectionError):
        guarded(boom)


async def test_a_coroutine_takes_sync_and_async_handlers(tripped):
    async def later(error, sku):
        await asyncio.sleep(0)
        return f"spare {sku}"

    @fallback(passes, later)
    @tripped
    async def price(sku): ...

    assert inspect.iscoroutinefunction(price)
    assert await price("a") == "spare a"


def test_after_the_last_handler_the_same_error_is_raised():
    error = ConnectionError()
    with pytest.raises(ConnectionError) as caught:
        fallback(passes, LastGood(shared=True), on=OSError)(boom)(error)
    assert caught.value is error
    assert "passes" not in [entry.name for entry in caught.traceback]


def test_a_handlers_own_error_reaches_the_caller_and_ends_the_chain(tripped):
    with pytest.raises(ZeroDivisionError) as caught:
        fallback(lambda error: 1 / 0, Default(1))(tripped(boom))()
    assert isinstance(caught.value.__context__, CircuitOpenError)


@pytest.mark.parametrize("on", [OSError, (KeyError, OSError), lambda error: "down" in str(error)])
def test_on_selects_errors(make_breaker, on):
    guarded = fallback(Default("spare"), on=on)(make_breaker()(boom))
    assert guarded() == "spare"
    with pytest.raises(ValueError):
        guarded(ValueError())


def test_a_fault_in_on_leaves_the_caller_its_own_error(make_breaker, signals):
    with pytest.raises(ConnectionError):
        fallback(Default(1), on=lambda error: 1 / 0)(make_breaker()(boom))()
    assert signals.logs[-1]["event"] == "circuit_breaker.fault"


def test_an_error_that_its_own_breaker_ignores_is_never_hidden(make_breaker):
    guarded = fallback(Default("spare"), on=Exception)(make_breaker(ignore=ValueError)(boom))
    assert guarded(OSError()) == "spare"
    with pytest.raises(ValueError):
        guarded(ValueError())


def test_what_an_unrelated_breaker_ignores_is_answered(make_breaker):
    inner = make_breaker("inner", ignore=TimeoutError)
    work = make_breaker()(lambda: inner.call(boom, TimeoutError()))
    assert fallback(Default("spare"), on=TimeoutError)(work)() == "spare"


async def test_cancellation_is_never_hidden(make_breaker):
    @fallback(Default(1), on=BaseException)
    @make_breaker()
    async def cancelled():
        raise asyncio.CancelledError

    with pytest.raises(asyncio.CancelledError):
        await cancelled()


async def test_a_task_group_of_rejections_falls_back_and_a_mixed_one_does_not(tripped):
    async def work(error=None):
        boom(error)

    @fallback(Default("spare"))
    async def page(*others):
        async with asyncio.TaskGroup() as group:
            for each in (tripped.acall(work), *others):
                group.create_task(each)

    assert await page(tripped.acall(work)) == "spare"
    with pytest.raises(ExceptionGroup):
        await page(work(KeyError()))


def test_a_rejection_on_another_thread_falls_back(tripped, signals):
    with ThreadPoolExecutor(1) as pool:
        assert fallback(Default(1))(lambda: pool.submit(tripped.call, boom).result())() == 1
    assert signals.value("fallbacks", name="test") == 1


def test_methods_of_every_kind_keep_their_names(tripped):
    class Shop:
        @fallback(lambda error, self: self)
        @tripped
        def plain(self):
            """Its words."""

        @fallback(lambda error, cls: cls)
        @tripped
        @classmethod
        def of_class(cls): ...

    shop = Shop()
    assert (shop.plain(), shop.of_class()) == (shop, Shop)
    assert (Shop.plain.__name__, Shop.plain.__doc__) == ("plain", "Its words.")
    assert Shop.plain.circuit_breaker is tripped


def rows():
    yield 1


async def async_rows():
    yield 1


@pytest.mark.parametrize("generator", [rows, async_rows])
def test_a_generator_function_refuses_a_fixed_answer(make_breaker, generator):
    with pytest.raises(TypeError, match="collects the items"):
        fallback(Default([]))(make_breaker()(generator))


@pytest.mark.parametrize(
    "make", [rows, async_rows, Future, contextmanager(rows), lambda: asyncio.sleep(0)]
)
def test_a_lazy_result_is_refused(make):
    with pytest.raises(TypeError, match="too late for a fallback"):
        fallback(Default(None))(lambda: make())()


def test_a_guarded_function_may_hand_its_rows_over_lazily(make_breaker):
    breaker = make_breaker()
    guarded = fallback(LastGood(shared=True), Default([]))(breaker(lambda: iter([1, 2])))
    assert list(guarded()) == [1, 2]
    breaker.force_open()
    assert guarded() == []


def test_a_sync_function_refuses_an_async_handler(tripped):
    with pytest.raises(TypeError, match="nothing would await"):
        fallback(asyncio.sleep)(boom)
    with pytest.raises(TypeError, match="nothing would await"):
        fallback(lambda error: asyncio.sleep(0))(tripped(boom))()


@pytest.mark.parametrize(
    ("misuse", "advice"),
    [
        (lambda: fallback(), "no handler"),
        (lambda: fallback(None), r"Default\(value\)"),
        (lambda: fallback(LastGood), "LastGood.key"),
        (lambda: fallback(Default(1), OSError), "on="),
        (lambda: fallback(Default(1), on="OSError"), "exception class"),
        (lambda: fallback(boom)("sku"), "parentheses"),
    ],
)
def test_misuse_names_the_fix(misuse, advice):
    with pytest.raises(TypeError, match=advice):
        misuse()


def test_each_caller_gets_its_own_default_but_a_sentinel_is_itself(tripped):
    guarded = fallback(Default({"rows": []}))(tripped(boom))
    guarded()["rows"].append(1)
    assert guarded() == {"rows": []}
    nothing = object()
    assert fallback(Default(nothing))(tripped(boom))() is nothing


@pytest.mark.parametrize("handler", [Default(1), passes])
def test_no_argument_is_left_to_the_collector(tripped, handler):
    class Large: ...

    guarded = fallback(handler)(tripped(boom))
    gc.disable()
    try:
        watched = weakref.ref(large := Large())
        try:
            guarded(large)
        except CircuitOpenError:
            assert handler is passes
        del large
        assert watched() is None
    finally:
        gc.enable()


@dataclass
class Page:
    items: list
    x: object


@pytest.mark.parametrize("x", [object(), threading.Lock(), MappingProxyType({}), lambda: 1])
def test_a_part_that_has_no_equal_copy_does_not_make_the_whole_default_shared(tripped, x):
    as_dict = fallback(Default({"items": [], "x": x}))(tripped(boom))
    as_page = fallback(Default(Page([], x)))(tripped(boom))
    as_dict()["items"].append(1), as_page().items.append(1)
    assert (as_dict()["items"], as_page().items) == ([], [])
    assert as_dict()["x"] is x and as_page().x is x


class Cart:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class SlottedCart:
    __slots__ = ("items",)

    def __init__(self):
        self.items = []


@pytest.mark.parametrize("value", [Cart(items=[]), Cart(items=deque()), SlottedCart()])
def test_each_caller_gets_its_own_plain_object_that_holds_data(tripped, value):
    cart = fallback(Default(value))(tripped(boom))
    cart().items.append("ada's")
    assert list(cart().items) == []


@pytest.mark.parametrize(
    "shared",
    [
        *(Cart(name="free", limit=0), sentinel.MISSING, MISSING, logging.getLogger("shop")),
        *(Cart(items=[], lock=threading.Lock()), requests.Session(), httpx.Client(), Mock()),
    ],
)
def test_a_constant_or_a_client_is_not_copied(tripped, shared):
    assert fallback(Default(shared))(tripped(boom))() is shared


class Row:
    """Some ORMs let every row be awaited."""

    def __await__(self):
        yield from ()
        return self


async def test_a_result_that_can_be_awaited_is_an_ordinary_result(make_breaker):
    async def fetch():
        return Row()

    breaker = make_breaker()
    cached = fallback(LastGood(shared=True))
    awaited, plain = cached(breaker(fetch)), cached(breaker(lambda: Row()))
    for _ in ("closed", "open"):
        assert (type(await awaited()), type(plain())) == (Row, Row)
        breaker.force_open()
    assert type(fallback(lambda error: Row())(breaker(boom))()) is Row
