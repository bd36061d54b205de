"""Where the report goes: a live terminal, a pipe or a picture."""

import io
import re
from collections.abc import Iterable

from rich.console import Console
from rich.live import Live
from rich.terminal_theme import TerminalTheme
from rich.text import Text

from tripwatch.demo import report
from tripwatch.demo.recording import Recording
from tripwatch.demo.script import Act, act_at
from tripwatch.demo.traces import traces

WIDEST = 120

_ASCII = str.maketrans({"→": "->", "└": "`", "├": "|", "│": "|", "─": "-"})
_PALETTE = [
    *((30, 32, 38), (240, 98, 98), (110, 200, 130), (235, 190, 90)),
    *((115, 165, 255), (195, 140, 235), (90, 200, 215), (220, 223, 228)),
]


class Terminal:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._live = Live(console=console, auto_refresh=False, screen=True)

    def show(self, recording: Recording) -> None:
        width, height = self._console.size
        self._live.update(_page(report.live(recording, min(width, WIDEST), height)))
        self._live.start()
        self._live.refresh()

    def close(self) -> None:
        self._live.stop()

    def conclude(self, recording: Recording) -> None:
        width = min(self._console.width, WIDEST)
        page = _page(report.ending(recording, width))
        self._console.print(page, no_wrap=True, overflow="ellipsis")


class Pipe:
    def __init__(self) -> None:
        self._recording: Recording | None = None
        self._act: Act | None = None
        self._changes_shown = 0

    def show(self, recording: Recording) -> None:
        if recording is not self._recording:
            self._recording, self._changes_shown = recording, 0
            _print([report.TITLE])
        changes = recording.changes[self._changes_shown :]
        self._changes_shown += len(changes)
        _print(map(report.change_line, changes))
        act = act_at(recording.elapsed / recording.duration)
        if act is not self._act:
            self._act = act
            _print([Text(f"{recording.elapsed:5.1f} s ") + report.story(act)])

    def close(self) -> None:
        """There is no screen to give back."""

    def conclude(self, recording: Recording) -> None:
        _print([Text(), *report.totals(recording), *traces(recording)])


def open_screen() -> Terminal | Pipe:
    console = Console(highlight=False)
    can_draw = console.is_interactive and not console.options.ascii_only
    return Terminal(console) if can_draw else Pipe()


def picture(recording: Recording, width: int = 88) -> str:
    """The ending, as SVG."""
    console = Console(file=io.StringIO(), record=True, width=width, height=100)
    console.print(_page(report.ending(recording, width)))
    theme = TerminalTheme(_PALETTE[0], _PALETTE[-1], _PALETTE)
    svg = console.export_svg(title="tripwatch demo", theme=theme, unique_id="demo")
    return re.sub(r"@font-face \{.*?\}", "", svg, flags=re.DOTALL)  # It would fetch a font.


def _page(lines: list[Text]) -> Text:
    return Text("\n", no_wrap=True, overflow="ellipsis").join(lines)


def _print(lines: Iterable[Text]) -> None:
    for line in lines:
        print(line.plain.translate(_ASCII).rstrip(), flush=True)
