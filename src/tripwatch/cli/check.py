"""`tripwatch check`: validate a file of settings, and show what each breaker would get."""

import argparse
import os
import sys
from typing import Any

from tripwatch.cli.parser import fail, hide_urls


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("check", help="validate a file and print each breaker's settings")
    parser.add_argument("file", metavar="FILE", help="a TOML file for tripwatch.load")
    parser.add_argument("--auto", action="store_true", help="the file is for automatic guarding")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from tripwatch.breaker.circuit import DEFAULTS
    from tripwatch.config.file import AUTOMATIC_GROUPS, KEYS, ConfigError, heading, read, read_bytes

    # `python -m` does the same, so that the application's own exception classes are found.
    sys.path.append(os.getcwd())
    try:
        allowed_groups = AUTOMATIC_GROUPS if arguments.auto else ()
        plan = read(arguments.file, read_bytes(arguments.file), {}, allowed_groups)
    except ConfigError as error:
        return fail(str(error))
    except OSError as error:
        return fail(f"{hide_urls(arguments.file)}: {error.strerror}")
    built_in = {key: DEFAULTS[key] for key in KEYS}
    if arguments.auto:
        print("# Where the file does not set shadow, TRIPWATCH_AUTO or instrument() decides.")
        del built_in["shadow"]
    tables = [_table(heading(name), built_in | options) for name, options in plan.breakers.items()]
    for name, group in plan.groups.items():
        options = {"max_size": group.max_size, **built_in, **group.options}
        tables.append(_table(heading(name, "groups"), options))
        tables += [_table(heading(pattern), own) for pattern, own in group.members.items()]
    print("\n\n".join(tables))
    return 0


def _table(heading: str, options: dict[str, Any]) -> str:
    from tripwatch.config.values import write_value

    lines = [heading]
    for key, value in options.items():
        if callable(value):
            lines.append(f'# {key}: any Exception, except a healthy "no" such as a 404')
        else:
            lines.append(f"{key} = {write_value(key, value)}")
    return "\n".join(lines)
