"""A replayed call that hangs, under a breaker with no timeout, holds up no other call."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import boom, eventually
from tripwatch import fallback
from tripwatch.fallbacks import Defer, Depth, Replayed
from tripwatch.fallbacks.queues import executor, replay

on_sqlite = pytest.mark.parametrize("kind", ["sqlite"])


@pytest.fixture(autouse=True)
def _short_wait(monkeypatch):
    monkeypatch.setattr(replay, "SLOW_AFTER", 0.05)
    monkeypatch.setattr(executor, "TIMER_RESOLUTION", 0.01)


class Shop:
    """Orders below zero hang until `release` is set, and then do what `ending` does."""

    def __init__(self, breaker, *queues):
        self.breaker, self.runs, self.release, self.ending = breaker, [], threading.Event(), int
        for queue in queues:
            self.order = fallback(Defer(queue, name="order"))(breaker(self._order))

    def _order(self, number):
        self.runs.append(number)
        if number < 0:
            self.release.wait(60)
            self.ending()

    def defer(self, *numbers):
        self.breaker.force_open(), [self.order(each) for each in numbers], self.breaker.reset()


def test_a_worker_goes_on_and_nobody_repeats_the_call(make_queue, make_breaker, signals):
    queue, other = make_queue(), make_queue()
    shop = Shop(make_breaker(), queue, other)
    shop.defer(-1, 1, -2, 2)
    with queue.worker(rate=None, interval=0.01):
        try:
            eventually(lambda: len(shop.runs) == 4)
            assert other.replay() == Replayed()
        finally:
            shop.release.set()
    eventually(lambda: queue.depth() == Depth(0, 0, 0))
    assert sorted(shop.runs) == [-2, -1, 1, 2]
    assert "no longer wait for it" in str(signals.logs)
    assert not [each for each in threading.enumerate() if "replay" in each.name]


def test_another_replayer_goes_on_and_a_late_failure_is_kept(make_queue, make_breaker):
    queue, other = make_queue(), make_queue()
    shop = Shop(make_breaker(), queue, other)
    shop.defer(-1, 1)
    shop.ending = boom
    with ThreadPoolExecutor(1) as pool:
        hung = pool.submit(queue.replay, 1)
        try:
            eventually(lambda: shop.runs)
            eventually(lambda: other.replay().done)
        finally:
            shop.release.set()
    shop.ending = int
    assert (hung.result(), other.replay(), shop.runs) == (
        Replayed(failed=1),
        Replayed(done=1),
        [-1, 1, -1],
    )


def test_a_replay_continues_after_a_slow_call_on_its_own_thread(queue, make_breaker, signals):
    breaker, threads = make_breaker(), []

    @fallback(Defer(queue))
    @breaker
    def work():
        threads.append(threading.current_thread())
        eventually(lambda: "no longer wait for it" in str(signals.logs))

    breaker.force_open(), work(), work(), breaker.reset()
    assert (queue.replay(), threads) == (Replayed(done=2), [threading.current_thread()] * 2)


@on_sqlite
async def test_an_async_worker_goes_on_and_does_not_cancel_the_call(queue, make_breaker):
    breaker, second_ran, ended = make_breaker(), asyncio.Event(), asyncio.Queue()

    @fallback(Defer(queue))
    @breaker
    async def work(is_first):
        await second_ran.wait() if is_first else second_ran.set()
        ended.put_nowait(is_first)

    breaker.force_open(), await work(True), await work(False), breaker.reset()
    async with queue.worker(interval=0.01):
        assert [await ended.get(), await ended.get()] == [False, True]
    assert (queue.depth().waiting, len(asyncio.all_tasks())) == (0, 1)


@on_sqlite
def test_hung_calls_are_limited_for_each_function(queue, mailer, make_breaker, monkeypatch):
    monkeypatch.setattr(replay, "MAX_SLOW_CALLS", 2)
    shop = Shop(make_breaker(), queue)
    shop.defer(-1, -2, -3), mailer.defer("other")
    with queue.worker(rate=None, interval=0.01):
        try:
            eventually(lambda: mailer.sent)
            assert shop.runs == [-1, -2]
        finally:
            shop.release.set()
        eventually(lambda: queue.depth().waiting == 0)
    assert shop.runs == [-1, -2, -3]


@on_sqlite
def test_a_slow_call_that_then_times_out_is_still_not_repeated(queue, make_breaker, wall):
    shop = Shop(make_breaker(timeout=0.3), queue)
    shop.defer(-1)
    assert queue.replay() == Replayed(failed=1)
    wall.advance(600)
    assert queue.replay() == Replayed()
    shop.release.set()
    eventually(lambda: queue.depth().waiting == 0)
    assert shop.runs == [-1]
