"""What every kind of queue does."""

import asyncio
import threading

import pytest

from tests.support import boom, counts, eventually, fail
from tripwatch import fallback
from tripwatch.fallbacks import Defer, Depth, QueueFullError, Replayed, deferred_id, names
from tripwatch.fallbacks.queues import rate_limiter
from tripwatch.testing import capture_telemetry


def replay(queue, limit=None):
    return queue.replay(limit, rate=None)


def test_calls_are_replayed_oldest_first_with_the_ids_on_their_receipts(queue, mailer):
    receipts = mailer.defer(*range(5))
    assert (mailer.sent, receipts[0].queue) == ([], queue.name)
    assert [replay(queue, 2), replay(queue), replay(queue)] == [Replayed(n) for n in (2, 3, 0)]
    assert mailer.sent == [0, 1, 2, 3, 4]
    assert mailer.ids == [receipt.id for receipt in receipts]
    assert (deferred_id(), queue.depth()) == (None, Depth(0, 0, 0))


def test_an_open_circuit_is_left_alone_until_it_lets_calls_in(queue, mailer, clock):
    fail(mailer.breaker, 3)
    mailer.send(1), mailer.send(2)
    assert replay(queue) == Replayed()
    assert counts(mailer.breaker)["rejected"] == 2
    clock.advance(10)
    assert (replay(queue), mailer.breaker.state) == (Replayed(2), "closed")


def test_a_replay_that_is_rejected_keeps_its_place_and_is_not_stored_twice(queue, make_mailer):
    mailer = make_mailer(queue, max_concurrent=1)
    mailer.defer(1, 2)
    with mailer.breaker.guard():
        assert replay(queue) == Replayed()
    assert (replay(queue), mailer.sent) == (Replayed(2), [1, 2])


def test_a_failed_probe_keeps_its_place_and_its_id(queue, mailer, clock):
    first, *_ = mailer.defer(1, 2, 3)
    fail(mailer.breaker, 3)
    mailer.refuses = {1, 2, 3}
    clock.advance(10)
    assert replay(queue) == Replayed(failed=1)
    mailer.refuses = set()
    clock.advance(10)
    replay(queue)
    assert (mailer.sent, mailer.ids[:2]) == ([1, 2, 3], [first.id] * 2)


def test_a_long_outage_sets_nothing_aside(make_queue, make_mailer, clock, wall):
    mailer = make_mailer(queue := make_queue(max_failures=1))
    mailer.defer(1, 2)
    fail(mailer.breaker, 3)
    mailer.refuses = {1, 2}
    for _ in range(20):
        clock.advance(10), wall.advance(60)
        assert replay(queue) == Replayed(failed=1)
    mailer.refuses = set()
    clock.advance(10), wall.advance(60)
    assert replay(queue) == Replayed(2)


def test_a_bad_call_at_the_front_does_not_keep_the_circuit_open(make_queue, make_mailer, clock):
    mailer = make_mailer(queue := make_queue(max_failures=1))
    mailer.defer("bad", 1, 2)
    fail(mailer.breaker, 3)
    mailer.refuses = {"bad"}
    for _ in range(4):
        clock.advance(10)
        replay(queue)
    assert (mailer.sent, mailer.breaker.state) == ([1, 2], "closed")
    assert [call.args for call in queue.set_aside()] == [["bad"]]


def test_one_open_circuit_does_not_hold_up_another_function(queue, mailer, make_mailer):
    other = make_mailer(queue, "other")
    mailer.defer(1, 2), other.defer(3), mailer.defer(4), other.defer(5)
    mailer.breaker.force_open()
    assert (replay(queue), other.sent) == (Replayed(2), [3, 5])
    mailer.breaker.reset()
    assert (replay(queue), mailer.sent) == (Replayed(3), [1, 2, 4])


def test_a_call_that_keeps_failing_rests_and_is_then_set_aside(make_queue, make_mailer, wall):
    mailer = make_mailer(queue := make_queue(max_failures=3, retry_wait=5), failure_on=KeyError)
    bad, _ = mailer.defer("bad", "good")
    mailer.refuses = {"bad"}
    assert replay(queue) == Replayed(done=1, failed=1)
    for wait, result in ((5, Replayed(failed=1)), (10, Replayed(set_aside=1))):
        wall.advance(wait - 1)
        assert replay(queue) == Replayed()
        wall.advance(1)
        assert replay(queue) == result
    (call,) = queue.set_aside()
    assert (call.id, call.function, call.args) == (bad.id, "mail", ["bad"])
    assert call.reason == "failed 3 times, last: ConnectionError"
    mailer.refuses = set()
    assert (queue.retry(call.id), replay(queue), mailer.ids[-1]) == (1, Replayed(1), bad.id)


def test_old_calls_are_set_aside_unrun_and_can_be_retried_or_discarded(queue, mailer, wall):
    receipts = mailer.defer(1, 2, 3, 4)
    wall.advance(86_401)
    mailer.defer(5)
    assert (replay(queue), mailer.sent) == (Replayed(done=1, set_aside=4), [5])
    assert [call.reason[:7] for call in queue.set_aside(2)] == ["too old"] * 2
    assert (queue.discard(receipts[1].id, "unknown"), queue.discard(), queue.retry()) == (1, 0, 0)
    assert (queue.retry(receipts[2].id), queue.depth()) == (1, Depth(1, 2, 0))
    assert (replay(queue), queue.retry_all(), replay(queue)) == (Replayed(1), 2, Replayed(2))
    assert mailer.sent == [5, 3, 1, 4]


def test_a_result_judged_a_failure_is_not_done_and_its_arguments_are_unchanged(
    make_queue, make_breaker
):
    queue, breaker = make_queue(max_failures=1), make_breaker(failure_if=lambda code: code == 503)
    post = fallback(Defer(queue, name="post"))(breaker(lambda codes: codes.pop()))
    breaker.force_open()
    post([503])
    breaker.reset()
    assert replay(queue) == Replayed(failed=1)
    breaker.call(int)
    assert replay(queue) == Replayed(set_aside=1)
    assert queue.set_aside()[0].args == [[503]]


def test_an_inner_breakers_outage_is_not_held_against_the_call(make_queue, make_breaker):
    queue, outer, inner = make_queue(max_failures=1), make_breaker(), make_breaker("inner")
    work = fallback(Defer(queue, name="work"))(outer(lambda: inner.call(int)))
    outer.force_open(), inner.force_open()
    work()
    outer.reset()
    assert replay(queue) == Replayed(failed=1)
    inner.reset()
    assert replay(queue) == Replayed(1)


def test_only_registered_functions_run_and_other_calls_wait(make_queue, make_mailer, signals):
    producer = make_queue()
    stranger = make_mailer(producer, "os.getpid")
    stranger.defer(1), make_mailer(producer).defer(2)
    mailer = make_mailer(queue := make_queue())
    assert [replay(queue), replay(queue), mailer.sent] == [Replayed(1), Replayed(), [2]]
    (warning,) = [each for each in signals.logs if "registered" in str(each)]
    assert warning["code.function.name"] == "os.getpid"
    assert (replay(producer), stranger.sent) == (Replayed(1), [1])


def test_a_full_queue_is_an_error_until_there_is_room(make_queue, make_mailer):
    mailer = make_mailer(queue := make_queue(max_size=2))
    with pytest.raises(QueueFullError, match="max_size=2"):
        mailer.defer(1, 2, 3)
    mailer.breaker.reset()
    replay(queue, 1), mailer.defer(4), replay(queue)
    assert mailer.sent == [1, 2, 4]


def test_an_interrupted_replay_keeps_the_call(queue, make_breaker):
    steps, breaker = iter([lambda: boom(KeyboardInterrupt()), int]), make_breaker()
    work = fallback(Defer(queue, name="work"))(breaker(lambda: next(steps)()))
    breaker.force_open(), work(), breaker.reset()
    with pytest.raises(KeyboardInterrupt):
        replay(queue)
    assert replay(queue) == Replayed(1)


def test_replay_is_paced(queue, mailer, clock, monkeypatch):
    async def rest(self, seconds):
        clock.advance(seconds)

    monkeypatch.setattr(rate_limiter, "monotonic", clock)
    monkeypatch.setattr(rate_limiter.RateLimiter, "sleep", rest)
    mailer.defer(*range(9))
    assert (queue.replay(rate=4), clock()) == (Replayed(9), 2)


def test_a_worker_replays_once_the_circuit_lets_calls_in(queue, mailer, clock):
    fail(mailer.breaker, 3)
    with queue.worker(interval=0.01):
        mailer.send(1), mailer.send(2)
        clock.advance(10)
        eventually(lambda: mailer.sent == [1, 2])
    assert queue.depth().waiting == 0
    assert not [each for each in threading.enumerate() if "replay" in each.name]


def test_stopping_a_worker_cuts_its_pause_short(queue, mailer):
    mailer.defer(1, 2)
    with queue.worker(rate=1e-4):
        eventually(lambda: mailer.sent)
    assert (mailer.sent, queue.depth().waiting) == ([1], 1)


async def test_coroutines_are_replayed_on_the_loop_and_sync_functions_off_it(queue, make_breaker):
    breaker, seen, loop = make_breaker(), asyncio.Queue(), asyncio.get_running_loop()

    def note():
        on_loop = threading.current_thread() is threading.main_thread()
        loop.call_soon_threadsafe(seen.put_nowait, (deferred_id(), on_loop))

    async def async_note():
        note()

    plain, awaited = (fallback(Defer(queue))(breaker(each)) for each in (note, async_note))
    breaker.force_open()
    expected = [((await awaited()).id, True), (plain().id, False)]
    breaker.reset()
    for sync_form in (queue.replay, queue.worker().start):
        with pytest.raises(TypeError, match="areplay"):
            sync_form()
    assert await queue.areplay(1) == Replayed(1)
    async with queue.worker():
        assert [await seen.get(), await seen.get()] == expected
    assert queue.depth().waiting == 0


async def test_a_cancelled_replay_keeps_the_call(queue, make_breaker):
    breaker, began, go_on = make_breaker(), asyncio.Event(), asyncio.Event()

    @fallback(Defer(queue))
    @breaker
    async def work():
        began.set()
        await go_on.wait()

    breaker.force_open(), await work(), breaker.reset()
    task = asyncio.create_task(queue.areplay())
    await began.wait()
    task.cancel()
    await asyncio.wait([task])
    go_on.set()
    assert (task.cancelled(), await queue.areplay()) == (True, Replayed(1))


async def test_a_cancellation_from_within_is_only_that_calls_failure(queue, make_breaker):
    breaker = make_breaker()

    @fallback(Defer(queue))
    @breaker
    async def work():
        raise asyncio.CancelledError

    breaker.force_open(), await work(), await work(), breaker.reset()
    assert await queue.areplay(rate=None) == Replayed(failed=2)


def test_a_call_in_progress_is_not_given_to_a_second_replayer(make_queue, make_breaker):
    first, second, breaker, during = make_queue(), make_queue(), make_breaker(), []
    work = fallback(Defer(first, name="w"))(breaker(lambda: during.append(replay(second))))
    fallback(Defer(second, name="w"))(breaker(boom))
    breaker.force_open(), work(), breaker.reset()
    assert (replay(first), during) == (Replayed(1), [Replayed()])


def test_depth_and_age_are_metrics_and_measuring_keeps_the_order(queue, mailer, wall):
    mailer.defer("old")
    wall.advance(86_401)
    replay(queue), mailer.defer(1), wall.advance(30), mailer.defer(2)
    with capture_telemetry() as signals:
        labels = {names.QUEUE_NAME: queue.name}
        for state, calls in (("waiting", 2), ("set_aside", 1)):
            assert signals.value(names.QUEUE_DEPTH, **labels, **{names.QUEUE_STATE: state}) == calls
        assert signals.value(names.QUEUE_AGE, **labels) == 30
        units = [signals.metrics[each].unit for each in (names.QUEUE_DEPTH, names.QUEUE_AGE)]
    replay(queue)
    assert (units, mailer.sent) == (["{call}", "s"], [1, 2])


def test_a_replay_links_to_its_deferral_and_shows_no_arguments(make_queue, make_mailer, signals):
    mailer = make_mailer(queue := make_queue(max_failures=1), failure_on=KeyError)
    (receipt,), mailer.refuses = mailer.defer("secret"), {"secret"}
    replay(queue)
    spans = {span.name.split()[0]: span for span in signals.spans}
    deferral, replayed = spans[names.FALLBACK_EVENT], spans[names.REPLAY_EVENT]
    assert [link.context.span_id for link in replayed.links] == [deferral.context.span_id]
    assert spans["circuit_breaker.call"].parent == replayed.context
    record = signals.logs[-1]
    assert (record["log_level"], record[names.REPLAY_OUTCOME]) == ("warning", "set_aside")
    for fields in (deferral.attributes, replayed.attributes, record):
        assert fields[names.CALL_ID] == receipt.id
        assert "secret" not in str(dict(fields))


def test_a_breaker_without_telemetry_has_a_silent_queue(queue, make_mailer, signals):
    make_mailer(queue, telemetry=None).defer(1, 2)
    replay(queue, 1)
    assert signals.value(names.QUEUE_DEPTH, **{names.QUEUE_NAME: queue.name}) == 0
    assert (signals.spans, signals.logs) == ([], [])
