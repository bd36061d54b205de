"""Runs tests/control/app.py with four workers under a real server, on loopback."""

import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx

from tests.control.program import Scrape, environment
from tests.redis_server import RedisServer
from tests.support import eventually, free_port

WORKERS = 4
_GUNICORN = "gunicorn app:wsgi --bind 127.0.0.1:{port} --workers 4 --no-control-socket"
SERVERS = {
    "gunicorn": _GUNICORN,
    "gunicorn --preload": f"{_GUNICORN} --preload",
    "gunicorn -k gevent --preload": f"{_GUNICORN} --preload -k gevent",
    "uvicorn": "uvicorn app:asgi --port {port} --workers 4 --lifespan off --no-access-log",
    "celery": "celery -A app.celery worker --concurrency 4 --without-mingle --without-gossip",
}
RECYCLING = {
    "gunicorn": "--max-requests",
    "uvicorn": "--limit-max-requests",
    "celery": "--max-tasks-per-child",
}


class Server:
    def __init__(self, kind, folder, recycle_after=None, **variables):
        self.port, self._http_port = free_port(), free_port()
        self._command = SERVERS[kind].format(port=self._http_port).split()
        if recycle_after:
            self._command += [RECYCLING[self._command[0]], str(recycle_after)]
        self._calls, self._log = folder / "calls", folder / "log"
        self._variables = variables | {"APP_PORT": str(self.port), "APP_CALLS": str(self._calls)}
        self._variables["TRIPWATCH_RUN_DIR"] = str(folder / "run")
        self._celery = None

    def __enter__(self):
        with ExitStack() as stack:
            if self._command[0] == "celery":
                from celery import Celery

                broker = self._variables["APP_BROKER"] = stack.enter_context(RedisServer()).url
                self._celery = stack.enter_context(Celery(broker=broker, set_as_current=False))
            self._client = stack.enter_context(
                httpx.Client(trust_env=False, verify=False, timeout=30)
            )
            self.process = subprocess.Popen(
                [sys.executable, "-m", *self._command],
                cwd=Path(__file__).parent,
                env=environment(**self._variables),
                stdout=stack.enter_context(self._log.open("w")),
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            stack.callback(self._kill_all)
            self.wait_for_workers()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error):
        self._stack.close()

    def _kill_all(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    @property
    def log(self):
        return self._log.read_text()

    def wait_for_workers(self, without=None):
        """The pids of the four workers, once each of them reports its breaker."""

        def find():
            assert self.process.poll() is None, self.log
            time.sleep(0.05)  # Constant scrapes would take the CPU from the workers that start.
            with suppress(httpx.TransportError):
                scrape = Scrape(self.port, timeout=10)
                up = scrape.by("pid", "tripwatch_worker_up")
                pids = {int(pid) for pid in up if up[pid]} - {without, self.process.pid}
                return len(pids) == len(up) == scrape.total("status") == WORKERS and sorted(pids)

        return eventually(find, within=90)

    def calls(self):
        """The pid and the outcome of each call so far, by the application's own account."""
        return [line.split() for line in self._calls.read_text().splitlines()]

    def request(self):
        if self._celery:
            self._celery.send_task("work", ignore_result=True)
        else:
            url = f"http://127.0.0.1:{self._http_port}"
            self._client.get(url, headers={"Connection": "close"}).raise_for_status()

    def call(self, times):
        expected = len(self.calls()) + times
        for _ in range(times):
            self.request()
        eventually(lambda: len(self.calls()) >= expected, within=60)
