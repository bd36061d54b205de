import threading

import pytest

from tests.support import boom, eventually, run_python
from tripwatch.grpc.timers import Timers


def test_an_earlier_timer_overtakes_and_a_stopped_one_never_fires():
    timers, fired = Timers(), []
    stop = timers.start(3600, lambda: fired.append("stopped"))
    timers.start(0.02, lambda: fired.append("later"))
    timers.start(0, lambda: fired.append("now"))
    eventually(lambda: len(fired) == 2)
    stop()
    timers.start(0, lambda: fired.append(threading.current_thread()))
    eventually(lambda: len(fired) == 3 and not fired[2].is_alive())
    assert sorted(fired[:2]) == ["later", "now"]


def test_timers_work_after_their_thread_has_ended():
    timers = Timers()
    for _ in range(3):
        threads = []
        timers.start(0, lambda: threads.append(threading.current_thread()))  # noqa: B023
        eventually(lambda: threads and not threads[0].is_alive())  # noqa: B023


def test_timers_work_after_a_thread_could_not_be_started(monkeypatch):
    timers, fired = Timers(), threading.Event()
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", lambda _: boom(RuntimeError("no more threads")))
        with pytest.raises(RuntimeError):
            timers.start(0, int)
    timers.start(0.01, fired.set)
    assert fired.wait(20)


def test_a_forked_child_has_timers_of_its_own():
    run_python("""
        import os, threading
        from tripwatch.grpc.timers import start_timer
        start_timer(0.5, int)
        if os.fork() == 0:
            fired = threading.Event()
            start_timer(0.6, fired.set)
            os._exit(not fired.wait(20))
        assert os.wait()[1] == 0
    """)
