"""The example service, from shadow mode to one enforced circuit."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import pytest

from examples.checkout.stubs import PORTS, Stubs
from tests.control.program import Scrape
from tests.support import eventually, free_port

EXAMPLE = Path(__file__).parents[2] / "examples" / "checkout"
WORKERS = 3
ERRORS = {
    "stock": "_InactiveRpcError",
    "payments": "HTTPError",
    "receipts": "ClientError",
    "assistant": "InternalServerError",
}


class Checkout(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.stubs = self.enter_context(Stubs(dict.fromkeys(PORTS, 0)))
        addresses = {name: f"127.0.0.1:{port}" for name, port in self.stubs.ports.items()}
        self.circuits = {name: f"http/{address}" for name, address in addresses.items()}
        self.circuits["stock"] = f"grpc/{addresses['stock']}/shop.Stock"
        self.file, self.port, self.metrics_port = folder / "breakers.toml", free_port(), free_port()
        self.file.write_text((EXAMPLE / "breakers.toml").read_text())
        self._environment = os.environ | {
            **{f"{name.upper()}_URL": f"http://{address}" for name, address in addresses.items()},
            "STOCK_TARGET": addresses["stock"],
            "PORT": str(self.port),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "TRIPWATCH_CONFIG": str(self.file),
            "TRIPWATCH_PROMETHEUS_PORT": str(self.metrics_port),
            "TRIPWATCH_RUN_DIR": str(folder / "run"),
        }
        self._client = self.enter_context(httpx.Client(timeout=60))
        self._pool = self.enter_context(ThreadPoolExecutor(WORKERS))
        command = [EXAMPLE / "run.sh", "--preload", "--timeout=120"]
        self._process = subprocess.Popen(command, env=self._environment, start_new_session=True)
        self.callback(self._process.wait)
        self.callback(os.killpg, self._process.pid, signal.SIGKILL)

    def is_up(self):
        assert self._process.poll() is None
        with suppress(httpx.TransportError):
            return self.request()

    def request(self, _=None):
        return self._client.get(f"http://127.0.0.1:{self.port}").json()

    def requests(self, count):
        return list(self._pool.map(self.request, range(count)))

    def until_every_worker(self, condition):
        """Send requests until each worker has given an answer that meets the condition."""
        answers = []

        def is_met():
            answers.extend(self.requests(WORKERS))
            return len({each["worker"] for each in answers if condition(each)}) == WORKERS

        eventually(is_met, within=60)
        return answers

    def status(self):
        command = [sys.executable, "-m", "tripwatch", "status", "--service", "checkout", "--json"]
        done = subprocess.run(command, env=self._environment, capture_output=True, timeout=60)
        rows = {row["name"]: row for row in json.loads(done.stdout)["circuits"]}
        assert rows.keys() == set(self.circuits.values())
        return {name: rows[circuit] for name, circuit in self.circuits.items()}

    def metric(self, metric, **labels):
        values = Scrape(self.metrics_port).by("name", metric, **labels)
        return {name: values.get(circuit, 0) for name, circuit in self.circuits.items()}


@pytest.fixture
def checkout(tmp_path):
    with Checkout(tmp_path) as service:
        eventually(service.is_up, within=90)
        yield service


def errors_in(answers):
    return {name: {answer[name] for answer in answers} for name in PORTS}


def test_observe_and_then_enforce(checkout):
    assert "tripwatch" not in (EXAMPLE / "app.py").read_text()
    stubs = checkout.stubs
    answers = checkout.until_every_worker(bool)
    assert errors_in(answers) == {name: {"ok"} for name in PORTS}
    assert checkout.metric("calls_total", outcome="success") == stubs.calls

    # In shadow mode every circuit trips, and every call still reaches its dependency.
    stubs.down = set(PORTS)
    stubs.calls.clear()
    answers = []

    def every_circuit_would_reject():
        answers.extend(checkout.requests(30))
        return all(checkout.metric("shadow_rejections_total").values())

    eventually(every_circuit_would_reject, within=60)
    assert errors_in(answers) == {name: {error} for name, error in ERRORS.items()}
    assert stubs.calls == dict.fromkeys(PORTS, len(answers))
    assert not any(checkout.metric("calls_total", outcome="rejected").values())
    for row in checkout.status().values():
        assert row["state"] != "closed" and row["shadow"]
        assert row["would_reject"] > 0 == row["rejected"]

    # The two lines of the example's file enforce payments alone, in every worker.
    text = checkout.file.read_text().replace("\n# [", "\n[").replace("# shadow", "shadow")
    checkout.file.write_text(text.replace(str(PORTS["payments"]), str(stubs.ports["payments"])))
    checkout.until_every_worker(lambda answer: answer["payments"] == "CircuitOpenError")
    stubs.calls.clear()
    answers = checkout.requests(60)
    rejected = sum(answer["payments"] == "CircuitOpenError" for answer in answers)
    assert rejected > 30
    assert [stubs.calls[name] for name in PORTS] == [60, 60 - rejected, 60, 60]
    status, rejections = checkout.status(), checkout.metric("calls_total", outcome="rejected")
    for name, errors in errors_in(answers).items():
        is_enforced = name == "payments"
        assert is_enforced or errors == {ERRORS[name]}
        assert is_enforced == (not status[name]["shadow"]) == (status[name]["rejected"] > 0)
        assert is_enforced == (rejections[name] > 0)

    stubs.down = set()
    checkout.until_every_worker(lambda answer: all(answer[name] == "ok" for name in PORTS))
