"""A real PostgreSQL on loopback."""

import glob
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

from tests.support import eventually, free_port, require


class PostgreSQL:
    """`with PostgreSQL() as server:` runs one at `server.url`. Any user may log in, unasked."""

    def __init__(self):
        # Debian keeps the server's programs off the PATH.
        initdb = require(max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default="initdb"))
        self._programs = Path(initdb).resolve().parent
        self._user = "nobody" if os.getuid() == 0 else None  # The server refuses to run as root.

    def __enter__(self):
        self._folder = tempfile.mkdtemp()
        if self._user:
            shutil.chown(self._folder, self._user)
        self._log = Path(self._folder, "log")
        initdb = self._start(
            "initdb", "--no-sync", "--no-locale", "-Atrust", "-Upostgres", "-EUTF8"
        )
        assert initdb.wait() == 0, self._log.read_text()
        # Another test can take a free port before the server does.
        for _ in range(5):
            self.port = free_port()
            self.url = f"postgresql://postgres@127.0.0.1:{self.port}/postgres"
            self._server = self._start("postgres", "-Fh127.0.0.1", f"-p{self.port}", "-k", "")
            eventually(lambda: self._is_ready() or self._server.poll() is not None)
            if self._is_ready():
                return self
        raise RuntimeError(self._log.read_text())

    def __exit__(self, *error):
        self._server.send_signal(signal.SIGQUIT)
        self._server.wait()
        shutil.rmtree(self._folder)

    def _start(self, program, *options):
        command = [self._programs / program, "-D", "data", *options]
        with self._log.open("w") as log:
            return subprocess.Popen(
                command, cwd=self._folder, user=self._user, stdout=log, stderr=log
            )

    def _is_ready(self):
        return "ready to accept connections" in self._log.read_text()
