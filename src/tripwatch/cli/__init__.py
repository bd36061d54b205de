"""The `tripwatch` command."""

from collections.abc import Sequence
from importlib.metadata import version

from tripwatch.cli import check, demo, overrides, queue, status
from tripwatch.cli.parser import Parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="tripwatch", description="Watch and steer circuits.")
    parser.add_argument("--version", action="version", version=version("tripwatch"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (demo, status, overrides, queue, check):
        module.add_commands(commands)
    arguments = parser.parse_args(argv)
    exit_status: int = arguments.run(arguments)
    return exit_status
