"""The dashboard's figures for a real gunicorn, whose four workers share one Prometheus port."""

import os
import signal
import time

from tests.control.servers import Server
from tests.grafana import live
from tests.grafana.board import PROMQL, TABLE, column, fill
from tests.support import eventually

FIGURES = [
    PROMQL["Processes", "A"]["expr"],
    column(TABLE, "Out of"),
    PROMQL["Hung workers", "A"]["expr"],
]


def test_workers_are_counted_as_they_hang_and_are_replaced(tmp_path):
    # A scrape must have time to wait for a hung worker.
    pace = {"global": {"scrape_interval": "2s"}}
    with (
        Server("gunicorn --preload", tmp_path) as server,
        live.prometheus(
            tmp_path, "shop", [{"targets": [f"127.0.0.1:{server.port}"]}], **pace
        ) as prometheus,
    ):

        def shown():
            exprs = (fill(expr, end=time.time(), span=60, step=5) for expr in FIGURES)
            return [each["value"][1] for expr in exprs for each in prometheus.query(expr)]

        eventually(lambda: shown() == ["4", "4", "0"], within=60)
        worker = server.wait_for_workers()[-1]
        os.kill(worker, signal.SIGSTOP)
        eventually(lambda: shown() == ["4", "4", "1"], within=60)
        os.kill(worker, signal.SIGKILL)
        eventually(lambda: shown() == ["4", "4", "0"], within=60)
