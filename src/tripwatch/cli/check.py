"""`tripwatch check`: validate a file of settings, and show what each breaker would get."""

import argparse
import inspect
import os
import sys
from typing import Any

from tripwatch.cli.parser import fail, hide_urls


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("check", help="validate a file and print each breaker's settings")
    parser.add_argument("file", metavar="FILE", help="a TOML file for tripwatch.load")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from tripwatch import CircuitBreaker
    from tripwatch.config.file import KEYS, ConfigError, heading, read
    from tripwatch.config.values import write_value

    # As `python -m` does, so that the application's own exception classes are found.
    sys.path.append(os.getcwd())
    try:
        breakers = read(arguments.file, {})
    except ConfigError as error:
        return fail(str(error))
    except OSError as error:
        return fail(f"{hide_urls(arguments.file)}: {error.strerror}")
    built_in = inspect.signature(CircuitBreaker).parameters
    tables = []
    for name, options in breakers.items():
        lines = [heading(name)]
        for key in KEYS:
            value = options.get(key, built_in[key].default)
            if callable(value):
                lines.append(f"# {key}: any Exception, except a status such as 404 or NOT_FOUND")
            else:
                lines.append(f"{key} = {write_value(key, value)}")
        tables.append("\n".join(lines))
    print("\n\n".join(tables))
    return 0
