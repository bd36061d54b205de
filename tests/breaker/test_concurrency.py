import asyncio
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import pairwise

import pytest
from opentelemetry.sdk.trace import SpanProcessor

from tests.contract import call_spans, change_spans
from tests.support import boom, counts, eventually, fail, run_python
from tripwatch import CircuitOpenError, RejectedError


@pytest.fixture(autouse=True)
def frequent_switches():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(usual)


def on_threads(count, work):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda _: work(), range(count)))


def test_no_lock_is_held_during_a_call(make_breaker):
    meet = make_breaker()(threading.Barrier(8, timeout=20).wait)
    assert sorted(on_threads(8, meet)) == list(range(8))


def test_one_of_fifty_threads_becomes_the_probe(make_ready):
    breaker, start = make_ready(), threading.Barrier(50)

    def attempt():
        start.wait()
        with suppress(CircuitOpenError):
            return breaker.call(eventually, lambda: counts(breaker).get("rejected") == 49)

    assert on_threads(50, attempt).count(True) == 1


async def test_one_of_fifty_tasks_becomes_the_probe(make_ready):
    breaker = make_ready()
    attempts = [breaker.acall(asyncio.sleep, 0, "in") for _ in range(50)]
    assert (await asyncio.gather(*attempts, return_exceptions=True)).count("in") == 1
    assert counts(breaker)["rejected"] == 49


def test_threads_lose_no_count_and_changes_come_in_order(make_breaker, clock):
    changes = []
    breaker = make_breaker(on_state_change=changes.append, open_for=1)

    def work():
        for number in range(2_000):
            clock.advance(0.1)
            with suppress(ConnectionError, RejectedError):
                breaker.call(boom if number % 10 < 6 else int)

    on_threads(8, work)
    assert (sum(counts(breaker).values()), breaker.snapshot().active) == (16_000, 0)
    assert len(changes) > 50
    assert all(earlier.new is later.old for earlier, later in pairwise(changes))


def test_max_concurrent_is_never_passed(make_breaker):
    breaker = make_breaker(max_concurrent=3)

    def work():
        seen = [0]
        for _ in range(500):
            with suppress(RejectedError):
                seen.append(breaker.call(breaker.snapshot).active)
        return max(seen)

    assert 1 <= max(on_threads(8, work)) <= 3


def test_a_rejection_links_to_a_trip_that_is_yet_to_be_reported(make_breaker, signals):
    breaker = make_breaker()

    class RejectMeanwhile(SpanProcessor):
        def on_end(self, span):
            if span.attributes.get("error.type") == "ConnectionError" and not rejections:
                rejections.extend(on_threads(1, reject))

    def reject():
        with pytest.raises(RejectedError):
            breaker.admit()

    fail(breaker, 2)
    rejections = []
    signals.tracer_provider.add_span_processor(RejectMeanwhile())
    fail(breaker)
    [trip], [*_, cause, rejected] = change_spans(signals), call_spans(signals)
    assert rejected.links[0].context.span_id == trip.context.span_id
    assert trip.parent.span_id == cause.context.span_id


def test_a_forked_child_has_none_of_the_parents_locks_places_or_calls():
    run_python("""
        import os, threading
        from tripwatch import CircuitBreaker, When
        from tripwatch.testing import FakeClock, capture_telemetry

        clock, inside, leave = FakeClock(), threading.Event(), threading.Event()
        with capture_telemetry() as signals:
            locked = CircuitBreaker(
                "locked", max_concurrent=2, trip=When(lambda _: inside.set() or not leave.wait())
            )
            probing = CircuitBreaker("probing", trip=When(bool), open_for=1, probes=1, clock=clock)
            timed = CircuitBreaker("timed", timeout=30)
            timed.call(int)
            probing.admit().fail()
            clock.advance(1)
            probe, held = probing.admit(), locked.admit()
            threading.Thread(target=locked.admit().fail).start()
            inside.wait()
            if (child := os.fork()) == 0:
                held.succeed()
                locked.call(locked.call, int), probing.call(int), timed.call(int)
                assert probing.state == "closed"
                assert signals.value("calls") == signals.value("calls", outcome="success") == 4
                os._exit(0)
            leave.set()
            assert os.waitpid(child, 0)[1] == 0
    """)


def test_ctrl_c_while_waiting_for_the_lock_stays_ctrl_c_and_frees_the_place(
    make_ready, monkeypatch
):
    breaker, held, interrupted = make_ready(), threading.Event(), threading.Event()

    def hold_the_lock():
        with breaker._engine.lock:
            held.set()
            interrupted.wait(20)

    def interrupt(seconds):
        interrupted.set()
        raise KeyboardInterrupt

    permit = breaker.admit()
    threading.Thread(target=hold_the_lock).start()
    held.wait()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("tripwatch.breaker.contention.sleep", interrupt)
        permit.succeed()
    on_threads(1, lambda: breaker.call(int))
    assert (breaker.state, breaker.snapshot().active) == ("closed", 0)


@pytest.mark.parametrize("unfinished", ["breaker.admit()", "breaker(rows)(); next(left)"])
def test_the_process_ends_although_a_stopped_thread_holds_the_lock(unfinished):
    run_python(f"""
        import threading, tripwatch

        def rows():
            yield 1

        breaker = tripwatch.CircuitBreaker("db")
        left = {unfinished}
        # The interpreter can stop a daemon thread at this point, as it exits.
        threading.Thread(target=breaker._engine.lock.acquire).start()
    """)


@pytest.mark.parametrize("options", ["", "trip=tripwatch.NetFailures(10**6)"])
def test_an_alarm_that_raises_anywhere_loses_no_slot_for_good(options):
    run_python(f"""
        import gc, random, signal, tripwatch

        class Alarm(BaseException):
            pass

        def ring(*_):
            raise Alarm

        signal.signal(signal.SIGALRM, ring)
        breaker = tripwatch.CircuitBreaker("db", max_concurrent=10, ignore=Alarm, {options})
        guarded, rng = breaker(lambda: None), random.Random(0)
        for _ in range(3000):
            try:
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 1e-4))
                for _ in range(100_000):
                    guarded()
            except Alarm:
                pass
        gc.collect()
        guarded()
        permits = [breaker.admit() for _ in range(10)]
        assert breaker.snapshot().active == 10
    """)
