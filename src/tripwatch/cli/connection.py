"""Finding a command's processes: through Redis if one is named, or else on this machine."""

import argparse
import os
from collections.abc import Callable
from contextlib import closing

from tripwatch.cli.parser import fail, hide_urls
from tripwatch.control.folder import VARIABLE, run_folder, service_names
from tripwatch.control.local import LocalService, running_services
from tripwatch.control.service import URL_VARIABLE, Service, ServiceError

NAMESPACE_VARIABLE = "TRIPWATCH_NAMESPACE"

Command = Callable[[Service, argparse.Namespace], None]


def add_options(parser: argparse.ArgumentParser, command: Command) -> None:
    place = parser.add_mutually_exclusive_group()
    place.add_argument("--service", help="which service on this machine, if several are running")
    place.add_argument("--redis", metavar="URL", help=f"the fleet's Redis (or ${URL_VARIABLE})")
    parser.add_argument(
        "--namespace", help=f"the fleet's namespace (or ${NAMESPACE_VARIABLE}, or 'default')"
    )
    parser.set_defaults(run=lambda arguments: _run(command, arguments))


def unanswered(service: Service) -> str:
    """A sentence that names the processes which did not answer, if there are any."""
    pids = [str(pid) for pid in service.unanswered]
    return f"No answer from process{'es' * (len(pids) > 1)} {', '.join(pids)}." if pids else ""


def _run(command: Command, arguments: argparse.Namespace) -> int:
    try:
        service = _find(arguments)
    except (ModuleNotFoundError, ValueError) as error:
        return fail(str(error), status=2)
    except OSError as error:
        return fail(str(error))
    try:
        with closing(service):
            command(service, arguments)
    except ServiceError as error:
        return fail(hide_urls(f"{error} {unanswered(service)}".strip()))
    return 0


def _find(arguments: argparse.Namespace) -> Service:
    url, namespace = arguments.redis, arguments.namespace
    if url is None and arguments.service is None:
        url = os.environ.get(URL_VARIABLE) or None
    if url is None and namespace is None:
        return _find_local(arguments.service)
    # An empty option is a script's unset variable, and must not mean some other processes.
    if not url:
        raise ValueError(f"no Redis is given; use --redis URL, or set {URL_VARIABLE}")
    from tripwatch.fleet.service import FleetService

    usual = os.environ.get(NAMESPACE_VARIABLE, "default")
    return FleetService(url, usual if namespace is None else namespace)


def _find_local(name: str | None) -> Service:
    # One that is named need not be running, since its overrides outlive it.
    if name is not None and name in service_names():
        return LocalService(name)
    running = running_services()
    if name is None and len(running) == 1:
        return LocalService(running[0])
    if running:
        problem = "several services are running" if name is None else f"{name!r} is not running"
        raise ValueError(hide_urls(f"{problem}; give --service {' or '.join(map(repr, running))}"))
    raise ValueError(
        f"no service is running in {run_folder()}; it must call setup_telemetry or "
        f"enable_control, with the same user and {VARIABLE} as this command. For a fleet, "
        f"use --redis URL, or set {URL_VARIABLE}"
    )
