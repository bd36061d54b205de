"""Starts the service and Prometheus on loopback, and talks to them."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import httpx
import yaml

from tests.support import eventually, free_port, require

# Loading certificates is slow, and there is no TLS here.
PLAIN = {"trust_env": False, "verify": False}


@contextlib.contextmanager
def running(command, **options):
    with subprocess.Popen(command, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def service(folder, job, instance, otlp_endpoint=None):
    """Yield a function that takes a step and returns the trips so far, and the scrape target."""
    port = free_port()
    command = [sys.executable, Path(__file__).with_name("service.py"), job, instance]
    env = {key: value for key, value in os.environ.items() if not key.startswith("OTEL_")}
    # Processes that share this folder would be the workers of one instance.
    env["TRIPWATCH_RUN_DIR"] = str(folder / instance)
    if otlp_endpoint:
        env["OTEL_EXPORTER_OTLP_ENDPOINT"] = otlp_endpoint
        env["OTEL_METRIC_EXPORT_INTERVAL"] = "200"
        env["OTEL_RESOURCE_ATTRIBUTES"] = f"service.instance.id={instance}"
    else:
        command.append(str(port))

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with running(command, cwd=folder, env=env, **pipes) as process:

        def step(name):
            print(name, file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield step, {"targets": [f"127.0.0.1:{port}"], "labels": {"instance": instance}}


@contextlib.contextmanager
def server(program, folder, config, *flags):
    """Start Prometheus or Alertmanager, and yield its address once it is ready."""
    require(program)
    address = f"127.0.0.1:{free_port()}"
    path = folder / f"{program}.yaml"
    path.write_text(yaml.safe_dump(config))
    command = [program, f"--config.file={path}", f"--web.listen-address={address}", *flags]

    def ready():
        assert process.poll() is None, f"{program} has exited"
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"http://{address}/-/ready", **PLAIN).is_success

    with running([*command, "--log.level=warn"]) as process:
        eventually(ready)
        yield address


@contextlib.contextmanager
def prometheus(folder, job, targets, **config):
    scrape = {"job_name": job, "static_configs": targets}
    # The timeout cannot be longer than the interval, so a busy machine misses some scrapes.
    pace = {"scrape_interval": "250ms", "evaluation_interval": "250ms"}
    flags = [f"--storage.tsdb.path={folder / 'tsdb'}", "--scrape.discovery-reload-interval=100ms"]
    config = {"global": pace, "scrape_configs": [scrape], **config}
    with server("prometheus", folder, config, *flags) as address:
        yield Prometheus(f"http://{address}")


class Prometheus:
    def __init__(self, url):
        self._client = httpx.Client(base_url=f"{url}/api/v1/", timeout=60, **PLAIN)

    def get(self, path, **params):
        response = self._client.get(path, params=params)
        assert response.is_success, response.text
        return response.json()["data"]

    def query(self, expr, **params):
        return self.get("query", query=expr, **params)["result"]
