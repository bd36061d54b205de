"""The lines that the demo shows, on a terminal or in a pipe."""

from collections.abc import Iterator

from rich.text import Text

from tripwatch.demo.recording import CACHED, Change, Recording
from tripwatch.demo.script import Act, act_at
from tripwatch.demo.shop import CIRCUITS
from tripwatch.demo.timeline import HEALTH_COLOURS, OUTCOMES, STATES, legend, timeline
from tripwatch.demo.traces import traces

TITLE = Text.assemble(("tripwatch demo", "bold"), "  three circuits around one gRPC service")
_COLUMNS = ("success", "failure", "slow", "rejected", CACHED)


def live(recording: Recording, width: int, height: int) -> list[Text]:
    act = act_at(recording.elapsed / recording.duration)
    lines = [
        _title(recording, width),
        story(act),
        *_overview(recording, width),
        Text.assemble(("State changes", "bold"), ("  from structlog", "dim")),
    ]
    room = max(1, height - len(lines))
    return [*lines, *map(change_line, recording.changes[-room:])]


def ending(recording: Recording, width: int) -> list[Text]:
    changes = [change for change in recording.changes if "closed" in (change.old, change.new)]
    left_out = f"  from structlog, less {len(recording.changes) - len(changes)} about probes"
    return [
        _title(recording, width),
        *_overview(recording, width),
        Text.assemble(("Trips, throttling and recoveries", "bold"), (left_out, "dim")),
        *map(change_line, changes),
        *traces(recording),
    ]


def _title(recording: Recording, width: int) -> Text:
    clock = f"{min(recording.elapsed, recording.duration):.0f} of {recording.duration:g} s"
    return Text.assemble(TITLE, (clock.rjust(width - len(TITLE)), "dim"))


def _overview(recording: Recording, width: int) -> list[Text]:
    gap = Text()
    return [gap, *timeline(recording, width), *legend(), gap, *totals(recording), gap]


def story(act: Act) -> Text:
    verb = "has" if act.name == "recovered" else "is"
    name = (act.name, f"bold {HEALTH_COLOURS[act.health]}")
    return Text.assemble(f"The server {verb} ", name, f". {act.story}")


def totals(recording: Recording) -> Iterator[Text]:
    heads = "".join(f"{outcome:>9}" for outcome in _COLUMNS)
    yield Text(f"{'circuit':8}{'guards a':17}{'state':10}{heads}", "bold")
    for circuit, state in recording.states.items():
        row = Text.assemble(f"{circuit:8}{CIRCUITS[circuit]:17}", _state(state, 10))
        for outcome in _COLUMNS:
            calls = recording.calls[circuit, outcome]
            row.append(f"{calls:9}", OUTCOMES[outcome][1] if calls else "dim")
        yield row


def change_line(change: Change) -> Text:
    rejected = f", {change.rejected} rejected" if change.new == "closed" else ""
    return Text.assemble(
        (f"{change.at:5.1f} s ", "dim"),
        (f"{change.level[:4]} ", "bold red" if change.level == "warning" else "dim"),
        f"{change.circuit:7}",
        _state(change.old),
        " → ",
        _state(change.new, 16 - len(change.old)),
        change.reason.replace("calls failed, last:", "failed:") + rejected,
    )


def _state(state: str, width: int = 0) -> tuple[str, str]:
    return state.replace("_", "-").ljust(width), STATES[state][1]
