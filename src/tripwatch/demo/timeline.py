"""The server's health, and each circuit's state and calls, against time."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby

from rich.text import Text

from tripwatch.demo.recording import CACHED, THROTTLED, Recording
from tripwatch.demo.script import Health, act_at

MARGIN = 8

HEALTH_COLOURS = {
    Health.WELL: "green",
    Health.FAILING: "red",
    Health.SLOW: "yellow",
    Health.OVERLOADED: "magenta",
    Health.FLAKY: "yellow",
}
# Each has a shape as well as a colour, so that it can be read with none.
STATES = {
    "closed": ("▁", "green"),
    "open": ("▆", "red"),
    "half_open": ("▃", "yellow"),
    THROTTLED: ("▂", "magenta"),
}
# A column shows the first of these that it holds.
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
    for circuit in recording.first_states:
        lines.append(_row(circuit, "bold", _states(recording, circuit, columns)))
        lines.append(_row(" calls", "dim", _calls(recording, circuit, columns)))
    return lines


def legend() -> Iterator[Text]:
    for marks in (STATES, OUTCOMES):
        line = Text(" " * MARGIN)
        for name, mark in marks.items():
            line.append(*mark).append(f" {name.replace('_', '-'):11}", "dim")
        yield line


def _row(label: str, style: str, marks: list[tuple[str, str]]) -> Text:
    return Text.assemble((label.ljust(MARGIN), style), *marks)


def _column(recording: Recording, at: float, columns: int) -> int:
    return min(columns - 1, int(at / recording.duration * columns))


def _acts(recording: Recording, columns: int) -> Text:
    now, row = _column(recording, recording.elapsed, columns), Text()
    for act, run in groupby(range(columns), lambda column: act_at((column + 0.5) / columns)):
        width, colour = len(list(run)), HEALTH_COLOURS[act.health]
        style = f"{colour} reverse" if len(row) <= now else "dim"
        name = "ok" if act.health is Health.WELL and len(act.name) >= width else act.name
        row.append(f" {name}".ljust(width)[:width], f"not bold {style}")
    return row


def _states(recording: Recording, circuit: str, columns: int) -> list[tuple[str, str]]:
    entered: dict[int, list[str]] = {}
    for change in recording.changes:
        if change.circuit == circuit:
            entered.setdefault(_column(recording, change.at, columns), []).append(change.new)
    state, marks = recording.first_states[circuit], []
    for column in range(_column(recording, recording.elapsed, columns) + 1):
        states = entered.get(column, [state])
        state = states[-1]
        # A probe is far shorter than a column, and would never be seen.
        marks.append(STATES["half_open" if "half_open" in states else state])
    return marks


def _calls(recording: Recording, circuit: str, columns: int) -> list[tuple[str, str]]:
    seen: Counter[tuple[int, str]] = Counter()
    first = 0
    for at, calls in recording.new_calls:
        # On a wide terminal one collection covers several columns.
        last = _column(recording, at, columns)
        for name, outcome in calls:
            if name == circuit:
                seen.update((column, outcome) for column in range(min(first, last), last + 1))
        first = last + 1
    return [
        next((mark for outcome, mark in OUTCOMES.items() if seen[column, outcome]), (" ", ""))
        for column in range(first)
    ]
