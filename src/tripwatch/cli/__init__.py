"""The `tripwatch` command."""

import argparse
import importlib
import pkgutil
from collections.abc import Sequence
from importlib.metadata import version


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tripwatch", description="Watch and steer circuits.")
    parser.add_argument("--version", action="version", version=version("tripwatch"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for found in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"{__name__}.{found.name}")
        if hasattr(module, "add_commands"):
            module.add_commands(commands)
    arguments = parser.parse_args(argv)
    status: int = arguments.run(arguments)
    return status
