"""The shared port, with workers that the test starts and ends itself."""

import json
import os
import re
import socket
import subprocess
from contextlib import closing

import psutil
import pytest

from tests.control.program import Scrape
from tests.support import eventually, free_port, require
from tripwatch.control import sockets
from tripwatch.export import slots


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def shop(port):
    return f"setup_telemetry('shop', prometheus_port={port}, log_level='error'); prices = make()"


def test_the_port_and_the_totals_outlive_the_worker_that_opened_it(start, shop, port, run_folder):
    first, second = start(f"{shop}; call(prices, 100)"), start(f"{shop}; call(prices, 3)")
    before = Scrape(port)
    assert sorted(before.by("worker_slot", "calls_total").values()) == [3, 100]

    # These are never scraped from it: it saves them by itself.
    first.do("call(prices, 7)")
    eventually(lambda: any("107.0" in each.read_text() for each in run_folder.glob("*/*/*.json")))
    first.kill()
    after = Scrape(port)
    assert after.by("pid", "tripwatch_worker_up") == {str(second.pid): 1}
    assert (after.total("calls_total"), after.total("status")) == (110, 1)

    start(f"{shop}; call(prices, 10)").end()
    last = Scrape(port)
    assert sorted(last.by("worker_slot", "calls_total").values()) == [3, 117]
    assert last.total("call_duration_seconds_bucket", le="+Inf") == 120
    assert not after.went_backwards_from(before) + last.went_backwards_from(after)


def test_a_new_run_of_the_service_starts_from_zero(start, shop, port):
    start(f"{shop}; call(prices, 5)").end()
    start(f"{shop}; call(prices, 2)")
    assert Scrape(port).total("calls_total") == 2


def test_a_process_that_opens_the_port_clears_nothing_while_another_holds_a_slot(
    start, shop, port, run_folder
):
    start(f"{shop}; call(prices, 5)").end()
    [folder] = run_folder.glob("*/metrics-*")
    # This one is like a worker that has closed the port, and is saving for the last time.
    [server_id] = (each.name.removeprefix("server-") for each in folder.glob("server-*"))
    with closing(slots.Slot(folder, folder / "1-last.sock", server_id)):
        start(f"{shop}; call(prices, 2)")
        assert Scrape(port).by("worker_slot", "calls_total") == {"0": 5, "1": 2}


def test_totals_outlast_a_moment_in_which_the_server_has_no_worker(start, shop, port):
    server = start()
    server.do(f"""
        def worker(calls):
            return fork(lambda: exec({shop!r}, globals()) or call(prices, calls))
    """)
    first = server.get("worker(5)")
    Scrape(port)
    server.do(f"os.kill({first}, signal.SIGKILL); os.wait(); worker(2)")
    assert Scrape(port).total("calls_total") == 7


def test_a_worker_that_exits_finishes_the_scrape_in_hand(start, shop, port):
    worker = start(f"{shop}; call(prices, 5)")
    with socket.create_connection(("127.0.0.1", port)) as client:
        Scrape(port)  # It is accepted after the first, which is therefore in hand.
        worker.process.stdin.close()
        worker.process.stdin = None
        eventually(lambda: not _is_open(port))
        client.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
        assert b"circuit_breaker_calls_total" in client.makefile("rb").read()
    assert (worker.process.wait(60), worker.stderr) == (0, "")


def test_children_that_end_at_once_cut_no_scrape_short(start, shop, port):
    start(f"""
        import threading

        def fork_for_ever():
            while True:
                os.waitpid(os.fork() or time.sleep(0.03) or os._exit(0), 0)

        {shop}
        call(prices, 5)
        threading.Thread(target=fork_for_ever).start()
    """)
    assert {Scrape(port).total("calls_total") for _ in range(20)} == {5}


def test_workers_that_are_stopped_or_hang_in_a_collection_are_named_and_their_values_stand(
    start, shop, port
):
    opener, hung, other = (start(f"{shop}; call(prices, {calls})") for calls in (5, 10, 0))
    Scrape(port)
    opener.stop()
    hung.do("""
        from opentelemetry import metrics

        metrics.get_meter("app").create_observable_gauge("slow", [lambda _: time.sleep(99)])
    """)
    other.do("call(prices, 2)")
    scrape = Scrape(port)
    up = {str(opener.pid): 0, str(hung.pid): 0, str(other.pid): 1}
    assert scrape.by("pid", "tripwatch_worker_up") == up
    assert scrape.total("calls_total") == 17


COLLECTS_SLOWLY = """
    import prometheus_client

    def work():
        ends = time.monotonic() + 2
        while time.monotonic() < ends:
            pass
        return 1

    prometheus_client.Gauge("slow", "Slow").set_function(work)
"""


def test_a_scrape_waits_for_a_collection_that_is_slow_but_at_work(start, shop, port):
    patched = f"import gevent.monkey; gevent.monkey.patch_all(); {shop}"
    workers = [start(shop), start(shop), start(patched)]
    for worker in workers[1:]:
        worker.do(COLLECTS_SLOWLY)
        # Under gevent the worker runs its greenlets only while it sleeps, and not in `readline`.
        print(json.dumps("time.sleep(99)"), file=worker.process.stdin, flush=True)
    scrape = Scrape(port)
    assert scrape.by("pid", "tripwatch_worker_up") == {str(each.pid): 1 for each in workers}
    assert scrape.total("slow") == 2


def test_a_save_that_blocks_asks_for_no_more_time_however_busy_its_process_is(
    start, shop, port, run_folder
):
    worker = start(f"""
        import prometheus_client, threading
        from tripwatch.export import prometheus, saver

        prometheus.HUNG_AFTER = saver.HUNG_AFTER = 0.6
        {shop}
        prometheus_client.Gauge("hung", "Hung").set_function(lambda: time.sleep(99))
    """)
    Scrape(port)
    worker.do("threading.Thread(target=exec, args=['while True: pass'], daemon=True).start()")
    [path] = run_folder.glob("*/*.sock")
    with sockets.send(path, f"save 127.0.0.1-{port}") as connection:
        connection.settimeout(60)
        assert connection.makefile("rb").readline() == b'{"error": "hung"}\n'


def test_a_forked_child_counts_the_applications_own_metrics_from_zero(start, shop, port):
    parent = start(f"""
        from prometheus_client import REGISTRY, Counter, Gauge, Histogram, Summary

        {shop}
        orders, size = Counter("orders", "", ["kind"]).labels("new"), Gauge("size", "")
        waits, weights = Histogram("waits", ""), Summary("weights", "")

        def work():
            call(prices), orders.inc(), waits.observe(1), weights.observe(1), size.inc()

        work()
        # A save on another thread can hold these locks at the fork.
        with REGISTRY._lock, orders._value._lock, size._value._lock:
            fork(lambda: signal.alarm(20) or work() or signal.alarm(0))
    """)
    scrape = Scrape(port)
    for name in "calls_total", "orders_total", "waits_count", "weights_sum":
        assert scrape.total(name) == 2, name
    assert max(scrape.by("worker_slot", "size").values()) == 2
    assert parent.stderr == ""


def test_a_slot_in_use_is_never_old_enough_to_be_cleaned_away(start, shop, port, run_folder):
    start(f"{shop}; call(prices, 5)")
    Scrape(port)
    for path in run_folder.glob("*/*/*"):
        os.utime(path, (0, 0))
    Scrape(port)
    for path in run_folder.glob("*/*/*.lock"):
        if path.stat().st_mtime == 0:
            path.unlink()
    assert Scrape(port).total("calls_total") == 5


def test_a_slot_keeps_what_its_worker_stops_reporting_up_to_a_limit(tmp_path, monkeypatch):
    def save(*names):
        slot = slots.Slot(tmp_path, tmp_path / "2-new.sock", "server")
        for name in names:
            page = f'# HELP n_total N\n# TYPE n_total counter\nn_total{{name="{name}"}} 1.0\n'
            slot.save(page, tmp_path / "1-a.sock", is_worker=True)
        slot.close()
        return re.findall(r'name="(.)".* (\d)', slots.render(tmp_path, {}))

    monkeypatch.setattr(slots, "MOST_INHERITED", 2)
    assert save("a", "b", "c", "a") == [("b", "1"), ("c", "1"), ("a", "1")]
    assert save("c", "d") == [("a", "1"), ("c", "2"), ("d", "1")]


def test_a_worker_whose_lock_was_deleted_does_not_inherit_its_own_calls(tmp_path):
    process = tmp_path / "1-own.sock"
    for _ in range(2):
        slot = slots.Slot(tmp_path, process, "server")
        slot.save("# HELP calls Calls\n# TYPE calls counter\ncalls 2.0\n", process, True)
        slot.close()
        (tmp_path / "slots.lock").unlink()
    assert 'calls{worker_slot="0"} 2.0\n' in slots.render(tmp_path, {process: True})


def test_a_worker_that_starts_while_the_only_other_is_stopped_joins_later(start, shop, port):
    first = start(shop)
    first.stop()
    start(f"{shop}; call(prices, 2)")
    first.kill()
    eventually(lambda: _is_open(port))
    assert Scrape(port).total("calls_total") == 2


def _is_open(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def test_a_masters_own_calls_count_once_and_its_circuits_are_not_shown(start, shop, port):
    master = start(f"{shop}; call(prices, 7)")
    Scrape(port)
    for _ in range(2):
        master.do("fork(lambda: call(prices, 3 + 4, refuse))")
    eventually(lambda: Scrape(port).total("status") == 2)
    scrape = Scrape(port)
    outcomes = {key: n for key, n in scrape.by("outcome", "calls_total").items() if n}
    assert outcomes == {"success": 7, "failure": 6, "rejected": 8}
    assert scrape.total("call_duration_seconds_count") == 13
    assert scrape.total("status", state="closed") == 0
    assert len(scrape.by("service_instance_id", "target_info")) == 2


def test_the_applications_own_metrics_are_shown_in_a_form_that_prometheus_reads(start, shop, port):
    code = f"""
        import prometheus_client
        from opentelemetry import metrics

        {shop}
        odd = make('a "b" {{c}} \\\\ é # HELP x')
        call(odd, 2)
        prometheus_client.Counter("orders", "Two\\n# HELP lines", ["worker"]).labels("a}} 1").inc(3)
        prometheus_client.Counter("jobs", "Jobs", ["worker_slot"]).labels("a").inc()
        prometheus_client.Summary("weights", "Weights").observe(2.5)
        prometheus_client.Gauge("nothing", "No number").set(float("nan"))
        metrics.get_meter("app").create_counter("carts", description="Carts").add(4)
    """
    start(code), start(code)
    scrape = Scrape(port)
    assert scrape.total("calls_total", name='a "b" {c} \\ é # HELP x') == 4
    assert scrape.by("worker", "orders_total") == {"a} 1": 6}
    assert scrape.by("exported_worker_slot", "jobs_total") == {"a": 2}
    assert (scrape.total("weights_sum"), scrape.total("carts_total")) == (5, 8)
    command = [require("promtool"), "check", "metrics"]
    checked = subprocess.run(command, input=scrape.text, capture_output=True, text=True)
    assert checked.returncode in (0, 3), checked.stderr  # 3 is for advice on names.
    assert "error" not in checked.stderr


def test_another_service_cannot_have_the_port(start, shop):
    start(shop)
    with pytest.raises(AssertionError, match="cannot serve metrics on"):
        start(shop.replace("shop", "mail"))


def test_the_standard_variables_open_the_port_or_warn(start, port):
    code = "setup_telemetry('shop'); prices = make(); call(prices)"
    variables = {"OTEL_METRICS_EXPORTER": "prometheus", "OTEL_EXPORTER_PROMETHEUS_PORT": str(port)}
    assert [start(code, **variables).stderr for _ in range(2)] == ["", ""]
    assert Scrape(port).total("calls_total") == 2
    other = start(code, OTEL_SERVICE_NAME="mail", **variables)
    assert "'prometheus' is ignored: [Errno" in other.stderr


def test_the_port_works_beside_a_provider_that_is_already_set(start, port):
    master = start(f"""
        from opentelemetry import metrics
        from opentelemetry.sdk.metrics import MeterProvider
        from tripwatch.export.prometheus import serve_beside_global_provider

        metrics.set_meter_provider(MeterProvider())
        serve_beside_global_provider("shop", "127.0.0.1", {port})
        prices = make()
        call(prices, 2)
    """)
    master.do("fork(lambda: call(prices, 3))")
    scrape = Scrape(port)
    assert scrape.total("calls_total") == scrape.total("call_duration_seconds_count") == 5


@pytest.mark.parametrize("first", ["", "import gevent.monkey; gevent.monkey.patch_all()"])
def test_a_scrape_that_is_under_way_at_a_fork_is_left_to_the_parent(start, port, first):
    def is_held_by(pid):
        peers = [each.raddr for each in psutil.Process(pid).net_connections("tcp")]
        return scraper.getsockname() in peers

    program = start(f"{first}\nsetup_telemetry('shop', prometheus_port={port})")
    with socket.create_connection(("127.0.0.1", port)) as scraper:
        eventually(lambda: program.do("time.sleep(0.01)") or is_held_by(program.pid))
        assert not is_held_by(program.get("fork()"))
        scraper.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
        eventually(lambda: program.do("time.sleep(0.01)") or not is_held_by(program.pid))
        with scraper.makefile("rb") as reply:
            assert reply.read().count(b"HTTP/1.0 200") == 1
