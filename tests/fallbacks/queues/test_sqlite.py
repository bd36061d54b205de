import asyncio
import gc
import sqlite3
import threading
from contextlib import closing
from pathlib import Path

import pytest

from tests.support import boom, eventually, run_python
from tripwatch import fallback
from tripwatch.fallbacks import Defer, QueueError, Replayed, SQLiteQueue, deferred_id
from tripwatch.fallbacks.queues import sqlite_file

pytestmark = pytest.mark.parametrize("kind", ["sqlite"])


def connect(address):
    return closing(sqlite3.connect(address, isolation_level=None))


def test_a_file_of_format_1_still_opens(address, make_queue, make_breaker, wall):
    with connect(address) as database:
        database.executescript(Path(__file__).with_name("format-1.sql").read_text())
    queue, got = make_queue(), []

    @fallback(Defer(queue, name="shop.send"))
    @make_breaker()
    def send(*args, **kwargs):
        got.append((len(deferred_id()), args, kwargs))

    (aside,) = queue.set_aside()
    assert (aside.args, aside.failures) == (["refused"], 1)
    assert aside.reason == "failed 1 time, last: ConnectionError"
    assert (queue.retry_all(), queue.replay()) == (1, Replayed(2))
    assert got == [(36, ("refused",), {}), (36, ("zoë", [1, 2.5, None]), {"urgent": True})]


@pytest.mark.parametrize(
    ("change", "complaint"),
    [("PRAGMA user_version = 3", "has format 3"), ("PRAGMA application_id = 0", "of its own")],
)
def test_a_newer_or_foreign_database_is_left_alone(address, queue, change, complaint):
    with connect(address) as database:
        database.execute(change)
    before = Path(address).read_bytes()
    with pytest.raises(QueueError, match=complaint):
        SQLiteQueue(address)
    assert Path(address).read_bytes() == before


def test_a_bad_path_shows_at_once(address, tmp_path):
    Path(address).write_text("not a database " * 20)
    for path in (address, tmp_path, tmp_path / "missing" / "calls.db"):
        with pytest.raises(QueueError, match="cannot be opened as a queue"):
            SQLiteQueue(path)


def test_only_its_owner_can_read_the_files(address, mailer, tmp_path):
    mailer.defer("private")
    assert {file.stat().st_mode & 0o777 for file in tmp_path.iterdir()} == {0o600}


def test_a_deleted_file_is_made_again_before_a_receipt_is_given(mailer, make_queue, tmp_path):
    mailer.defer(1)
    for file in tmp_path.iterdir():
        file.unlink()
    mailer.defer(2)
    assert make_queue().depth().waiting == 1


def test_a_file_that_another_process_made_again_gets_the_calls(
    mailer, make_queue, make_mailer, tmp_path
):
    mailer.defer(1)
    for file in tmp_path.iterdir():
        file.unlink()
    other = make_mailer(queue := make_queue())
    other.defer(2), mailer.defer(3)
    queue.replay(rate=None)
    assert other.sent == [2, 3]


def test_a_replay_removes_no_other_call_from_a_file_that_was_made_again(
    queue, mailer, make_breaker, tmp_path
):
    breaker = make_breaker("cleaner")

    @fallback(Defer(queue))
    @breaker
    def clean():
        for file in tmp_path.iterdir():
            file.unlink()
        mailer.defer(1)

    breaker.force_open(), clean(), breaker.reset()
    queue.replay(1)
    assert queue.depth().waiting == 1


def test_a_damaged_time_does_not_hide_the_depth(address, queue, mailer):
    mailer.defer(1)
    with connect(address) as database:
        database.execute("UPDATE calls SET stored_at = 'noon'")
    assert queue.depth().waiting == 1


@pytest.mark.parametrize(
    "payload", [b"\x80\x04pickle", b"[]", b'{"version":2}', b'{"version":1}', b"[" * 100_000]
)
def test_what_cannot_be_read_is_set_aside_unchanged(address, queue, mailer, payload):
    mailer.defer(1, 2)
    with connect(address) as database:
        database.execute("UPDATE calls SET payload = ? WHERE position = 1", [payload])
    assert queue.replay() == Replayed(done=1, set_aside=1)
    (call,) = queue.set_aside()
    assert (call.unreadable, call.reason[:10]) == (payload, "unreadable")
    assert queue.discard(call.id) == 1


def test_a_locked_file_is_an_error_to_the_caller(address, make_queue, make_mailer):
    mailer = make_mailer(make_queue(timeout=0.05))
    with connect(address) as database:
        database.execute("BEGIN IMMEDIATE")
        with pytest.raises(QueueError):
            mailer.defer(1)


async def test_waiting_for_the_file_does_not_block_the_loop(address, queue, make_breaker):
    breaker = make_breaker()
    breaker.force_open()
    rest = fallback(Defer(queue))(breaker(asyncio.sleep))
    with connect(address) as database:
        database.execute("BEGIN IMMEDIATE")
        deferring = asyncio.create_task(rest(0))
        await asyncio.sleep(0.01)
        assert not deferring.done()
    assert (await deferring).queue == queue.name


def test_a_dropped_queue_ends_its_thread(address, make_breaker):
    def has_thread():
        return "tripwatch-queue-dropped" in [thread.name for thread in threading.enumerate()]

    queue = SQLiteQueue(address, name="dropped")
    fallback(Defer(queue))(make_breaker()(boom))
    assert not has_thread()
    queue.depth()
    assert has_thread()
    del queue
    gc.collect()
    eventually(lambda: not has_thread())


def test_a_child_forked_during_a_replay_can_defer_and_replay(address):
    program = """
        import os, sys, threading, time
        from tripwatch import CircuitBreaker, fallback
        from tripwatch.fallbacks import Defer, SQLiteQueue

        queue, breaker = SQLiteQueue(sys.argv[1]), CircuitBreaker("b")
        began, go_on = threading.Event(), threading.Event()

        @fallback(Defer(queue))
        @breaker
        def say(word):
            began.set()
            go_on.wait()
            print(word, flush=True)

        breaker.force_open(), say("parent"), breaker.reset()
        replaying = threading.Thread(target=queue.replay, args=(1,))
        replaying.start()
        began.wait()
        child = os.fork()
        go_on.set()
        if child == 0:
            breaker.force_open(), say("child"), breaker.reset()
            while not queue.replay().done:
                time.sleep(0.01)
            os._exit(0)
        replaying.join()
        queue.close()
        os.waitpid(child, 0)
        print(queue.depth().waiting)
    """
    assert run_python(program, address).stdout.split() == ["parent", "child", "0"]


def test_gauges_reach_a_global_provider_that_is_set_later(address):
    program = """
        import sys
        from opentelemetry import metrics
        from tripwatch import CircuitBreaker, fallback
        from tripwatch.fallbacks import Defer, SQLiteQueue
        from tripwatch.testing import CapturedTelemetry

        def deferring(name):
            breaker = CircuitBreaker(name)
            breaker.force_open()
            return fallback(Defer(SQLiteQueue(sys.argv[1] + name, name=name)))(breaker(len))

        early, signals = deferring("early"), CapturedTelemetry()
        metrics.set_meter_provider(signals.meter_provider)
        late = deferring("late")
        early(""), late(""), late("")
        print(signals.value("queue.depth"), signals.value("fallbacks"))
    """
    assert run_python(program, address).stdout.split() == ["3", "3"]


def test_a_finished_call_that_a_full_disk_keeps_from_being_removed_runs_once(address):
    program = """
        import resource, sys
        from tripwatch import CircuitBreaker, fallback
        from tripwatch.fallbacks import Defer, QueueError, SQLiteQueue

        queue, breaker, runs, errors = SQLiteQueue(sys.argv[1]), CircuitBreaker("b"), [], 0
        usual = resource.getrlimit(resource.RLIMIT_FSIZE)

        @fallback(Defer(queue))
        @breaker
        def pay(number):
            runs.append(number)
            if number == 1:
                resource.setrlimit(resource.RLIMIT_FSIZE, (1, usual[1]))

        breaker.force_open(), pay(1), pay(2), breaker.reset()
        for _ in range(10):
            try:
                queue.replay()
            except QueueError:
                errors += 1
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
        queue.replay()
        print(errors, runs, queue.depth().waiting)
    """
    assert run_python(program, address).stdout == "10 [1, 2] 0\n"


@pytest.fixture
def watch_connections(monkeypatch):
    """Has a function called with each connection that a queue opens from now on."""

    def watch(prepare, real=sqlite_file._open):
        monkeypatch.setattr(sqlite_file, "_open", lambda *args: prepare(real(*args)))

    return watch


def test_resting_calls_add_nothing_to_the_work_of_a_look(
    address, queue, make_mailer, watch_connections
):
    mailer, steps = make_mailer(queue, failure_on=KeyError), []
    mailer.refuses = {"bad"}
    mailer.defer("bad"), queue.replay()
    watch_connections(lambda new: new.set_progress_handler(lambda: steps.append(1), 1) or new)

    def work_of_a_look():
        queue.close(), queue.depth(), steps.clear()
        assert queue.replay() == Replayed()
        return len(steps)

    with_one = work_of_a_look()
    with connect(address) as database:
        columns = "state, function, stored_at, payload, not_before"
        for _ in range(15):
            database.execute(f"INSERT INTO calls ({columns}) SELECT {columns} FROM calls")
    assert queue.depth().waiting > 20_000
    assert 0 < work_of_a_look() <= with_one


def test_no_process_can_commit_during_a_checkpoint(address, make_mailer, queue, watch_connections):
    """That is the race of the WAL-reset bug, in SQLite before 3.51.3."""
    could_write, connections = [], []

    def on_statement(statement):
        if "wal_checkpoint" in statement:
            with closing(sqlite3.connect(address, timeout=0, isolation_level=None)) as other:
                try:
                    could_write.append(bool(other.execute("BEGIN IMMEDIATE")))
                except sqlite3.OperationalError:
                    could_write.append(False)

    watch_connections(
        lambda new: connections.append(new) or new.set_trace_callback(on_statement) or new
    )
    mailer, log = make_mailer(queue), Path(f"{address}-wal")
    mailer.defer(*range(250))
    size = log.stat().st_size
    mailer.defer(*range(400))
    assert could_write == [False] * 4
    assert connections[0].execute("PRAGMA wal_autocheckpoint").fetchone() == (0,)
    assert log.stat().st_size < 1.5 * size


def test_a_call_can_be_deferred_while_the_interpreter_exits(address, queue):
    program = """
        import atexit, sys
        from tripwatch import CircuitBreaker, fallback
        from tripwatch.fallbacks import Defer, SQLiteQueue

        (breaker := CircuitBreaker("b")).force_open()
        send = fallback(Defer(SQLiteQueue(sys.argv[1])))(breaker(len))
        send("early"), atexit.register(send, "late")
    """
    run_python(program, address)
    assert queue.depth().waiting == 2
