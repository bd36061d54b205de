import asyncio
import itertools
import threading
import weakref
from collections import namedtuple
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal

import pytest
import tenacity
from google.protobuf.wrappers_pb2 import StringValue

from tests.support import boom, fail, run_python
from tripwatch import fallback
from tripwatch.fallbacks import Default, LastGood, names

NOTHING = "nothing kept"


@pytest.fixture
def breaker(make_breaker):
    return make_breaker()


@pytest.fixture
def cached(breaker):
    def decorate(function, **options):
        return fallback(LastGood(shared="key" not in options, **options), Default(NOTHING))(
            breaker(function)
        )

    return decorate


def test_the_newest_answer_is_served_until_it_is_too_old(cached, breaker, clock, signals):
    price = cached(iter([1, 2]).__next__, max_age=timedelta(minutes=1), clock=clock)
    assert [price(), price()] == [1, 2]
    breaker.force_open()
    clock.advance(59)
    assert price() == 2
    assert signals.spans[-1].attributes[names.ANSWER_AGE] == 59
    clock.advance(2)
    assert price() == NOTHING


async def test_a_coroutines_answer_is_kept_even_when_it_is_none(cached, breaker):
    rest = cached(asyncio.sleep)
    await rest(0)
    breaker.force_open()
    assert await rest(0) is None


def test_the_least_recently_used_answer_makes_room(cached, breaker):
    double = cached(lambda n: n * 2, max_size=2)
    for n in (1, 2, 1, 3):
        double(n)
    breaker.force_open()
    assert [double(1), double(2), double(3)] == [2, NOTHING, 6]


@dataclass(frozen=True)
class Query:
    term: object
    user: str = field(default="", compare=False)


Pair = namedtuple("Pair", "left right")
NOON = datetime(2020, 1, 1, 12, tzinfo=UTC)


@pytest.mark.parametrize(
    ("mine", "yours"),
    [
        (1, True),
        (1, 1.0),
        (0.0, -0.0),
        ((1,), (True,)),
        ((1, 2), [1, 2]),
        (Pair(1, 2), Pair(1.0, 2)),
        ({"id": 1}, {"id": True}),
        ({1}, {True}),
        (Decimal("1.0"), Decimal("1.00")),
        (NOON, NOON.astimezone(timezone(timedelta(hours=1)))),
        (Query(1), Query(True)),
        (Query(1, "me"), Query(1, "you")),
        (StringValue(value="me"), StringValue(value="you")),
        (object(), object()),
    ],
)
def test_one_caller_never_gets_anothers_answer(cached, breaker, mine, yours):
    find = cached(lambda what: "mine")
    find(mine)
    find(what=mine)
    breaker.force_open()
    assert [find(mine), find(what=mine)] == ["mine", "mine"]
    assert [find(yours), find(what=yours)] == [NOTHING, NOTHING]


def test_functions_and_instances_that_share_a_cache_keep_their_own_answers(breaker):
    spare = fallback(LastGood(shared=True), Default(NOTHING))

    class Account:
        @spare
        @breaker
        def balance(self):
            return 10

    mine, yours = Account(), Account()
    first, second = (spare(breaker(lambda: "first")) for _ in range(2))
    mine.balance(), first()
    breaker.force_open()
    assert [mine.balance(), yours.balance(), first(), second()] == [10, NOTHING, "first", NOTHING]


def test_key_adds_an_identity_and_without_one_nothing_is_served(cached, breaker):
    user = ContextVar("user")
    inbox = cached(lambda: user.get("nobody"), key=user.get)
    assert inbox() == "nobody"
    token = user.set("me")
    inbox()
    breaker.force_open()
    assert inbox() == "me"
    user.set("you")
    assert inbox() == NOTHING
    user.reset(token)
    assert inbox() == NOTHING


def test_the_key_is_taken_before_the_function_changes_its_arguments(cached, breaker):
    take = cached(lambda items: items.pop())
    take([1, 2])
    breaker.force_open()
    assert [take([1, 2]), take([1])] == [2, NOTHING]


def holds_itself():
    items = []
    items.append(items)
    return items


class BadHash:
    __hash__ = boom


@pytest.mark.parametrize("argument", [bytearray(b"a"), holds_itself(), BadHash(), iter([1])])
def test_an_argument_with_no_key_means_no_caching_and_one_warning(
    cached, breaker, signals, argument
):
    find = cached(lambda what: "real")
    assert [find(argument), find(argument)] == ["real", "real"]
    breaker.force_open()
    assert find(argument) == NOTHING
    assert [each["event"] for each in signals.logs].count(names.UNCACHED_EVENT) == 1


def test_a_caller_who_changes_its_result_does_not_change_the_kept_one(cached, breaker):
    @dataclass
    class Cart:
        items: list

    cart = cached(lambda: {"cart": Cart([1]), "name": StringValue(value="a")})
    cart()["cart"].items.append(2)
    breaker.force_open()
    cart()["cart"].items.append(3)
    assert cart() == {"cart": Cart([1]), "name": StringValue(value="a")}


@pytest.mark.parametrize("part", [iter([1]), Future(), threading.Lock()])
def test_a_result_that_cannot_be_copied_is_returned_and_not_kept(cached, breaker, part):
    find = cached(lambda: [part])
    assert find()[0] is part
    breaker.force_open()
    assert find() == NOTHING


@pytest.mark.parametrize("timeout", [None, 60])
def test_a_result_that_failure_if_condemns_does_not_replace_the_good_one(cached, breaker, timeout):
    breaker.reconfigure(failure_if=lambda status: status == 503, timeout=timeout)
    get = cached(iter([200, 503, 503, 503]).__next__)
    assert [get() for _ in range(5)] == [200, 503, 503, 503, 200]
    assert breaker.state == "open"


def test_a_result_that_could_not_be_judged_is_not_kept(cached, breaker):
    breaker.reconfigure(failure_if=boom)
    get = cached(lambda: 503)
    get()
    breaker.force_open()
    assert get() == NOTHING


def test_a_slow_answer_is_kept(cached, breaker, clock):
    breaker.reconfigure(slow_after=1)
    get = cached(lambda: clock.advance(2) or "late")
    assert [get() for _ in range(4)] == ["late"] * 4
    assert breaker.state == "open"


def test_only_the_functions_own_result_is_judged(cached, breaker, make_breaker):
    inner = make_breaker("inner")

    def page():
        fail(inner)
        return "made without the extras"

    page = cached(page)
    page()
    breaker.force_open()
    assert page() == "made without the extras"


def test_a_stand_in_from_a_fallback_on_the_same_function_is_not_kept(breaker):
    steps = iter([lambda: "real", boom])
    inner = fallback(Default("spare"), on=OSError)(breaker(lambda: next(steps)()))
    get = fallback(LastGood(shared=True))(inner)
    assert [get(), get()] == ["real", "spare"]
    breaker.force_open()
    assert get() == "real"


def test_an_answer_that_took_a_retry_is_kept(breaker):
    steps = iter([boom, lambda: "second try"])
    retrying = tenacity.retry(retry=tenacity.retry_if_exception_type(ConnectionError))
    get = fallback(LastGood(shared=True))(retrying(breaker(lambda: next(steps)())))
    get()
    breaker.force_open()
    assert get() == "second try"


async def test_one_tasks_failure_does_not_spoil_anothers_answer(cached, breaker):
    async def get(good):
        await asyncio.sleep(0)
        return "good" if good else boom()

    get = cached(get)
    await asyncio.gather(get(False), get(True), get(False), return_exceptions=True)
    breaker.force_open()
    assert await get(True) == "good"


def test_threads_share_a_small_cache():
    ticks = itertools.count()
    echo = fallback(LastGood(max_size=4, shared=True), on=OSError)(
        lambda n: [n] if next(ticks) % 3 else boom()
    )

    def work(start):
        for n in range(start, start + 2000):
            with suppress(ConnectionError):
                assert echo(n % 7) == [n % 7]

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


@pytest.mark.parametrize(
    "option",
    [{"max_age": 0}, {"max_size": 0}, {"key": "user"}, {"max_bytes": 0}, {"shared": "yes"}],
)
def test_a_bad_option_is_named(option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        LastGood(**option)


def test_a_child_forked_while_another_thread_holds_the_cache_can_use_it():
    run_python("""
        import os, signal, threading, time
        from tripwatch import CircuitBreaker, fallback
        from tripwatch.fallbacks import LastGood

        def clock():
            if threading.current_thread().name == "other":
                inside.set(), time.sleep(60)
            return 0

        breaker, inside = CircuitBreaker("b"), threading.Event()
        double = fallback(LastGood(clock=clock, shared=True))(breaker(lambda x: 2 * x))
        threading.Thread(target=double, args=(1,), name="other", daemon=True).start()
        inside.wait()
        if os.fork() == 0:
            signal.alarm(30)
            double(2), breaker.force_open()
            os._exit(double(2))
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 4
    """)


def test_whose_answer_it_is_must_be_chosen():
    with pytest.raises(TypeError, match="key= or shared=True") as caught:
        LastGood(max_age=60)
    assert len(str(caught.value).splitlines()) == 2
    with pytest.raises(TypeError, match="not both"):
        LastGood(key=int, shared=True)


def test_a_shared_client_whose_token_changes_gives_no_user_anothers_profile(breaker):
    class Client:
        token = "ada"

        @fallback(LastGood(key=lambda: client.token), Default(NOTHING))
        @breaker
        def profile(self):
            return f"{self.token}'s profile"

    (client := Client()).profile()
    breaker.force_open()
    assert client.profile() == "ada's profile"
    client.token = "bo"
    assert client.profile() == NOTHING


class Revoked(Exception):
    pass


@pytest.mark.parametrize("option", [{"failure_on": ConnectionError}, {"ignore": Revoked}])
def test_what_its_breaker_takes_for_an_answer_drops_the_kept_one(cached, breaker, option):
    breaker.reconfigure(**option)
    steps = iter([lambda: "secret", lambda: boom(Revoked())])
    get = cached(lambda: next(steps)())
    get()
    with pytest.raises(Revoked):
        get()
    breaker.force_open()
    assert get() == NOTHING


async def test_an_older_call_that_ends_after_a_no_does_not_bring_the_answer_back(cached, breaker):
    breaker.reconfigure(ignore=Revoked)
    go_on, is_revoked = asyncio.Event(), iter([False, True, False])

    @cached
    async def get():
        if next(is_revoked):
            raise Revoked
        await go_on.wait()
        return "secret"

    older = asyncio.create_task(get())
    await asyncio.sleep(0)
    with pytest.raises(Revoked):
        await get()
    go_on.set()
    assert await older == "secret"
    breaker.force_open()
    assert await get() == NOTHING
    breaker.reset(), await get(), breaker.force_open()
    assert await get() == "secret"


@pytest.mark.parametrize("large", ["result", "argument"])
def test_memory_is_bounded_in_bytes(cached, breaker, large):
    big, small = "x" * 30_000, "x"
    result, argument = (big, small) if large == "result" else (small, big)
    get = cached(lambda n, text: [result], max_bytes=100_000)
    for n in range(5):
        get(n, argument)
    breaker.force_open()
    assert [get(n, argument) != NOTHING for n in range(5)] == [False, False, True, True, True]


def test_a_result_over_the_limit_is_returned_and_pushes_nothing_out(cached, breaker, signals):
    get = cached(lambda size: "x" * size, max_bytes=10_000)
    assert [len(get(1)), len(get(20_000))] == [1, 20_000]
    breaker.force_open()
    assert [get(1), get(20_000)] == ["x", NOTHING]
    assert "max_bytes" in str(signals.logs)


def test_a_record_whose_status_is_not_about_http_is_kept(cached, breaker):
    order = namedtuple("Order", "status")(500)
    get = cached(lambda: order)
    get(), breaker.force_open()
    assert get() == order


def test_refusals_of_other_calls_push_no_answer_out(cached, breaker):
    breaker.reconfigure(ignore=KeyError)
    get = cached({"known": 1}.__getitem__, max_size=2)
    get("known")
    for unknown in range(10):
        with suppress(KeyError):
            get(unknown)
    breaker.force_open()
    assert get("known") == 1


def test_key_may_take_the_arguments_and_so_read_the_instance(breaker):
    class Client:
        token = "ada"

        @fallback(LastGood(key=lambda self, page: self.token), Default(NOTHING))
        @breaker
        def inbox(self, page):
            return self.token, page

    client = Client()
    client.inbox(1)
    breaker.force_open()
    assert (client.inbox(1), client.inbox(2)) == (("ada", 1), NOTHING)
    client.token = "bo"
    assert client.inbox(1) == NOTHING


async def test_a_result_is_not_kept_if_the_token_changed_during_the_call(cached, breaker):
    client = {"token": "ada"}

    async def fetch():
        await asyncio.sleep(0)
        return f"profile of {client['token']}"

    profile = cached(fetch, key=lambda: client["token"])
    asyncio.get_running_loop().call_soon(client.update, {"token": "bo"})
    assert await profile() == "profile of bo"
    breaker.force_open()
    client["token"] = "ada"
    assert await profile() == NOTHING


@pytest.mark.parametrize("newer", [threading.Lock(), "x" * 2000], ids=["uncopyable", "too large"])
def test_a_newer_result_that_cannot_be_kept_ends_the_older_one(cached, breaker, newer):
    read = cached(iter(["old", newer]).__next__, max_bytes=1500)
    assert [read(), read()] == ["old", newer]
    breaker.force_open()
    assert read() == NOTHING


class Session:
    """A new one is made for each call."""


def test_an_argument_is_not_kept_alive(cached):
    get, session = cached(lambda session: 1), Session()
    get(session)
    watched = weakref.ref(session)
    del session
    assert watched() is None


@pytest.mark.parametrize(("make", "warnings"), [(lambda n: Session(), 1), (lambda n: n % 500, 0)])
def test_a_function_whose_calls_never_repeat_gets_one_warning(cached, signals, make, warnings):
    get = cached(lambda argument: 1)
    for n in range(1100):
        get(make(n))
    assert str(signals.logs).count("no call has been repeated") == warnings
