"""The server's health, and each circuit's state and calls, against time."""

from collections.abc import Iterator
from itertools import groupby

from rich.text import Text

from tripwatch.demo.recording import CACHED, THROTTLED, Recording
from tripwatch.demo.script import Health, act_at

MARGIN = 8

HEALTH_COLOURS = {
    Health.HEALTHY: "green",
    Health.FAILING: "red",
    Health.SLOW: "yellow",
    Health.OVERLOADED: "magenta",
    Health.FLAKY: "yellow",
}
# Each has a shape as well as a colour, so that it can be read with none. A column shows the first
# mark that it holds, since a probe or a failure is far shorter than a column.
STATES = {
    "half_open": ("▃", "yellow"),
    "open": ("▆", "red"),
    THROTTLED: ("▂", "magenta"),
    "closed": ("▁", "green"),
}
OUTCOMES = {
    "failure": ("x", "red"),
    "slow": ("~", "yellow"),
    "success": ("•", "green"),
    CACHED: ("c", "cyan"),
    "rejected": ("-", "magenta"),
}


def timeline(recording: Recording, width: int) -> list[Text]:
    columns = max(1, width - MARGIN)
    lines = [Text("server".ljust(MARGIN), "bold") + _acts(recording, columns)]
    seen = _by_column(recording, columns)
    for circuit in recording.states:
        for label, style, marks in ((circuit, "bold", STATES), (" calls", "dim", OUTCOMES)):
            row = (
                next((mark for key, mark in marks.items() if (circuit, key) in column), " ")
                for column in seen
            )
            lines.append(Text.assemble((label.ljust(MARGIN), style), *row))
    return lines


def legend() -> Iterator[Text]:
    for marks in (STATES, OUTCOMES):
        line = Text(" " * MARGIN)
        for name, mark in marks.items():
            line.append(*mark).append(f" {name.replace('_', '-'):11}", "dim")
        yield line


def _column(recording: Recording, at: float, columns: int) -> int:
    return min(columns - 1, int(at / recording.duration * columns))


def _acts(recording: Recording, columns: int) -> Text:
    now, row = _column(recording, recording.elapsed, columns), Text()
    for act, run in groupby(range(columns), lambda column: act_at((column + 0.5) / columns)):
        width, colour = len(list(run)), HEALTH_COLOURS[act.health]
        style = f"{colour} reverse" if len(row) <= now else "dim"
        name = "ok" if act.health is Health.HEALTHY and len(act.name) >= width else act.name
        row.append(f" {name}".ljust(width)[:width], f"not bold {style}")
    return row


def _by_column(recording: Recording, columns: int) -> list[set[tuple[str, str]]]:
    seen: list[set[tuple[str, str]]] = []
    for at, sample in recording.samples:
        if new_columns := _column(recording, at, columns) + 1 - len(seen):
            seen += [sample] * new_columns  # On a wide terminal one sample covers several.
        else:
            seen[-1] = seen[-1] | sample
    return seen
