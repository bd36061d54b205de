"""A replayed call that times out goes on running on its thread, and must not run twice."""

import asyncio
import threading

import httpx
import pytest

from tests.support import boom, eventually, run_python
from tripwatch import fallback
from tripwatch.fallbacks import Defer, Replayed

on_sqlite = pytest.mark.parametrize("kind", ["sqlite"])


class Payments:
    """Its first run hangs until `release` is set, and then gives what `ending` does."""

    def __init__(self, ending=int):
        self.runs, self.release, self.ending = [], threading.Event(), ending

    def charge(self, customer):
        self.runs.append(customer)
        if len(self.runs) == 1:
            self.release.wait(60)
            return self.ending()
        return None


def defer(queue, breaker, function, *customers):
    charge = fallback(Defer(queue, name="charge"))(breaker(function))
    breaker.force_open(), [charge(each) for each in customers], breaker.reset()


def time_out(queue, payments):
    assert queue.replay(1) == Replayed(failed=1)
    eventually(lambda: payments.runs)


def replays_until(condition, queue, wall):
    eventually(lambda: (wall.advance(1), queue.replay(rate=None)) and condition())


def test_no_replayer_repeats_a_call_that_timed_out_and_then_works(make_queue, make_breaker, wall):
    queue, other, payments = make_queue(), make_queue(), Payments()
    defer(queue, make_breaker(timeout=0.05), payments.charge, "ada", "bo")
    defer(other, make_breaker(), payments.charge)
    time_out(queue, payments)
    replays_until(lambda: "bo" in payments.runs, other, wall)
    wall.advance(600)
    assert (queue.replay(), other.replay()) == (Replayed(), Replayed())
    payments.release.set()
    eventually(lambda: queue.depth().waiting == 0)
    assert (other.replay(), payments.runs) == (Replayed(), ["ada", "bo"])


@pytest.mark.parametrize(
    ("kind", "ending"),
    [
        *[(kind, boom) for kind in ("sqlite", "rabbitmq3", "rabbitmq4")],
        ("sqlite", lambda: httpx.Response(503)),
        ("sqlite", lambda: "declined"),
    ],
)
def test_a_call_that_timed_out_and_then_fails_runs_again(queue, make_breaker, wall, ending):
    payments = Payments(ending)
    breaker = make_breaker(timeout=0.05, failure_if=lambda result: result == "declined")
    defer(queue, breaker, payments.charge, "ada")
    time_out(queue, payments)
    payments.release.set()
    replays_until(lambda: queue.depth().waiting == 0 and len(payments.runs) > 1, queue, wall)
    assert payments.runs == ["ada", "ada"]


@on_sqlite
def test_a_step_that_timed_out_inside_holds_the_call_but_does_not_finish_it(
    queue, make_breaker, wall
):
    payments, inner = Payments(), make_breaker("inner", timeout=0.5)
    defer(queue, make_breaker(), lambda customer: inner.call(payments.charge, customer), "ada")
    time_out(queue, payments)
    wall.advance(600)
    assert queue.replay() == Replayed()
    payments.release.set()
    replays_until(lambda: queue.depth().waiting == 0, queue, wall)
    assert payments.runs == ["ada", "ada"]


@on_sqlite
async def test_a_cancelled_replay_does_not_repeat_the_call_on_its_thread(queue, make_breaker):
    payments = Payments()
    defer(queue, make_breaker(), payments.charge, "ada")
    replay = asyncio.create_task(queue.areplay())
    await asyncio.to_thread(eventually, lambda: payments.runs)
    replay.cancel()
    await asyncio.wait([replay])
    assert await queue.areplay() == Replayed()
    payments.release.set()
    eventually(lambda: queue.depth().waiting == 0)
    assert payments.runs == ["ada"]


REPLAY = """
import threading
from tripwatch import CircuitBreaker, fallback
from tripwatch.fallbacks import Defer, SQLiteQueue

queue = SQLiteQueue({path!r}, clock=lambda: 1_800_000_000)
hang = CircuitBreaker("charge", timeout=0.01)(lambda customer: threading.Event().wait())
fallback(Defer(queue, name="charge"))(hang)
assert queue.replay(1).failed == {failed}
"""


@on_sqlite
def test_the_hold_binds_other_processes_and_ends_with_its_own(make_queue, make_breaker, address):
    queue, payments = make_queue(max_failures=1), Payments()
    defer(queue, make_breaker(timeout=0.05), payments.charge, "ada")
    run_python(REPLAY.format(path=address, failed=1))
    time_out(queue, payments)
    run_python(REPLAY.format(path=address, failed=0))
    payments.release.set()
    eventually(lambda: queue.depth().waiting == 0)
