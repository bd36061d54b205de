"""`setup_telemetry` sets globals, so each test runs a program of its own."""

import json
import os
import re
import socket
import textwrap
import threading
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.grafana.board import PANELS
from tests.grafana.receiver import Post, receiving
from tests.support import eventually, free_port, run_python
from tripwatch import setup_telemetry

PRELUDE = """
import contextlib, multiprocessing, os, sys, threading, structlog
from opentelemetry import metrics, trace
from tripwatch import CircuitBreaker, ConsecutiveFailures, setup_telemetry

breaker = CircuitBreaker("payments", trip=ConsecutiveFailures(3), open_for=3600)

def refuse():
    raise ConnectionRefusedError("secret")

def work(successes=2):
    for function in [str] * successes + [refuse] * 5:
        with contextlib.suppress(Exception):
            breaker.call(function)
"""
# A loaded machine may need longer than the default to flush.
SET_UP = "setup_telemetry('shop', flush_timeout=60)\n"
# Left to themselves, these exporters would wait for an hour and the SDK's exit hooks for 30 s.
IMPATIENT = "import signal; signal.alarm(28); setup_telemetry('shop', flush_timeout=0.5)"
TRIP_SPAN = "circuit_breaker.state_change payments"


def run(*parts, **variables):
    env = {key: value for key, value in os.environ.items() if not key.startswith("OTEL_")}
    env |= {f"OTEL_{key}": value for key, value in variables.items()}
    program = "\n".join(textwrap.dedent(part) for part in (PRELUDE, *parts))
    return run_python(program, env=env)


def attributes(item):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in item.attributes}


class Process:
    """What one process exported."""

    def __init__(self):
        self.resource, self.spans, self.logs, self.metrics = {}, [], [], {}

    def with_outcome(self, items, outcome):
        return [i for i in items if attributes(i).get("circuit_breaker.outcome") == outcome]

    def calls(self):
        points = self.metrics["circuit_breaker.calls"].sum.data_points
        return +Counter({attributes(p)["circuit_breaker.outcome"]: p.as_int for p in points})

    def durations(self):
        return self.metrics["circuit_breaker.call.duration"].histogram.data_points


def decode(posts):
    """Map each instance id to its Process. The latest export of a metric stands."""
    processes = defaultdict(Process)

    def scopes(post, request, noun):
        for batch in getattr(request.FromString(post.body), f"resource_{noun}"):
            process = processes[attributes(batch.resource)["service.instance.id"]]
            process.resource = attributes(batch.resource)
            yield from ((process, scope) for scope in getattr(batch, f"scope_{noun}"))

    for post in posts:
        if "trace" in post.path:
            for process, scope in scopes(post, ExportTraceServiceRequest, "spans"):
                process.spans += scope.spans
        elif "logs" in post.path:
            for process, scope in scopes(post, ExportLogsServiceRequest, "logs"):
                process.logs += scope.log_records
        else:
            for process, scope in scopes(post, ExportMetricsServiceRequest, "metrics"):
                process.metrics |= {metric.name: metric for metric in scope.metrics}
    return processes


def exported(*parts, **variables):
    with receiving() as collector:
        run(*parts, EXPORTER_OTLP_ENDPOINT=collector.url, **variables)
    return list(decode(collector.posts).values())


def assert_one_connected_trip(process):
    def ids(item):
        return item.trace_id, item.span_id

    [trip] = (span for span in process.spans if span.name == TRIP_SPAN)
    failures = process.with_outcome(process.spans, "failure")
    assert (trip.trace_id, trip.parent_span_id) == ids(failures[-1])

    rejections = process.with_outcome(process.spans, "rejected")
    assert [[ids(link) for link in span.links] for span in rejections] == [[ids(trip)]] * 2

    [warning] = (log for log in process.logs if log.severity_text == "WARN")
    assert warning.body.string_value == "circuit_breaker.state_change"
    assert ids(warning) == ids(trip)
    failure_logs = process.with_outcome(process.logs, "failure")
    assert [ids(log) for log in failure_logs] == [ids(span) for span in failures]

    for outcome in ("success", "failure"):
        [point] = process.with_outcome(process.durations(), outcome)
        spans = {ids(span) for span in process.with_outcome(process.spans, outcome)}
        assert point.exemplars
        assert {ids(exemplar) for exemplar in point.exemplars} <= spans


def test_spans_links_exemplars_and_logs_arrive_connected():
    [process] = exported(SET_UP, "work()")

    assert process.resource["service.name"] == "shop"
    assert process.calls() == {"success": 2, "failure": 3, "rejected": 2}
    assert_one_connected_trip(process)
    assert "secret" not in str([process.spans, process.logs, process.metrics])


@contextmanager
def grpc_collector(hold=int):
    """Yields the posts, and the variables that lead to them. `hold` may delay each answer."""
    posts = []

    class Collector(grpc.GenericRpcHandler):
        def service(self, call):
            def answer(body, context):
                hold()
                if context.is_active():
                    posts.append(Post(call.method, body, ()))
                return b""

            return grpc.unary_unary_rpc_method_handler(answer)

    server = grpc.server(ThreadPoolExecutor(8), [Collector()])
    endpoint = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        yield posts, {"EXPORTER_OTLP_ENDPOINT": endpoint, "EXPORTER_OTLP_PROTOCOL": "grpc"}
    finally:
        server.stop(None).wait()


def test_they_arrive_over_grpc_too():
    with grpc_collector() as (posts, variables):
        run(SET_UP, "work()", **variables)
    [process] = decode(posts).values()
    assert_one_connected_trip(process)


def test_no_grpc_export_is_under_way_at_a_fork_and_one_that_was_cancelled_is_sent_again(tmp_path):
    exporting, forked = tmp_path / "exporting", tmp_path / "forked"
    program = f"""
        import time

        {SET_UP.strip()}
        breaker.call(str)
        threading.Thread(target=trace.get_tracer_provider().force_flush).start()
        while not os.path.exists({str(exporting)!r}):
            time.sleep(0.01)
        join = start(10)
        open({str(forked)!r}, "w").close()
        join()
    """
    with grpc_collector(lambda: exporting.touch() or eventually(forked.exists)) as (posts, given):
        result = run(FORKS["multiprocessing"], program, **given)
    assert result.stderr.count("StatusCode.CANCELLED") == 1
    assert sorted(len(each.spans) for each in decode(posts).values()) == [1, 16]


FORKS = {
    "os.fork": """
        def start(successes):
            if not (pid := os.fork()):
                work(successes)
                sys.exit()
            return lambda: os.waitpid(pid, 0)
    """,
    "multiprocessing": """
        def start(successes):
            worker = multiprocessing.get_context("fork").Process(target=work, args=[successes])
            worker.start()
            return worker.join
    """,
}


@pytest.mark.parametrize("fork", FORKS)
def test_four_forked_workers_and_their_parent_add_up_exactly(fork):
    program = """
        for _ in range(7):
            breaker.call(str)
        # Each exporter now has an open connection for the workers to inherit.
        trace.get_tracer_provider().force_flush()
        metrics.get_meter_provider().force_flush()
        for _ in range(2):
            breaker.call(str)
        for join in [start(successes) for successes in (10, 20, 30, 40)]:
            join()
    """
    with receiving() as collector:
        run(SET_UP, FORKS[fork], program, EXPORTER_OTLP_ENDPOINT=collector.url)

    processes = sorted(decode(collector.posts).values(), key=lambda p: p.calls()["success"])
    assert [process.calls()["success"] for process in processes] == [9, 10, 20, 30, 40]
    assert sum((process.calls() for process in processes), Counter()) == {
        "success": 109,
        "failure": 12,
        "rejected": 8,
    }
    assert sum(point.count for process in processes for point in process.durations()) == 121
    assert sum(len(process.spans) for process in processes) == 129 + 4
    for worker in processes[1:]:
        assert_one_connected_trip(worker)
    for client in {post.client for post in collector.posts}:
        assert len(decode(post for post in collector.posts if post.client == client)) == 1


@pytest.mark.parametrize("given", ["None", "provider"])
def test_a_child_of_an_application_with_its_own_meter_provider_counts_from_zero(given):
    run(f"""
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.metrics.export import InMemoryMetricReader
        from tripwatch import Telemetry

        provider = MeterProvider([reader := InMemoryMetricReader()])
        {given} or metrics.set_meter_provider(provider)
        prices = CircuitBreaker("prices", telemetry=Telemetry(meter_provider={given}))
        orders = provider.get_meter("app").create_histogram("orders")

        def counts_after(calls):
            for _ in range(calls):
                prices.call(int), orders.record(1)
            scopes = reader.get_metrics_data().resource_metrics[0].scope_metrics
            found = {{each.name: each.data for scope in scopes for each in scope.metrics}}
            histograms = found["circuit_breaker.call.duration"], found["orders"]
            return [sum(point.count for point in each.data_points) for each in histograms]

        assert counts_after(5) == [5, 5]
        if not (pid := os.fork()):
            os._exit(counts_after(2) != [2, 7])  # The application's own are its own business.
        assert os.waitpid(pid, 0)[1] == 0
    """)


def test_a_worker_forked_in_the_middle_of_a_collection_still_reports():
    program = """
        collecting, forked = threading.Event(), threading.Event()
        parent = os.getpid()

        def dawdle(options):
            if os.getpid() == parent:
                collecting.set()
                forked.wait()
            return []

        metrics.get_meter("test").create_observable_gauge("slow", [dawdle])
        threading.Thread(target=metrics.get_meter_provider().force_flush).start()
        collecting.wait()
        join = start(10)
        forked.set()
        join()
    """
    processes = exported(SET_UP, FORKS["multiprocessing"], program)
    assert sorted(process.calls()["success"] for process in processes) == [0, 10]


def test_a_worker_forked_in_the_middle_of_an_export_still_reports(tmp_path):
    exporting = tmp_path / "exporting"
    program = f"""
        threading.Thread(target=metrics.get_meter_provider().force_flush).start()
        while not os.path.exists({str(exporting)!r}):
            os.sched_yield()
        start(10)()
    """

    def answer_after_the_fork():
        eventually(lambda: collector.posts, within=60)
        exporting.touch()
        eventually(lambda: len(collector.posts) > 1, within=60)
        collector.answering.set()

    with receiving() as collector:
        collector.answering.clear()
        threading.Thread(target=answer_after_the_fork).start()
        run(SET_UP, FORKS["multiprocessing"], program, EXPORTER_OTLP_ENDPOINT=collector.url)
    assert sorted(each.calls()["success"] for each in decode(collector.posts).values()) == [0, 10]


def test_a_worker_that_sets_up_for_itself_is_flushed():
    program = f"""
        def main():
            {SET_UP.strip()}
            work()

        worker = multiprocessing.get_context("fork").Process(target=main)
        worker.start()
        worker.join()
    """
    [process] = exported(program)
    assert_one_connected_trip(process)


def test_a_trip_survives_a_sampler_that_keeps_nothing():
    [process] = exported(SET_UP, "work()", TRACES_SAMPLER="always_off")

    [span] = process.spans
    assert span.name == TRIP_SPAN
    assert process.logs[-1].span_id == span.span_id


def test_the_dashboards_log_and_trace_queries_name_only_what_a_trip_carries():
    program = """
        work()
        breaker.force_open()
    """
    [process] = exported(SET_UP, program)
    logql, traceql = (panel["targets"][0] for panel in PANELS[-2:])

    in_logs = {key.replace(".", "_") for log in process.logs for key in attributes(log)}
    assert set(re.findall(r"circuit_breaker_\w+", logql["expr"])) <= in_logs
    assert f'|= "{process.logs[-1].body.string_value}"' in logql["expr"]
    [trip] = (s for s in process.spans if s.name == TRIP_SPAN and s.parent_span_id)
    assert (
        set(re.findall(r'span\.([\w.]+) = "(\w+)"', traceql["query"])) <= attributes(trip).items()
    )
    in_spans = {key for span in process.spans for key in attributes(span)}
    assert set(re.findall(r"span\.([\w.]+)", traceql["query"])) <= in_spans


def test_the_standard_variables_rename_the_service_and_turn_signals_off():
    [process] = exported(
        SET_UP, "work()", SERVICE_NAME="other", TRACES_EXPORTER="none", LOGS_EXPORTER="none"
    )
    assert process.resource["service.name"] == "other"
    assert process.metrics
    assert not process.spans + process.logs


def test_the_applications_own_records_are_exported_whatever_they_hold():
    program = r"""
        class Mute:
            def __str__(self):
                raise RuntimeError

        log = structlog.get_logger()
        with trace.get_tracer("app").start_as_current_span("request"):
            log.info("odd", big=2**70, thing=range(3), text="\ud800", mute=Mute(),
                     trace_id="f" * 40, span_id="1")
        try:
            refuse()
        except OSError:
            log.exception("failed")
        log.debug("too low")
    """
    [process] = exported(SET_UP, program)

    odd, failed = process.logs
    assert attributes(odd) == {
        "big": str(2**70),
        "thing": "range(0, 3)",
        "text": r"\ud800",
        "mute": "<Mute>",
    }
    assert odd.span_id == process.spans[0].span_id
    assert failed.severity_text == "ERROR"
    assert "ConnectionRefusedError" in attributes(failed)["exception.stacktrace"]


def test_a_hung_collector_holds_up_no_call_and_no_exit():
    program = "work(successes=5000)"  # More than the span queue holds.
    with receiving() as collector:
        collector.answering.clear()
        result = run(
            IMPATIENT, program, EXPORTER_OTLP_ENDPOINT=collector.url, EXPORTER_OTLP_TIMEOUT="3600"
        )
    assert "not exported within flush_timeout=0.5" in result.stderr
    assert "/v1/traces" in {post.path for post in collector.posts}


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_a_collector_that_is_down_holds_up_no_exit(protocol):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        result = run(
            IMPATIENT,
            "work()",
            EXPORTER_OTLP_HEADERS="key=hunter2",
            EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{deaf.getsockname()[1]}",
            EXPORTER_OTLP_PROTOCOL=protocol,
            EXPORTER_OTLP_TIMEOUT="3600",
        )
    assert "Traceback" not in result.stderr
    assert "hunter2" not in result.stderr


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_a_failed_export_does_not_log_the_endpoints_path(protocol):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        port = deaf.getsockname()[1]
        result = run(
            """
            import logging

            has_failed, watcher = threading.Event(), logging.Handler()
            watcher.emit = lambda record: "Transient" in record.getMessage() and has_failed.set()
            logging.basicConfig(handlers=[logging.StreamHandler(), watcher])
            setup_telemetry("shop")
            work()
            threading.Thread(target=trace.get_tracer_provider().force_flush).start()
            os._exit(not has_failed.wait(30))
            """,
            EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{port}/hunter2?key=hunter2",
            EXPORTER_OTLP_PROTOCOL=protocol,
        )
    assert str(port) in result.stderr
    assert "hunter2" not in result.stderr


def test_what_the_application_has_set_is_left_alone():
    program = """
        from opentelemetry import logs
        from opentelemetry.sdk.logs import LoggerProvider
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.trace import TracerProvider

        def current():
            return (trace.get_tracer_provider(), metrics.get_meter_provider(),
                    logs.get_logger_provider(), structlog.get_config())

        trace.set_tracer_provider(TracerProvider())
        metrics.set_meter_provider(MeterProvider())
        logs.set_logger_provider(LoggerProvider())
        structlog.configure(processors=[structlog.processors.KeyValueRenderer()])
        before = current()
        setup_telemetry("shop")
        work()
        assert current() == before
    """
    assert exported(program) == []


def test_what_the_application_has_not_set_is_still_set_up():
    program = """
        from opentelemetry.sdk.trace import TracerProvider
        from tripwatch.telemetry.log_bridge import to_opentelemetry

        trace.set_tracer_provider(TracerProvider())
        structlog.configure(processors=[to_opentelemetry, structlog.processors.JSONRenderer()])
    """
    [process] = exported(program, SET_UP, "work()")
    assert process.metrics
    assert process.logs
    assert not process.spans


def test_it_says_when_the_applications_structlog_keeps_records_from_the_collector():
    program = """
        structlog.configure(processors=[structlog.processors.JSONRenderer()])
        setup_telemetry("shop", flush_timeout=60, log_processors=[print])
    """
    with receiving() as collector:
        result = run(program, EXPORTER_OTLP_ENDPOINT=collector.url)
    assert "add tripwatch.telemetry.log_bridge.to_opentelemetry" in result.stderr
    assert "log_processors unused" in result.stderr


def test_an_application_with_its_own_providers_is_not_told_to_find_a_destination():
    program = """
        from opentelemetry.sdk.trace import TracerProvider

        trace.set_tracer_provider(TracerProvider())
        setup_telemetry("shop")
    """
    assert run(program).stderr == ""


def test_a_missing_exporter_names_its_extra():
    program = """
        sys.modules["opentelemetry.exporter.otlp"] = None
        try:
            setup_telemetry("shop")
        except ImportError as error:
            print(error)
    """
    with receiving() as collector:
        assert "tripwatch[otlp]" in run(program, EXPORTER_OTLP_ENDPOINT=collector.url).stdout


@pytest.mark.parametrize(
    ("suffix", "value", "protocol"),
    [
        ("HEADERS", "Authorization: Bearer hunter2", "http/protobuf"),
        ("HEADERS", "team=a,key=hunter2;", "grpc"),
        ("LOGS_HEADERS", "key=hunter2%0Amore", "http/protobuf"),
        ("ENDPOINT", "me:hunter2@127.0.0.1:{port}", "http/protobuf"),
        ("ENDPOINT", "http://me:hunter2@127.0.0.1:{port}x", "http/protobuf"),
        ("TRACES_ENDPOINT", "http://me:hunter2@127.0.0.1:{port}", "grpc"),
    ],
)
def test_a_variable_that_an_exporter_would_log_is_refused_without_its_value(
    suffix, value, protocol
):
    program = """
        try:
            setup_telemetry("shop")
        except ValueError as error:
            print(error)
        work()
    """
    with receiving() as collector:
        variables = {
            "EXPORTER_OTLP_ENDPOINT": collector.url,
            "EXPORTER_OTLP_PROTOCOL": protocol,
            f"EXPORTER_OTLP_{suffix}": value.format(port=collector.server_port),
        }
        result = run(program, **variables)
    assert f"OTEL_EXPORTER_OTLP_{suffix} " in result.stdout
    assert "hunter2" not in result.stdout + result.stderr


def test_headers_as_vendors_write_them_are_accepted():
    headers = "Authorization=Basic aHVudGVyMg==, x-team = a%2Cb,api_key=Bearer%20a+b/c%0A,"
    [process] = exported(SET_UP, "work()", EXPORTER_OTLP_HEADERS=headers)
    assert process.spans


def test_a_second_call_doubles_nothing():
    [process] = exported(SET_UP, SET_UP, "work()")
    assert_one_connected_trip(process)


def test_a_caller_reads_its_signals_back_while_they_are_exported():
    program = """
        from opentelemetry.sdk.metrics.export import InMemoryMetricReader
        from opentelemetry.sdk.trace.export import SimpleSpanProcessor
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

        spans, reader, records = InMemorySpanExporter(), InMemoryMetricReader(), []

        def keep(logger, method, record):
            records.append(record)
            raise structlog.DropEvent

        setup_telemetry(
            "shop", flush_timeout=60, log_level="debug", log_processors=[keep],
            span_processors=[SimpleSpanProcessor(spans)], metric_readers=[reader],
        )
        work()
        assert len(spans.get_finished_spans()) == len(records) == 8
        assert reader.get_metrics_data()
    """
    [process] = exported(program)
    assert len(process.spans) == len(process.logs) == 8


def test_without_a_destination_it_says_so_and_logs_to_stderr():
    result = run("setup_telemetry('shop'); work()")

    warning, *records = result.stderr.splitlines()
    assert "set OTEL_EXPORTER_OTLP_ENDPOINT or pass prometheus_port" in warning
    assert [json.loads(record)["level"] for record in records].count("warning") == 1
    assert not result.stdout


def test_a_taken_port_is_named_and_another_can_be_tried():
    port = free_port()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        taken_port = taken.getsockname()[1]
        result = run(f"""
            import httpx
            try:
                setup_telemetry("shop", prometheus_port={taken_port})
            except OSError as error:
                print(error)
            setup_telemetry("shop", prometheus_port={port})
            print(httpx.get("http://127.0.0.1:{port}/metrics", trust_env=False, timeout=60).text)
        """)
    assert f"cannot serve metrics on 127.0.0.1:{taken_port}" in result.stdout
    assert 'circuit_breaker_status{circuit_breaker_name="payments"' in result.stdout


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"service_name": " "}, "service_name=' '"),
        ({"prometheus_port": "9464"}, "prometheus_port='9464'"),
        ({"prometheus_port": 70000}, "prometheus_port=70000"),
        ({"flush_timeout": float("nan")}, "flush_timeout=nan"),
        ({"log_level": "loud"}, "log_level='loud'"),
    ],
)
def test_a_bad_setting_is_named(options, complaint):
    with pytest.raises(ValueError, match=complaint):
        setup_telemetry(**{"service_name": "shop", **options})


def test_each_signal_can_go_to_the_console_beside_otlp_or_alone():
    with receiving() as collector:
        printed = run(
            SET_UP,
            "work()",
            EXPORTER_OTLP_ENDPOINT=collector.url,
            EXPORTER_OTLP_PROTOCOL="HTTP/PROTOBUF",
            TRACES_EXPORTER="otlp, Console",
            METRICS_EXPORTER="console",
            LOGS_EXPORTER="console",
        )
    [process] = decode(collector.posts).values()
    assert TRIP_SPAN in {span.name for span in process.spans}
    assert not process.metrics
    assert not process.logs
    for line in (f'"name": "{TRIP_SPAN}"', '"circuit_breaker.calls"', '"severity_text": "WARN"'):
        assert line in printed.stdout
    assert "ignored" not in printed.stderr


def test_an_unknown_choice_is_named_and_ignored():
    with receiving() as collector:
        result = run(
            SET_UP,
            "work()",
            EXPORTER_OTLP_ENDPOINT=collector.url,
            EXPORTER_OTLP_PROTOCOL="http/json",
            TRACES_EXPORTER="zipkin",
            LOGS_EXPORTER="prometheus,otlp",
        )
    assert "OTEL_TRACES_EXPORTER='zipkin' is ignored" in result.stderr
    assert "OTEL_LOGS_EXPORTER='prometheus' is ignored" in result.stderr
    assert "OTEL_EXPORTER_OTLP_PROTOCOL='http/json' is ignored" in result.stderr
    [process] = decode(collector.posts).values()
    assert_one_connected_trip(process)


def test_an_installed_exporter_is_used_and_one_that_is_broken_only_warns(tmp_path):
    (plugin := tmp_path / "plugin-1.dist-info").mkdir()
    (plugin / "METADATA").write_text("Name: plugin")
    (plugin / "entry_points.txt").write_text(
        "[opentelemetry_traces_exporter]\n"
        "mine = opentelemetry.sdk.trace.export:ConsoleSpanExporter\n"
        "broken = missing:Exporter\n"
    )
    install = f"sys.path.append({str(tmp_path)!r})"
    result = run(install, SET_UP, "work()", TRACES_EXPORTER="broken,mine")
    assert TRIP_SPAN in result.stdout
    assert "exporter 'broken' cannot start (ModuleNotFoundError)" in result.stderr


def test_workers_that_the_platform_gives_one_id_have_a_series_each():
    program = f"""
        def main(successes):
            {SET_UP.strip()}
            work(successes)

        for successes in (100, 3):
            worker = multiprocessing.get_context("fork").Process(target=main, args=[successes])
            worker.start()
            worker.join()
    """
    processes = exported(program, RESOURCE_ATTRIBUTES="service.instance.id=pod-7")
    assert [process.calls()["success"] for process in processes] == [100, 3]
    assert all(each.resource["service.instance.id"].startswith("pod-7-") for each in processes)


def test_a_forked_child_is_a_new_instance_even_if_the_sdk_does_not_rename_it():
    run("""
        from tripwatch.export.providers import create_resource

        resource = create_resource("shop")
        if not (pid := os.fork()):
            os._exit(not resource.attributes["service.instance.id"].endswith(f"-{os.getpid()}"))
        assert os.waitpid(pid, 0)[1] == 0
    """)


MANY = """
    import json
    from opentelemetry.sdk.metrics.export import InMemoryMetricReader

    reader = InMemoryMetricReader()
    setup_telemetry("shop", metric_readers=[reader], log_level="error")
    many = [CircuitBreaker(f"b{n}", ramp_up=1) for n in range(int(os.environ["OTEL_MANY"]))]
    for each in many:
        each.call(str)
        each.admit().ignore()
        with contextlib.suppress(OSError):
            each.call(refuse)
    reader.get_metrics_data()
    many[-1].force_open()
    found = {}
    for metric in reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics:
        points = metric.data.data_points
        names = {point.attributes.get("circuit_breaker.name") for point in points} - {"payments"}
        total = sum(getattr(point, "count", None) or point.value for point in points)
        found[metric.name.removeprefix("circuit_breaker.")] = {"names": list(names), "sum": total}
    print(json.dumps(found))
"""


def test_two_thousand_breakers_are_all_named_in_every_instrument():
    found = json.loads(run(MANY, MANY="2000").stdout)
    assert found.keys() >= {"calls", "call.duration", "status", "transitions", "last_opened"}
    found.pop("incident.start", None)  # Only a circuit in trouble has one.
    for instrument, points in found.items():
        assert set(points["names"]) == {f"b{n}" for n in range(2000)}, instrument


def test_past_the_limit_totals_stay_exact_and_an_open_circuit_is_named():
    lower_limit = """
    from tripwatch.export import providers, setup

    providers.SERIES_LIMIT = setup.SERIES_LIMIT = 4000
    """
    found = json.loads(run(lower_limit + MANY, MANY="1400").stdout)
    assert "_OTHER" in found["calls"]["names"]
    assert found["incident.start"]["names"] == ["b1399"]
    assert "b1399" in found["status"]["names"]
    assert not any(None in points["names"] for points in found.values())  # The SDK's overflow.
    assert found["calls"]["sum"] == found["call.duration"]["sum"] == 4200
    assert found["status"]["sum"] == 1401


def test_the_sdk_still_has_the_private_parts_that_tripwatch_uses():
    """If this fails, mend tripwatch/telemetry/sdk.py for the new SDK."""
    run("""
        from opentelemetry import logs
        from opentelemetry.exporter.prometheus import PrometheusMetricReader
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.metrics.export import (
            ConsoleMetricExporter, PeriodicExportingMetricReader,
        )
        from tripwatch.telemetry import sdk

        for get in metrics.get_meter_provider, trace.get_tracer_provider, logs.get_logger_provider:
            assert sdk.is_unset(get())
        pushing = PeriodicExportingMetricReader(ConsoleMetricExporter())
        scraped = PrometheusMetricReader()
        provider = MeterProvider([pushing, scraped])
        assert not sdk.is_unset(provider)

        consumer = provider._measurement_consumer
        storage = consumer._reader_storages[pushing]
        consumer._lock, pushing._export_lock, storage._lock
        storage._instrument_view_instrument_matches
        scraped._collector._target_info, scraped._collector._metrics_datas
    """)
