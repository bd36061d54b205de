"""Loads a simulation's samples into a real Prometheus, and draws the dashboard from it."""

import contextlib
import functools
import json
import subprocess
from urllib.parse import urlencode

from tests.grafana import live
from tests.grafana.board import FOLDER
from tests.grafana.simulation import series_text
from tests.support import require


def _run(*command):
    done = subprocess.run(list(map(str, command)), cwd=FOLDER, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@functools.cache
def _build_renderer():
    require("node")
    require("chromium")
    # Installed by `npm install --prefix grafana`.
    require(str(FOLDER / "node_modules/.bin/esbuild"))
    _run("node", "renderer/build.js")


def _backfill(simulation, folder):
    samples = folder / "samples.txt"
    with samples.open("w", encoding="utf-8") as file:
        for key, values in simulation.series.items():
            name = series_text(*key)
            file.writelines(f"{name} {v} {simulation.epoch + at}\n" for at, v in values.items())
        file.write("# EOF\n")
    _run(require("promtool"), "tsdb", "create-blocks-from", "openmetrics", samples, folder / "tsdb")
    samples.unlink()


class Viewer:
    """A Prometheus that holds one simulation.

    Samples that are loaded in this way are like pushed ones: nothing marks a series as ended.
    """

    def __init__(self, simulation, url):
        self.simulation, self.url = simulation, url

    def draw(self, *options, at=None, span=None, url=None, dashboard="dashboard.json"):
        """What the dashboard shows `at` that second. The options are those of draw.js."""
        _build_renderer()
        at = at or self.simulation.length + 5
        period = {"from": f"now-{span or f'{self.simulation.length // 60}m'}", "to": "now"}
        options += ("--url", url or f"/d/tripwatch?{urlencode(period)}")
        options += ("--now", self.simulation.epoch + at)
        return json.loads(_run("node", "renderer/draw.js", dashboard, self.url, *options))


@contextlib.contextmanager
def viewing(simulation, folder):
    if simulation.series:
        _backfill(simulation, folder)
    with live.server("prometheus", folder, {}, f"--storage.tsdb.path={folder / 'tsdb'}") as address:
        yield Viewer(simulation, f"http://{address}")
