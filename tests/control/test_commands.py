"""The commands with no Redis, against real processes."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
import time

from tests.control.program import Scrape, environment
from tests.support import eventually, free_port
from tripwatch.cli import status
from tripwatch.control.reports import CircuitReport
from tripwatch.control.service import summarise

SHOP = "enable_control('shop'); prices = make()"


def circuits(run, *options):
    return {
        each["name"]: each for each in json.loads(run("status", "--json", *options))["circuits"]
    }


def rows(table):
    return [re.split(r"\s{2,}", line.strip()) for line in table.splitlines()]


def test_status_says_which_since_when_why_how_many_and_the_trace(start, run):
    code = """
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider

        trace.set_tracer_provider(TracerProvider())
        enable_control("shop")
        prices, mail, trial = make(), make("mail"), make("trial", shadow=True)
    """
    first, second, _ = (start(code) for _ in range(3))
    began = time.time()
    trace_id = first.do("""
        with trace.get_tracer("app").start_as_current_span("request") as span:
            call(prices, 3 + 5, refuse)
        result = f"{span.get_span_context().trace_id:032x}"
    """)
    tripped = time.time()
    second.do("call(prices, 3 + 2, refuse); call(trial, 3 + 4, refuse)")

    found = circuits(run)
    prices, mail, trial = found["prices"], found["mail"], found["trial"]
    assert (prices["state"], prices["processes"]) == ("open", {"open": 2, "closed": 1})
    assert began <= prices["since"] <= tripped
    assert (prices["rejected"], prices["trace_id"]) == (7, trace_id)
    assert prices["cause"] == "ConnectionRefusedError"
    assert (mail["state"], mail["since"], mail["rejected"]) == ("closed", None, 0)
    assert (trial["shadow"], trial["rejected"], trial["would_reject"]) == (True, 0, 4)

    table = run("status")
    heading, prices, trial, mail, *_ = rows(table)
    assert heading == ["NAME", "STATE", "PROCESSES", "HOSTS", "SINCE", "REJECTED", "WHY"]
    assert prices[:4] + prices[5:6] == ["prices", "open", "2 open, 1 closed", "1", "7"]
    assert re.fullmatch(r"[\d.]+s ago", prices[4])
    assert prices[6] == "3 consecutive failures, last: ConnectionRefusedError; next probe in 10m"
    assert trial[1] == "shadow open"
    assert trial[6].endswith("would have rejected 4")
    assert mail == ["mail", "closed", "3 closed", "1"]
    assert f"prices: trace {trace_id}" in table


def test_a_throttled_circuit_shows_with_a_trace_that_no_sampler_drops(start, run, redis_server):
    code = f"""
        from opentelemetry.sdk.trace.export import SimpleSpanProcessor
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
        from tests.breaker.test_defaults import Traffic
        from tripwatch.fleet import RedisStore

        spans = InMemorySpanExporter()
        setup_telemetry("shop", log_level="error", span_processors=[SimpleSpanProcessor(spans)])
        traffic = Traffic(store=RedisStore({redis_server.url!r}, "default"))
        traffic.overload(10)
    """
    worker = start(code, OTEL_TRACES_SAMPLER="always_off")
    rejected, [trace_id] = worker.get(
        "traffic.rejected, [each.context.trace_id for each in spans.get_finished_spans()]"
    )
    for options in [], ["--redis", redis_server.url]:
        eventually(lambda: circuits(run, *options).get("db", {}).get("rejected") == rejected)  # noqa: B023
        row = rows(run("status", *options))[1]
        assert row[:3] == ["db", "throttled", "1 closed"]
        assert re.fullmatch(r"throttling: .*ConnectionError; admits \d\d% of calls", row[6])
        assert int(circuits(run, *options)["db"]["trace_id"], 16) == trace_id


def test_a_watch_on_a_small_terminal_keeps_the_reason_in_view(start):
    worker = start("enable_control('shop'); many = [make(f'b{n}') for n in range(50)]")
    worker.do("long = [make('a/long/name/' * 9 + str(n)) for n in range(9)]")
    ours, theirs = pty.openpty()
    quick = "from tripwatch.cli import main, status; status.INTERVAL = 0.05; main()"
    command = [sys.executable, "-c", quick, "status", "--watch"]
    variables = environment(TERM="xterm", COLUMNS="80", LINES="24")
    with subprocess.Popen(command, stdout=theirs, env=variables) as watch, open(ours) as screen:
        os.close(theirs)
        try:
            assert any("and 41 more, all closed" in line for line in screen)
            worker.do("call(many[49], 3, refuse)")
            assert any(line.startswith("b49: 3 consecutive failures") for line in screen)
        finally:
            watch.kill()


def test_a_long_name_leaves_a_narrow_table_readable(start, run, monkeypatch):
    start("enable_control('shop'); many = make('a/long/name/' * 8), make('[red]支付[/]')")
    run("open", "[red]支付[/]")
    monkeypatch.setenv("COLUMNS", "64")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    table = re.sub(r"\x1b.*?m", "", run("status"))
    assert rows(table)[1][:3] == ["[red]支付[/]", "forced open", "1 forced open"]
    assert max(map(len, table.splitlines())) <= 64


def test_opening_a_shadow_circuit_says_that_it_rejects_nothing(start, run):
    start(f"{SHOP}; trial = make('trial', shadow=True)")
    assert "rejects nothing" in run("open", "trial")
    assert "rejects nothing" not in run("open", "prices") + run("close", "trial")


def test_throttling_that_is_about_to_end_does_not_read_as_a_limit():
    report = CircuitReport(reason="throttling: most calls failed", admitted_share=1.0)
    why = status._why(summarise("db", [("host", "host", report)], None))
    assert why == "throttling: most calls failed; admits all calls for now"


def test_an_override_binds_later_processes_breakers_and_group_members_until_it_ends(start, run):
    first = start("enable_control('shop'); hosts = BreakerGroup('hosts'); hosts['a']")
    first.do("changes = []; prices = make(on_state_change=changes.append)")
    said = run("open", "prices", "--for", "10m", "--reason", "migration", "--by", "ana")
    assert said == "prices is forced open for 10m, in 1 process\n"
    run("open", "hosts/a")
    assert first.get("[(c.reason, c.source) for c in changes]") == [
        ["forced open: migration (by ana)", "command"]
    ]
    first.kill()

    assert 540 < circuits(run, "--service", "shop")["prices"]["override"]["expires_in"] <= 640
    later = start("prices = make(); enable_control('shop'); hosts = BreakerGroup('hosts')")
    assert later.get("prices.state, hosts['a'].state, hosts['b'].state") == ["open"] * 2 + [
        "closed"
    ]
    assert later.get("prices.reset() or prices.state") == "open"

    run("close", "prices")
    assert later.get("call(prices, 10, refuse) or prices.state") == "closed"
    run("reset", "prices")
    assert later.get("call(prices, 3, refuse) or prices.state") == "open"
    # A reset acts once, so a later command leaves the new trip alone.
    run("open", "hosts/a", "--for", "50ms")
    eventually(lambda: circuits(run)["hosts/a"]["processes"] == {"closed": 1})
    assert later.get("prices.state, make('hosts/a').state") == ["open", "closed"]


def test_a_stopped_worker_is_named_and_obeys_when_it_wakes(start, run):
    stopped, other = start(SHOP), start(SHOP)
    stopped.stop()
    assert f"No answer from process {stopped.pid}." in run("open", "prices")
    assert other.get("prices.state") == "open"
    assert json.loads(run("status", "--json"))["unanswered"] == [stopped.pid]
    stopped.resume()
    eventually(lambda: stopped.get("prices.state") == "open")


def test_two_services_stay_apart(start, run):
    shop, mail = start(SHOP), start(SHOP.replace("shop", "../mail é"))
    for command in (["status"], ["open", "prices"]):
        assert "give --service '../mail é' or 'shop'" in run(*command, status=2)
    assert "'shpo' is not running" in run("open", "prices", "--service", "shpo", status=2)
    assert "did you mean 'prices'?" in run("open", "price", "--service", "shop", status=1)
    run("open", "prices", "--service", "shop")
    assert [each.get("prices.state") for each in (shop, mail)] == ["open", "closed"]
    shop.kill()
    assert json.loads(run("status", "--json"))["service"] == "../mail é"
    mail.end()
    assert "no service is running" in run("status", status=2)


def test_a_parent_is_a_worker_only_while_it_makes_calls_or_has_no_children(start, run, run_folder):
    parent = start(f"{SHOP}; call(prices)")
    child = parent.get("fork()")
    eventually(lambda: circuits(run)["prices"]["processes"] == {"closed": 1})
    os.kill(child, signal.SIGKILL)
    parent.do("os.wait()")
    assert eventually(lambda: circuits(run))["prices"]["processes"] == {"closed": 1}
    assert [path.name.split("-")[0] for path in run_folder.glob("*/*")] == [str(parent.pid)]
    # This child runs the fork hooks too, and then becomes another program.
    parent.do("os.fork() or os.execlp('sleep', 'sleep', '99')")
    assert eventually(lambda: circuits(run))["prices"]["processes"] == {"closed": 1}
    parent.do("fork(lambda: call(prices)); call(prices)")
    assert circuits(run)["prices"]["processes"] == {"closed": 2}


def test_a_workers_helper_is_left_out_until_it_makes_a_call(start, run):
    port = free_port()
    worker = start(f"""
        from concurrent.futures import ProcessPoolExecutor
        from multiprocessing import get_context

        setup_telemetry("shop", prometheus_port={port})
        prices = make()

        def work():
            call(prices)

        call(prices, 3, refuse)
        pool = ProcessPoolExecutor(2, get_context("fork"))
        pool.submit(int).result()
    """)
    eventually(lambda: circuits(run)["prices"]["processes"] == {"open": 2})
    worker.do("prices.reset(); call(prices)")
    eventually(lambda: circuits(run)["prices"]["processes"] == {"closed": 1})
    assert Scrape(port).by("state", "status") == {"closed": 1, "open": 0, "half_open": 0}
    worker.do("pool.submit(work).result()")
    assert circuits(run)["prices"]["processes"] == {"closed": 1, "open": 1}


def test_a_master_is_left_out_through_redis_too(start, run, redis_server):
    master = start(f"""
        from tripwatch.fleet import RedisStore, thread

        thread.HEARTBEAT = 0.1
        enable_control("shop")
        prices = make(store=RedisStore({redis_server.url!r}, "default"))
    """)

    def processes():
        return circuits(run, "--redis", redis_server.url).get("prices", {}).get("processes")

    eventually(lambda: processes() == {"closed": 1})
    master.do("fork(prices.force_open)")
    eventually(lambda: processes() == {"forced_open": 1})


def test_a_listener_that_hangs_holds_up_no_call(start, run):
    worker = start(
        "enable_control('shop'); prices = make(on_state_change=lambda _: time.sleep(99))"
    )
    assert f"No answer from process {worker.pid}." in run("open", "prices")
    assert worker.get("call(prices, 5) or prices.snapshot().calls['rejected']") == 5
