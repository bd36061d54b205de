"""A real RabbitMQ with its own folder, loopback ports and epmd.

Version 3 is Debian's package. Version 4 is conda-forge's, in the environment that the variable
RABBITMQ4_PREFIX names.
"""

import os
import signal
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pika

from tests.support import eventually, free_port, require

NODE = "tripwatch@localhost"


class RabbitMQ:
    """`with RabbitMQ(folder) as broker` gives `broker.url`. What it stored survives `kill`."""

    def __init__(self, folder, version=3):
        # The commands on the PATH are wrappers that change user and use the system's folders.
        prefix = "/usr" if version == 3 else os.environ.get("RABBITMQ4_PREFIX", "$RABBITMQ4_PREFIX")
        self._scripts = f"{prefix}/lib/rabbitmq/{'bin' if version == 3 else 'sbin'}"
        self._server_path = require(f"{self._scripts}/rabbitmq-server")
        self._epmd_path = require(f"{prefix}/bin/epmd")
        self._erl_call_path = f"{prefix}/lib/erlang/bin/erl_call"
        self._path = f"{prefix}/bin:{os.environ['PATH']}"
        self._folder = Path(folder)
        self._folder.mkdir(parents=True, exist_ok=True)
        self._server = self._epmd = None
        self.port = free_port()
        self.url = f"amqp://guest:guest@127.0.0.1:{self.port}/%2F"

    def start(self):
        folder, epmd_port = self._folder, free_port()
        (folder / "rabbitmq.conf").write_text(
            f"listeners.tcp.1 = 127.0.0.1:{self.port}\ndisk_free_limit.absolute = 1MB\n"
        )
        (folder / "plugins").write_text("[].")
        self._environment = environment = {
            "PATH": self._path,
            "LANG": "C.UTF-8",
            "HOME": str(folder),
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": str(epmd_port),
            "ERL_CRASH_DUMP_SECONDS": "0",
            "RABBITMQ_NODENAME": NODE,
            "RABBITMQ_DIST_PORT": str(free_port()),
            "RABBITMQ_CONF_ENV_FILE": str(folder / "absent.conf"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(folder / "absent.config"),
            "RABBITMQ_CONFIG_FILE": str(folder / "rabbitmq.conf"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(folder / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(folder / "data"),
            "RABBITMQ_LOG_BASE": str(folder / "log"),
            # Idle schedulers would otherwise spin, and starve the tests.
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "+sbwt none +sbwtdcpu none +sbwtdio none "
            "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}",
        }
        try:
            # Started here, because the one that Erlang starts is a daemon that outlives it.
            self._epmd = self._spawn(self._epmd_path, environment)
            eventually(lambda: _listens(epmd_port))
            self._server = self._spawn(self._server_path, environment)
            eventually(self._is_ready, within=100)
        except BaseException:
            self.kill()
            raise
        return self

    def _spawn(self, program, environment):
        with open(self._folder / "output.log", "ab") as output:
            return subprocess.Popen(
                [program],
                env=environment,
                cwd=self._folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                process_group=0,
            )

    def _is_ready(self):
        assert self._server.poll() is None, (self._folder / "output.log").read_text()
        with suppress(pika.exceptions.AMQPError, OSError):
            if _listens(self.port):
                pika.Connection(pika.URLParameters(self.url)).close()
                return True
        time.sleep(0.1)
        return False

    def evaluate(self, expression):
        """Run Erlang in the broker, to change a setting or raise an alarm."""
        # `rabbitmqctl eval` would take a second to start.
        command = [self._erl_call_path, "-sname", NODE, "-e"]
        done = subprocess.run(
            command, input=f"{expression}\n", env=self._environment, capture_output=True, text=True
        )
        assert done.stdout.startswith("{ok,"), done.stdout + done.stderr
        return done.stdout

    def send(self, number):
        """Signal the server: SIGSTOP makes it hang, and SIGCONT lets it go on."""
        os.killpg(self._server.pid, number)

    def kill(self):
        """As a crash would, with no chance to write anything more."""
        for process in filter(None, (self._server, self._epmd)):
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        self._server = self._epmd = None
        eventually(lambda: not _listens(self.port))

    def restart(self):
        self.kill()
        self.start()

    def __enter__(self):
        return self.start()

    def __exit__(self, *exception):
        self.kill()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
