"""Every call shape under `gunicorn -k gevent --preload`, with a `timeout`."""

import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

SHAPES = ["unary_unary", "unary_stream", "stream_unary", "stream_stream"]


@pytest.fixture
def site(server):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "gunicorn", "-k", "gevent", "--preload"]
        command += ["--no-control-socket", "--chdir", str(Path(__file__).parents[2])]
        command += ["-b", f"fd://{listener.fileno()}", "tests.grpc.gevent_app:application"]
        environment = os.environ | {"TARGET": server.target}
        with subprocess.Popen(
            command, env=environment, pass_fds=[listener.fileno()], start_new_session=True
        ) as gunicorn:
            try:
                yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            finally:
                os.killpg(gunicorn.pid, signal.SIGKILL)  # A frozen worker ignores other signals.


def test_calls_succeed_and_time_out_in_a_preloaded_gevent_worker(site):
    with httpx.Client(base_url=site, timeout=30, trust_env=False) as client:

        def statuses(behaviour):
            with ThreadPoolExecutor(8) as pool:
                paths = [f"/{shape}/{behaviour}" for shape in SHAPES * 2]
                return {response.text for response in pool.map(client.get, paths)}

        assert statuses("hang") == {"DEADLINE_EXCEEDED"}
        assert statuses("succeed") == {"OK"}
