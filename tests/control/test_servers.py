"""Four workers under each real server. proofs/workers.py does more of the same, for longer."""

import json
import os
import signal
from contextlib import ExitStack

import pytest

from proofs.workers import kill_and_replace
from tests.control.program import Scrape
from tests.control.servers import Server
from tests.grafana.receiver import receiving
from tests.support import eventually


@pytest.mark.parametrize("kind", ["gunicorn", "gunicorn --preload", "uvicorn", "celery"])
def test_one_port_shows_and_one_command_steers_every_worker(kind, tmp_path, run):
    with Server(kind, tmp_path) as server:
        server.call(40)
        before = Scrape(server.port)
        assert before.total("calls_total", outcome="success") == 40
        assert list(before.by("worker_slot", "status", state="closed").values()) == [1] * 4

        assert run("open", "prices") == "prices is forced open for 1h, in 4 processes\n"
        assert Scrape(server.port).total("status", state="open") == 4

        victim = int(server.calls()[-1][0])
        os.kill(victim, signal.SIGKILL)
        server.wait_for_workers(without=victim)
        server.call(20)
        after = Scrape(server.port)
        assert after.total("status", state="open") == 4
        assert after.total("calls_total", outcome="success") == 40
        assert after.total("call_duration_seconds_count") == 40
        assert after.total("calls_total", outcome="rejected") == 20
        assert len(after.by("worker_slot", "calls_total")) == 4
        assert not after.went_backwards_from(before)

        [circuit] = json.loads(run("status", "--json"))["circuits"]
        assert (circuit["processes"], circuit["rejected"]) == ({"forced_open": 4}, 20)
        assert "Traceback" not in server.log or "WorkerLostError" in server.log


def test_celerys_recycled_workers_report_every_call(tmp_path):
    with Server("celery", tmp_path, recycle_after=3) as server:
        server.call(15)
        assert len({pid for pid, _ in server.calls()}) > 4
        eventually(lambda: Scrape(server.port).total("calls_total") == 15)


@pytest.mark.parametrize("patches", ["", "before the fork"])
def test_preloaded_gevent_workers_with_a_store_serve_share_and_exit(
    patches, tmp_path, run, redis_server
):
    variables = {"APP_STORE": redis_server.url, "APP_PATCHES_GEVENT": patches}
    fleet = "--redis", redis_server.url, "--namespace", "shop"
    with ExitStack() as stack:
        collector = stack.enter_context(receiving())
        variables["OTEL_EXPORTER_OTLP_ENDPOINT"] = collector.url
        server = stack.enter_context(Server("gunicorn -k gevent --preload", tmp_path, **variables))
        server.call(20)
        assert Scrape(server.port).total("calls_total") == 20
        assert "in 4 processes" in run("open", "prices")
        run("reset", "prices")
        # A new connection is made after the patching, as the first may not have been.
        redis_server.restart()
        eventually(lambda: '{"closed": 4}' in run("status", "--json", *fleet))
        run("open", "prices", *fleet)
        eventually(lambda: Scrape(server.port).total("status", state="open") == 4)
        server.call(20)
        assert [outcome for _, outcome in server.calls()[20:]] == ["rejected"] * 20
        server.process.terminate()
        assert server.process.wait(20) == 0
        assert "/v1/traces" in {post.path for post in collector.posts}
        assert "Thread(tripwatch" not in server.log
        assert "local commands cannot" not in server.log


def test_a_real_prometheus_counts_the_calls_of_workers_that_are_killed_under_load(tmp_path):
    with Server("gunicorn --preload", tmp_path) as server:
        assert kill_and_replace(server, tmp_path, kills=4)["counted"] > 0
