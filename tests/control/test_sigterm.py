"""An unhandled SIGTERM flushes the signals, and otherwise does what it always did."""

import json
import signal
import socket
import subprocess
import sys
from contextlib import suppress

import httpx
import pytest

from tests.control.program import Scrape, environment
from tests.grafana.receiver import receiving
from tests.support import eventually, free_port, require
from tests.telemetry.test_setup import decode

SHOP = "setup_telemetry('shop', flush_timeout=10, log_level='error'); prices = make()"


@pytest.fixture
def collector():
    with receiving() as collector:
        collector.variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url}
        yield collector


def exported(collector):
    """The successes and the spans that each process has exported."""
    processes = [each for each in decode(list(collector.posts)).values() if each.metrics]
    return sorted((each.calls()["success"], len(each.spans)) for each in processes)


def terminate(program, doing="time.sleep(99)"):
    print(json.dumps(f"print(flush=True); {doing}"), file=program.process.stdin, flush=True)
    program.process.stdout.readline()
    program.process.terminate()
    return program.process.wait(60)


@pytest.mark.parametrize(
    ("first", "doing"),
    [
        ("", "time.sleep(99)"),
        ("import ctypes", "ctypes.CDLL(None).system(b'sleep 99')"),  # It ignores interruptions.
        ("import gevent.monkey; gevent.monkey.patch_all()", "time.sleep(99)"),
    ],
)
def test_it_flushes_and_then_ends_the_process(start, collector, first, doing):
    program = start(f"{first}\n{SHOP}; call(prices, 3)", **collector.variables)
    assert terminate(program, doing) == -signal.SIGTERM
    assert (exported(collector), program.stderr) == ([(3, 3)], "")


def test_a_signal_that_reaches_a_thread_of_c_code_is_not_missed(start, collector):
    program = start(f"{SHOP}; call(prices, 3); from ctypes import *", **collector.variables)
    program.do("CDLL(None).pthread_create(byref(c_ulong()), None, CDLL(None)['raise'], 15)")
    assert program.process.wait(60) == -signal.SIGTERM
    assert exported(collector) == [(3, 3)]


def test_nor_is_it_missed_if_the_application_then_cancels_its_alarms(start, collector):
    program = start(f"{SHOP}; call(prices, 3); from ctypes import *", **collector.variables)
    program.do("""
        CDLL(None).pthread_create(byref(thread := c_ulong()), None, CDLL(None)['raise'], 15)
        CDLL(None).pthread_join(thread, None), signal.alarm(0)
    """)
    assert program.process.wait(60) == -signal.SIGTERM
    assert exported(collector) == [(3, 3)]


def test_a_child_that_is_forked_during_the_flush_lives_on(start):
    program = start("""
        from tripwatch._sigterm import on_sigterm

        parent = os.getpid()
        on_sigterm(lambda: os.getpid() == parent and time.sleep(99), 99)
    """)
    program.do("os.kill(os.getpid(), 15); pid = os.fork() or os._exit(time.sleep(1.5) or 7)")
    assert program.get("os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])") == 7


def test_the_applications_own_alarm_is_not_taken_for_it(start):
    program = start(f"{SHOP}; signal.alarm(15)")
    program.do("time.sleep(1.2); signal.alarm(0)")  # Our thread looks once a second.
    program.end()


def test_a_hung_collector_delays_it_only_by_the_flush_timeout(start, collector):
    collector.answering.clear()
    program = start(f"{SHOP.replace('10', '0.1')}; call(prices)", **collector.variables)
    assert terminate(program) == -signal.SIGTERM


def test_c_code_that_holds_the_gil_cannot_keep_the_process_alive(start):
    program = start(SHOP)
    code = "os.kill(os.getpid(), signal.SIGTERM); os._exit(signal.alarm(0))"
    # No other thread gets the GIL, so only the kernel's alarm could end the process.
    print(json.dumps(f"sys.setswitchinterval(99); {code}"), file=program.process.stdin, flush=True)
    assert 10 < program.process.wait(60) <= 15


@pytest.mark.parametrize("order", ["{mine}\n{ours}", "{ours}\n{mine}"])
def test_the_applications_own_handler_is_left_alone_and_finds_no_other(start, collector, order):
    mine = "seen = []; before = signal.signal(signal.SIGTERM, lambda *_: seen.append(1))"
    program = start(order.format(mine=mine, ours=f"{SHOP}; call(prices)"), **collector.variables)
    assert program.get("before is signal.SIG_DFL")
    program.process.terminate()
    assert eventually(lambda: program.get("seen")) == [1]
    assert program.get("signal.alarm(0)") == 0
    program.do("call(prices)")
    program.end()
    assert exported(collector) == [(2, 2)]


def test_the_applications_own_faulthandler_works_as_it_would_alone(start):
    program = start(f"{SHOP}; import faulthandler; faulthandler.register(15, chain=True)")
    assert terminate(program) == -signal.SIGTERM
    assert "(most recent call first)" in program.stderr


def test_unregistering_a_faulthandler_that_was_never_registered_changes_nothing(start, collector):
    program = start(f"{SHOP}; call(prices); import faulthandler", **collector.variables)
    assert program.get("faulthandler.unregister(15)") is False
    assert terminate(program) == -signal.SIGTERM
    assert exported(collector) == [(1, 1)]


def test_a_signal_for_a_new_child_ends_that_child_and_not_its_parent(start):
    program = start(f"""
        {SHOP}

        def status():
            pid = os.fork() or time.sleep(99)
            os.kill(pid, signal.SIGTERM)
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    """)
    assert program.get("[status() for _ in range(10)]") == [-signal.SIGTERM] * 10
    assert program.get("list(signal.pthread_sigmask(signal.SIG_BLOCK, []))") == []
    program.end()


def test_a_pool_that_terminates_its_workers_loses_nothing(start, collector):
    code = f"""
        import multiprocessing

        {SHOP}

        def work():
            call(prices, 4)

        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply(work)
    """
    start(code, **collector.variables)
    assert exported(collector) == [(4, 4)]


def test_a_worker_saves_its_counts_for_the_port(start):
    port = free_port()
    shop = f"setup_telemetry('shop', prometheus_port={port}); prices = make()"
    start(shop)
    assert terminate(start(f"{shop}; call(prices, 5)")) == -signal.SIGTERM
    assert Scrape(port).total("calls_total") == 5


def test_uvicorn_flushes_before_it_raises_the_signal_again(start, collector):
    port = free_port()
    program = start(f"{SHOP}; call(prices, 2); import uvicorn", **collector.variables)
    serve = f"uvicorn.run(lambda scope: None, port={port}, lifespan='off', log_level='error')"
    print(json.dumps(serve), file=program.process.stdin, flush=True)

    def is_serving():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    eventually(is_serving)
    program.process.terminate()
    assert program.process.wait(60) == -signal.SIGTERM
    assert exported(collector) == [(2, 2)]


def test_a_containers_first_process_flushes_and_runs_on_as_it_always_did(collector):
    unshare = [require("unshare"), "--pid", "--kill-child"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot make a PID namespace")
    code = """if True:
        import os, signal, sys, tripwatch
        tripwatch.setup_telemetry("shop")
        prices = tripwatch.CircuitBreaker("prices")
        prices.call(int)
        os.kill(os.getpid(), signal.SIGTERM)
        input()
        prices.call(int)
        input()
        sys.exit(signal.alarm(0))
    """
    command, variables = [*unshare, sys.executable, "-c", code], environment(**collector.variables)
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=variables, text=True) as process:
        for calls in 1, 2:
            eventually(lambda calls=calls: exported(collector) == [(calls, calls)])
            print(file=process.stdin, flush=True)
    assert process.returncode == 0


DAEMON = f"""
    import socket
    {SHOP}
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))
    pairs = [socket.socketpair() for _ in range(20)]
"""


def test_a_program_that_closes_its_descriptors_still_exits_normally(start):
    program = start(DAEMON)
    program.do("for pair in pairs: [each.send(b'x') for each in pair]")
    program.process.communicate(timeout=60)
    assert program.process.returncode == 0


HAS_PIPE = "any(os.path.exists(f'/dev/fd/{n}') and S_ISFIFO(os.stat(n)[0]) for n in range(3, 4096))"


@pytest.mark.parametrize("has_new_pipe", [False, True])
def test_such_a_program_still_flushes(start, collector, has_new_pipe):
    program = start(f"{DAEMON}    from stat import *; call(prices, 3)", **collector.variables)
    if has_new_pipe:
        eventually(lambda: program.get(HAS_PIPE))
    assert terminate(program) == -signal.SIGTERM
    assert exported(collector) == [(3, 3)]


def test_such_a_program_keeps_its_slot_to_itself(start):
    port = free_port()
    shop = f"setup_telemetry('shop', prometheus_port={port}); prices = make()"

    def calls_by_slot():
        with suppress(httpx.HTTPError):
            return sorted(Scrape(port).by("worker_slot", "calls_total").values())

    daemon = start(f"{shop}; call(prices)")
    assert calls_by_slot() == [1]
    daemon.do("os.closerange(3, os.sysconf('SC_OPEN_MAX')); call(prices)")
    assert eventually(calls_by_slot) == [2]
    start(f"{shop}; call(prices, 5)")
    assert calls_by_slot() == [2, 5]
    assert daemon.stderr == ""


@pytest.mark.parametrize("has_ended", [False, True])
def test_such_a_programs_calls_count_once_if_another_worker_takes_its_slot(start, has_ended):
    port = free_port()
    # These are the workers of one server, whose process group they share.
    shop = f"os.getpgrp = int; setup_telemetry('shop', prometheus_port={port}); prices = make()"

    def total():
        with suppress(httpx.HTTPError):
            return Scrape(port).total("calls_total")

    daemon = start(f"{shop}; call(prices, 3)")
    assert total() == 3
    daemon.do("os.closerange(3, os.sysconf('SC_OPEN_MAX'))")
    other = start(f"{shop}; call(prices, 5)")
    if has_ended:
        other.end()
    daemon.do("call(prices, 20)")
    assert eventually(lambda: (found := total() or 0) > 20 and found) == 28


def test_such_a_program_exports_over_a_new_connection(start, collector):
    flush = "call(prices); trace.get_tracer_provider().force_flush()"
    program = start(f"{SHOP}; from opentelemetry import trace; {flush}", **collector.variables)
    program.do(f"""
        os.closerange(3, os.sysconf("SC_OPEN_MAX"))
        files, null = [open(os.devnull, "wb") for _ in range(20)], os.stat(os.devnull).st_ino
        {flush}
    """)
    assert program.get("{os.fstat(each.fileno()).st_ino for each in files} == {null}")
    assert terminate(program) == -signal.SIGTERM
    assert exported(collector) == [(2, 2)]


def test_such_a_program_gets_the_standard_numbers_for_its_own_files(start):
    program = start(f"setup_telemetry('shop', prometheus_port={free_port()})")
    program.do("""
        closed_at, opened_at = time.monotonic(), []
        note = lambda event, _: event == "socket.__new__" and opened_at.append(time.monotonic())
        sys.addaudithook(note)
        pipe, os.pipe = os.pipe, lambda: opened_at.append(time.monotonic()) or pipe()
        os.closerange(3, os.sysconf("SC_OPEN_MAX"))
    """)
    assert eventually(lambda: program.get("opened_at"))[0] >= program.get("closed_at") + 1


def test_the_workers_that_such_a_program_forks_still_flush(start, collector):
    program = start(DAEMON, **collector.variables)
    program.do("pid = os.fork() or (call(prices, 2), os.kill(os.getpid(), 15), time.sleep(99))")
    assert program.get("os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])") == -signal.SIGTERM
    assert exported(collector) == [(2, 2)]


def test_such_a_program_keeps_its_own_servers_and_gets_its_port_back(start):
    port = free_port()
    program = start(f"""
        import socket
        setup_telemetry("shop", prometheus_port={port}); prices = make(); call(prices, 2)
        os.closerange(3, os.sysconf("SC_OPEN_MAX"))
        servers = [socket.create_server(("127.0.0.1", 0)) for _ in range(9)]
        clients = [socket.create_connection(each.getsockname()) for each in servers]
    """)

    def calls():
        with suppress(httpx.HTTPError):
            return Scrape(port).total("calls_total")

    assert eventually(calls) == 2
    program.do("fork()")
    assert program.get("[each.accept()[0].send(b'x') for each in servers]") == [1] * 9
    program.end()
    assert "Traceback" not in program.stderr


def test_a_child_with_no_descriptor_to_spare_does_not_end_its_parent(start):
    program = start(f"""
        import resource
        {SHOP}
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
        pid = os.fork() or time.sleep(99)
        os.kill(pid, signal.SIGTERM)
    """)
    assert program.get("os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])") == -signal.SIGTERM
    program.end()


def test_such_a_programs_new_sockets_stay_open(start):
    program = start(DAEMON)
    program.do("for pair in pairs: [each.send(b'x') for each in pair]")
    program.do("time.sleep(1.5)")  # Our threads wake once a second.
    assert program.get("[each.recv(9).decode() for each in sum(pairs, ())]") == ["x"] * 40
    assert "cannot reach" not in program.stderr


def test_such_a_program_keeps_its_files_when_a_scrape_is_under_way(start):
    port = free_port()
    program = start(f"setup_telemetry('shop', prometheus_port={port})")
    with socket.create_connection(("127.0.0.1", port)) as scraper:
        Scrape(port)  # By its end, the earlier connection has been accepted too.
        program.do("""
            os.closerange(3, os.sysconf("SC_OPEN_MAX"))
            files = [os.open(os.devnull, os.O_RDONLY) for _ in range(40)]
        """)
        scraper.shutdown(socket.SHUT_WR)
        assert scraper.recv(1) == b""
    program.do("time.sleep(0.5); [os.fstat(each) for each in files]")


def test_nothing_is_written_to_the_files_that_such_a_program_opens(start, tmp_path):
    (log := tmp_path / "log").touch()
    opens = f"files = [open({str(log)!r}, 'a') for _ in range(40)]"
    program = start(DAEMON.replace("pairs = [socket.socketpair() for _ in range(20)]", opens))
    program.process.terminate()
    program.process.wait(60)
    assert log.read_text() == ""


def test_it_ends_a_process_at_once_while_the_interpreter_shuts_down(start):
    program = start(f"""
        {SHOP}

        class Slow:
            def __del__(self, kill=os.kill, pid=os.getpid(), sleep=time.sleep):
                kill(pid, 15), sleep(99)

        slow = Slow()
    """)
    program.process.communicate(timeout=10)
    assert program.process.returncode == -signal.SIGTERM
