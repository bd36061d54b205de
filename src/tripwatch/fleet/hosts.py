"""Which host a process is on, and the id that tells this to the fleet."""

import os
import secrets
import socket
from contextlib import suppress
from pathlib import Path

from tripwatch.core.checks import printable

LONGEST_HOST = 128

_MACHINES_OWN_NAME = "uts:[4026531838]"
"""Linux gives this fixed number to the namespace that holds the machine's own host name."""


def find_host() -> tuple[str, str]:
    """The host's id, and the name of the container if this process is in one."""
    name = socket.gethostname()[:LONGEST_HOST]
    with suppress(OSError):
        if os.readlink("/proc/self/ns/uts") != _MACHINES_OWN_NAME:
            # Containers cannot see their node's name, but they all see the id of its last boot.
            return f"node-{Path('/proc/sys/kernel/random/boot_id').read_text()[:8]}", name
    return name, ""


def new_process_id(host: str, container: str) -> str:
    own = f"{os.getpid()}-{secrets.token_hex(3)}"
    return f"{host}/{container.replace('/', '-')}:{own}" if container else f"{host}/{own}"


def read_process_id(process_id: str) -> tuple[str, str]:
    """The host, and the name that an operator knows the place by: the container's or the host's."""
    host, _, rest = process_id.rpartition("/")
    return printable(host), printable(rest.rpartition(":")[0] or host)
