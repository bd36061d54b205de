"""What the commands that talk to a fleet have in common."""

import argparse
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from tripwatch.cli.parser import fail, hide_urls
from tripwatch.core.checks import printable

if TYPE_CHECKING:
    from tripwatch.fleet.server import Server

URL_VARIABLE = "TRIPWATCH_REDIS_URL"
NAMESPACE_VARIABLE = "TRIPWATCH_NAMESPACE"


def add_options(
    parser: argparse.ArgumentParser, command: Callable[["Server", argparse.Namespace], None]
) -> None:
    parser.add_argument("--redis", metavar="URL", help=f"the fleet's Redis (or ${URL_VARIABLE})")
    parser.add_argument(
        "--namespace", help=f"the fleet's namespace (or ${NAMESPACE_VARIABLE}, or 'default')"
    )
    parser.set_defaults(run=lambda arguments: _run(command, arguments))


def _run(
    command: Callable[["Server", argparse.Namespace], None], arguments: argparse.Namespace
) -> int:
    # An empty option is a script's unset variable, and must not mean some other fleet.
    url = os.environ.get(URL_VARIABLE) if arguments.redis is None else arguments.redis
    if not url:
        return fail(f"no Redis is given; use --redis URL, or set {URL_VARIABLE}", status=2)
    try:
        from tripwatch.fleet.control import UnknownNameError
        from tripwatch.fleet.server import DEFAULT_NAMESPACE, Server

        usual = os.environ.get(NAMESPACE_VARIABLE, DEFAULT_NAMESPACE)
        server = Server(url, usual if arguments.namespace is None else arguments.namespace)
    except (ModuleNotFoundError, ValueError) as error:
        return fail(str(error), status=2)
    from redis import RedisError

    try:
        command(server, arguments)
    except UnknownNameError as error:
        return fail(hide_urls(str(error)))
    except RedisError as error:
        return fail(explain(server, error))
    finally:
        server.disconnect()
    return 0


def explain(server: "Server", error: Exception) -> str:
    from redis import exceptions

    # Redis's own words are left out, since they can quote a password.
    if isinstance(error, exceptions.AuthenticationError):
        fix = "check the user and the password in the URL"
    elif isinstance(error, exceptions.ConnectionError | exceptions.TimeoutError):
        fix = "check the URL, and that the server is up"
    else:
        fix = "it must be a primary with memory to spare, and let this user run scripts and publish"
    return f"Redis at {printable(server.address)} cannot be used ({type(error).__name__}); {fix}"
