"""A Python process that runs what the test sends it, and reading a Prometheus port."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
from contextlib import suppress

import httpx
from prometheus_client.parser import text_string_to_metric_families

# Python 3.12 and later warn of this, and some tests check that nothing is printed.
_FORKING_WITH_THREADS = "ignore:This process:DeprecationWarning"
_SHELL = """
import contextlib, json, os, signal, sys, time
from tripwatch import *

def make(name="prices", **options):
    usual = dict(trip=ConsecutiveFailures(3), open_for=600)
    return CircuitBreaker(name, **usual | options)

def refuse():
    raise ConnectionRefusedError

def call(breaker, times=1, function=int):
    for _ in range(times):
        with contextlib.suppress(ConnectionError, RejectedError):
            breaker.call(function)

def fork(then=int):
    ready, done = os.pipe()
    if not (pid := os.fork()):
        then()
        os.write(done, b".")
        while True:
            time.sleep(1)
    os.read(ready, 1)
    return pid

for line in sys.stdin:
    result = None
    exec(json.loads(line))
    print(json.dumps(result), flush=True)
"""


def environment(**variables):
    return {k: v for k, v in os.environ.items() if not k.startswith("OTEL_")} | variables


class Program:
    def __init__(self, code="", **variables):
        self._code, self._stderr = code, tempfile.TemporaryFile("a+")  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, "-W", _FORKING_WITH_THREADS, "-c", _SHELL],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            text=True,
            env=environment(**variables),
            start_new_session=True,
        )
        self.pid = self.process.pid

    def __enter__(self):
        try:
            self.do(self._code)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self.process.communicate()
        self._stderr.close()

    def do(self, code):
        print(json.dumps(textwrap.dedent(code)), file=self.process.stdin, flush=True)
        line = self.process.stdout.readline()
        assert line, self.stderr
        return json.loads(line)

    def get(self, expression):
        return self.do(f"result = {expression}")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.pid, os.WUNTRACED)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def end(self):
        self.process.stdin.close()
        self.process.stdin = None
        assert self.process.wait(60) == 0, self.stderr

    @property
    def stderr(self):
        self._stderr.seek(0)
        return self._stderr.read()


class Scrape:
    def __init__(self, port, timeout=60):
        # Loading the certificates would take longer than the scrape.
        url = f"http://127.0.0.1:{port}/metrics"
        response = httpx.get(url, trust_env=False, verify=False, timeout=timeout)
        self.text = response.raise_for_status().text
        families = list(text_string_to_metric_families(self.text))
        self.samples = [sample for family in families for sample in family.samples]
        self.counters = {
            (sample.name, *sorted(sample.labels.items())): sample.value
            for family in families
            if family.type in ("counter", "histogram")
            for sample in family.samples
        }

    def by(self, label, name, /, **labels):
        """Sums of the matching samples. `circuit_breaker_` may be left out of each name."""
        sums = {}
        for sample in self.samples:
            own = {k.removeprefix("circuit_breaker_"): v for k, v in sample.labels.items()}
            if (
                sample.name.removeprefix("circuit_breaker_") == name
                and labels.items() <= own.items()
            ):
                sums[own.get(label)] = sums.get(own.get(label), 0) + sample.value
        return sums

    def total(self, name, /, **labels):
        return sum(self.by("", name, **labels).values())

    def went_backwards_from(self, earlier):
        return [
            key
            for key, value in earlier.counters.items()
            if value and self.counters.get(key, -1) < value
        ]
