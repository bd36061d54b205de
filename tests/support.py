"""What many test modules need."""

import os
import shutil
import socket
import subprocess
import sys
import textwrap
import time
from contextlib import suppress

import pytest


def require(program):
    """The program's path. Without it the test skips, except in CI, where it fails."""
    path = shutil.which(program)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")
    return path


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def eventually(condition, within=20):
    """Poll for what another thread or process will do, and return it."""
    deadline = time.monotonic() + within
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not so after {within} s"
        time.sleep(0.01)
    return result


def run_python(code, *args, **options):
    """Run a program in a new process, for what changes or depends on global state."""
    command = [sys.executable, "-c", textwrap.dedent(code), *args]
    done = subprocess.run(command, capture_output=True, text=True, timeout=90, **options)
    assert done.returncode == 0, done.stderr
    return done


def boom(error=None):
    raise ConnectionError("down") if error is None else error


def fail(breaker, times=1):
    for _ in range(times):
        with suppress(ConnectionError):
            breaker.call(boom)


def counts(breaker):
    """The lifetime counts that are not zero."""
    return {str(outcome): calls for outcome, calls in breaker.snapshot().calls.items() if calls}
