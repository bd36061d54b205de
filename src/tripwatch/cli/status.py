"""`tripwatch status`: every circuit of a fleet, as a table or as JSON."""

import argparse
import json
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from tripwatch.cli.connection import add_options, explain

if TYPE_CHECKING:
    from rich.console import RenderableType

    from tripwatch.fleet.control import Circuit
    from tripwatch.fleet.server import Server

INTERVAL = 1.0
HOSTS_NAMED = 3
_COLOURS = {"closed": "green", "half_open": "yellow", "open": "red"}


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("status", help="show every circuit of a fleet")
    parser.add_argument("--json", action="store_true", help="print one line of JSON")
    parser.add_argument("--watch", action="store_true", help="again each second, until Ctrl-C")
    add_options(parser, _show)


def _show(server: "Server", arguments: argparse.Namespace) -> None:
    from rich.console import Console
    from rich.live import Live

    # Names and reasons are not markup, and a pipe gets whole lines.
    width = None if sys.stdout.isatty() else 1000
    console = Console(markup=False, emoji=False, highlight=False, width=width)
    readings = _readings(server, arguments.watch)
    with suppress(KeyboardInterrupt, BrokenPipeError):
        if arguments.json:
            for reading in readings:
                print(_json(server.namespace, reading), flush=True)
        elif arguments.watch and console.is_terminal:
            with Live(console=console, auto_refresh=False) as live:
                for reading in readings:
                    live.update(_table(server.namespace, reading), refresh=True)
        else:
            for reading in readings:
                console.print(_table(server.namespace, reading))


def _readings(server: "Server", watch: bool) -> Iterator["list[Circuit] | str"]:
    """A watch outlasts a loss of Redis, and gives words for it meanwhile."""
    from redis import RedisError

    from tripwatch.fleet.control import read_circuits

    yield read_circuits(server)
    while watch:
        time.sleep(INTERVAL)
        try:
            yield read_circuits(server)
        except RedisError as error:
            yield explain(server, error)


def _json(namespace: str, reading: "list[Circuit] | str") -> str:
    if isinstance(reading, str):
        return json.dumps({"namespace": namespace, "error": reading})
    return json.dumps({"namespace": namespace, "circuits": [asdict(each) for each in reading]})


def _table(namespace: str, reading: "list[Circuit] | str") -> "RenderableType":
    from rich.table import Column, Table
    from rich.text import Text

    if isinstance(reading, str):
        return reading
    if not reading:
        return f"No process has a breaker in namespace {namespace!r}."
    headings = "NAME", "STATE", "PROCESSES", "HOSTS", "WHY"
    table = Table(*(Column(each, overflow="fold") for each in headings), box=None, pad_edge=False)
    # What needs attention comes first, where a watch on a short screen still shows it.
    for each in sorted(reading, key=lambda each: not _why(each)):
        state = f"forced {each.state}" if each.override else _words(each.state)
        counts = (f"{count} {_words(name)}" for name, count in each.processes.items())
        coloured = Text(state, "magenta" if each.override else _COLOURS[each.state])
        table.add_row(each.name, coloured, ", ".join(counts) or "none", str(each.hosts), _why(each))
    return table


def _words(state: str) -> str:
    return "half-open" if state == "half_open" else state.replace("_", " ")


def _why(circuit: "Circuit") -> str:
    if circuit.override:
        return f"{circuit.reason}; ends in {_roughly(circuit.override.expires_in)}"
    if circuit.next_probe_in is not None:
        return f"{circuit.reason}; next probe in {_roughly(circuit.next_probe_in)}"
    if circuit.reason or not (hosts := circuit.hosts_not_closed):
        return circuit.reason or ""
    more = f" and {len(hosts) - HOSTS_NAMED} more" if len(hosts) > HOSTS_NAMED else ""
    return f"open only on {', '.join(hosts[:HOSTS_NAMED])}{more}"


def _roughly(seconds: float) -> str:
    for unit, length in (("d", 86_400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f}{unit}"
    return f"{seconds:.{1 if seconds < 10 else 0}f}s"
