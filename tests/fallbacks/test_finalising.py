"""The collector can close an abandoned coroutine in the middle of anything.

It must then change no context variable and take none of the SDK's locks.
"""

import asyncio
import gc
from contextvars import copy_context

import pytest

from tests.support import boom
from tripwatch import fallback
from tripwatch.fallbacks import Default, Defer, Replayed, SQLiteQueue, names


def abandon(*held):
    cycle = [*held]
    cycle.append(cycle)


async def pause(*args):
    await asyncio.sleep(0)


@pytest.mark.parametrize("where", ["function", "handler"])
def test_a_collected_call_leaves_the_context_and_the_sdk_alone(signals, where):
    async def down():
        boom()

    def collect_halfway():
        parts = (Default(1), pause) if where == "function" else (pause, down)
        call = fallback(parts[0], on=Exception)(parts[1])()
        call.send(None)
        before = dict(copy_context())
        abandon(call)
        del call
        gc.collect()
        return dict(copy_context()) == before

    assert copy_context().run(collect_halfway)
    assert (signals.spans, signals.logs, signals.value(names.FALLBACKS)) == ([], [], 0)


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_collected_replay_keeps_its_call_and_frees_the_queue(make_breaker, tmp_path):
    breaker, loop, hangs = make_breaker(), asyncio.new_event_loop(), [True]

    with SQLiteQueue(tmp_path / "calls.db") as queue:

        @fallback(Defer(queue))
        @breaker
        async def work():
            if hangs and hangs.pop():
                loop.stop()
                await loop.create_future()

        breaker.force_open(), asyncio.run(work()), breaker.reset()
        loop.create_task(queue.areplay())
        loop.run_forever()
        loop.close()
        gc.collect()
        assert asyncio.run(queue.areplay()) == Replayed(1)
