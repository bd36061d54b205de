"""What the fork hooks must not do to an application."""

import pytest

from tests.control.program import environment
from tests.grafana.receiver import receiving
from tests.support import free_port, run_python

PATCH = "import gevent.monkey; gevent.monkey.patch_all()"
SET_UP = "import tripwatch; tripwatch.setup_telemetry('shop', prometheus_port={port})"
BESIDE = (
    "from tripwatch.export.prometheus import serve_beside_global_provider as serve; "
    "serve('shop', '127.0.0.1', {port})"
)


@pytest.mark.parametrize("steps", [(PATCH, SET_UP), (SET_UP, PATCH), (BESIDE, PATCH)])
def test_under_gevent_no_greenlet_runs_in_a_child_of_subprocess(steps, redis_server):
    code = f"""
        {"; ".join(steps).format(port=free_port())}
        import gevent, os, subprocess
        from tripwatch.fleet import RedisStore

        store, parent = RedisStore({redis_server.url!r}, "shop"), os.getpid()

        def request():
            while os.getpid() == parent:
                gevent.sleep(0)
            os.write(1, b"It ran in the child.")

        gevent.spawn(request)
        gevent.sleep(0.01)
        for _ in range(3):
            subprocess.run(["echo", "-n", "."], check=True)
    """
    with receiving() as collector:
        done = run_python(code, env=environment(OTEL_EXPORTER_OTLP_ENDPOINT=collector.url))
    assert done.stdout == "..."


def test_an_object_that_fails_after_a_fork_leaves_no_other_unreset():
    done = run_python("""
        import os
        from tripwatch._fork import reset_after_fork

        class Faulty:
            def after_fork(self):
                os.write(1, b".")
                raise KeyError("faulty")

        things = Faulty(), Faulty()
        for thing in things:
            reset_after_fork(thing)
        os.waitpid(os.fork() or os._exit(0), 0)
    """)
    assert done.stdout == ".."
    assert "KeyError: 'faulty'" in done.stderr


def test_a_thread_that_meets_gevent_after_a_fork_has_nothing_to_import():
    # Two threads that imported at that moment would wait for each other for ever.
    run_python("""
        import os, sys, threading
        import gevent.monkey
        import tripwatch._threads
        if os.fork():
            sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
        before = set(sys.modules)
        thread = threading.Thread(target=gevent.get_hub)
        thread.start(), thread.join()
        assert set(sys.modules) == before, set(sys.modules) - before
    """)


def test_under_gevent_a_parents_native_threads_end_before_the_interpreter():
    done = run_python("""
        import atexit, os
        import gevent.monkey
        gevent.monkey.patch_all()
        count_threads = lambda: print(len(os.listdir("/proc/self/task")))
        atexit.register(count_threads)
        import tripwatch
        tripwatch.enable_control("shop")
        os.waitpid(os.fork() or os._exit(0), 0)
        count_threads()
    """)
    assert done.stdout.split() == ["2", "1"]
