"""`tripwatch status`: every circuit of a service, as a table or as JSON."""

import argparse
import json
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from tripwatch.cli.connection import add_options, unanswered
from tripwatch.control.service import CircuitStatus, Service, ServiceError

if TYPE_CHECKING:
    from rich.console import RenderableType

INTERVAL = 1.0
HOSTS_NAMED = 3
WIDE = 140
"""A narrower terminal gets the reasons below the table."""
_HEADINGS = "NAME", "STATE", "PROCESSES", "HOSTS", "SINCE", "REJECTED", "WHY"
_SHORT = "STATE", "HOSTS", "SINCE", "REJECTED"
# By the first word of the state.
_COLOURS = {
    "open": "red",
    "half-open": "yellow",
    "throttled": "yellow",
    "ramping": "yellow",
    "forced": "magenta",
    "shadow": "cyan",
    "closed": "green",
}

Reading = list[CircuitStatus] | ServiceError


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("status", help="show every circuit of a service")
    parser.add_argument("--json", action="store_true", help="print one line of JSON")
    parser.add_argument("--watch", action="store_true", help="again each second, until Ctrl-C")
    add_options(parser, _show)


def _show(service: Service, arguments: argparse.Namespace) -> None:
    from rich.console import Console, Group
    from rich.live import Live

    # Names and reasons are not markup, and a pipe gets whole lines.
    width = None if sys.stdout.isatty() else 1000
    console = Console(markup=False, emoji=False, highlight=False, width=width)
    readings = _readings(service, arguments.watch)
    with suppress(KeyboardInterrupt, BrokenPipeError):
        if arguments.json:
            for reading in readings:
                print(_json(service, reading), flush=True)
        elif arguments.watch and console.is_terminal:
            with Live(console=console, auto_refresh=False) as live:
                for reading in readings:
                    title = f"{service.name} at {time.strftime('%X')} (Ctrl-C ends this)\n"
                    live.update(Group(title, *_page(service, reading, *console.size)), refresh=True)
        else:
            for reading in readings:
                console.print(Group(*_page(service, reading, console.width)))


def _readings(service: Service, watch: bool) -> Iterator[Reading]:
    """A watch outlasts an error, such as a loss of Redis, and shows it meanwhile."""
    yield service.circuits()
    while watch:
        time.sleep(INTERVAL)
        try:
            yield service.circuits()
        except ServiceError as error:
            yield error


def _json(service: Service, reading: Reading) -> str:
    if isinstance(reading, ServiceError):
        return json.dumps({service.kind: service.name, "error": str(reading)})
    found = {"circuits": [asdict(each) for each in reading], "unanswered": service.unanswered}
    return json.dumps({service.kind: service.name, **found})


def _page(
    service: Service, reading: Reading, width: int, height: int | None = None
) -> Iterator["RenderableType"]:
    """Only a live view has a height."""
    from rich.text import Text

    if isinstance(reading, ServiceError):
        yield str(reading)
        return
    if service.unanswered:
        yield Text(unanswered(service), "red")
    elif not reading:
        yield f"No process has a breaker in {service.kind} {service.name!r}."
    # What needs attention comes first, and on a short screen the rest makes room for it.
    troubled = [each for each in reading if _why(each)]
    room = height and max(0, height - 6 - 4 * len(troubled))
    if shown := troubled + [each for each in reading if not _why(each)][:room]:
        yield _table(shown, width, cuts_names=height is not None)
    if len(shown) < len(reading):
        yield f"and {len(reading) - len(shown):,} more, all closed"
    # Below the table, a trace's id stays in one piece and can be copied.
    notes = [f"{each.name}: {_why(each)}" for each in troubled if width < WIDE]
    notes += [f"{each.name}: trace {each.trace_id}" for each in troubled if each.trace_id]
    if notes:
        yield "\n".join(["", *notes])


def _table(circuits: list[CircuitStatus], width: int, cuts_names: bool) -> "RenderableType":
    """A live view cuts long names, which would push the reasons off the screen."""
    from rich.table import Column, Table
    from rich.text import Text

    headings = list(_HEADINGS)
    if width < WIDE:
        headings.remove("WHY")
        if all(each.hosts <= 1 for each in circuits):
            headings.remove("HOSTS")
    columns = [Column(each, overflow="fold", no_wrap=each in _SHORT) for each in headings]
    if cuts_names:
        columns[0] = Column("NAME", no_wrap=True, max_width=max(12, min(width - 48, width // 3)))
    table = Table(*columns, box=None, pad_edge=False)
    for each in circuits:
        state, why = _state(each), _why(each)
        counts = (f"{count} {_words(name)}" for name, count in each.processes.items())
        since = "" if each.since is None else f"{_roughly(max(0, time.time() - each.since))} ago"
        cells: dict[str, RenderableType] = {
            "NAME": each.name,
            "STATE": Text(state, _COLOURS[state.split()[0]]),
            "PROCESSES": ", ".join(counts) or "none",
            "HOSTS": str(each.hosts),
            "SINCE": since,
            "REJECTED": f"{each.rejected:,}" if why else "",
            "WHY": why,
        }
        table.add_row(*(cells[heading] for heading in headings))
    return table


def _state(circuit: CircuitStatus) -> str:
    state = _words(circuit.state)
    if circuit.override:
        state = f"forced {state}"
    elif circuit.state == "closed" and circuit.shadow and circuit.hosts_not_closed:
        state = "open"  # A shadow has no vote, so the fleet's circuit stays closed.
    elif circuit.state == "closed" and circuit.admitted_share is not None:
        state = "throttled" if circuit.reason else "ramping up"
    return f"shadow {state}" if circuit.shadow else state


def _words(state: str) -> str:
    return "half-open" if state == "half_open" else state.replace("_", " ")


def _why(circuit: CircuitStatus) -> str:
    parts = [circuit.reason]
    if circuit.override:
        parts.append(f"ends in {_roughly(circuit.override.expires_in)}")
    elif circuit.next_probe_in is not None:
        parts.append(f"next probe in {_roughly(circuit.next_probe_in)}")
    elif circuit.state == "closed" and (hosts := circuit.hosts_not_closed):
        more = f" and {len(hosts) - HOSTS_NAMED} more" if len(hosts) > HOSTS_NAMED else ""
        parts.insert(0, f"open only on {', '.join(hosts[:HOSTS_NAMED])}{more}")
    if circuit.admitted_share == 1:
        parts.append("admits all calls for now")
    elif circuit.admitted_share is not None:
        parts.append(f"admits {circuit.admitted_share:.0%} of calls")
    if circuit.would_reject:
        parts.append(f"would have rejected {circuit.would_reject:,}")
    return "; ".join(filter(None, parts))


def _roughly(seconds: float) -> str:
    for unit, length in (("d", 86_400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f}{unit}"
    return f"{seconds:.{1 if seconds < 10 else 0}f}s"
