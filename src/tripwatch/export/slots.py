"""The files in which the workers behind one Prometheus port keep their latest metrics.

Each worker holds a numbered slot, and its replacement carries on from the counters that it finds
there. One series for all dead workers would jump at each death, and `rate` would count those calls
twice. A scrape shows only what is in the files, so no death can make a counter go backwards.
"""

import itertools
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, TypeAlias, TypedDict

from tripwatch._descriptors import close_if_open, with_high_number
from tripwatch.control.folder import locked, replace_file
from tripwatch.control.sockets import pid_of

LABEL = "worker_slot"
UP = "tripwatch_worker_up"
MOST_INHERITED = 100_000
"""Samples of one metric. Workers that each meet new names would otherwise add to them for ever."""

_SAMPLE = re.compile(r"(.*\}|\S+) (\S+)")


class Family(TypedDict):
    header: str
    is_cumulative: bool
    samples: dict[str, float]


Families: TypeAlias = dict[str, Family]


class SlotFile(TypedDict):
    process: str
    is_worker: bool
    families: Families


class Slot:
    """The lowest free slot. It is this process's until the process ends."""

    def __init__(self, folder: Path, process: Path, server_id: str, handed_over: str = "") -> None:
        """The totals of another server are forgotten, unless a process still holds a slot.

        `handed_over` is what this process had saved in a slot that another process then took.
        """
        folder.mkdir(exist_ok=True)
        self._marker = marker = folder / f"server-{server_id}"
        # To hold slot N is to have locked byte N of this file.
        self._lock = _open_lock(folder)
        with locked(folder):
            if not marker.exists() and _try_lock(self._lock, first=0, count=0):
                for path in [*folder.glob("*.json"), *folder.glob("server-*")]:
                    path.unlink()
                self._lock.close()
                self._lock = _open_lock(folder)
            marker.touch()
            number = next(n for n in itertools.count() if _try_lock(self._lock, first=n, count=1))
        self._number, self._path = number, folder / f"{number}.json"
        saved = _load(self._path)
        # A process whose lock file was deleted comes back here, and must not inherit its own calls.
        self._last = {} if saved["process"] == process.name else _cumulative(saved["families"])
        for family in self._last.values():
            family["samples"] = dict(list(family["samples"].items())[-MOST_INHERITED:])
        self._inherited = {name: dict(family["samples"]) for name, family in self._last.items()}
        for name, family in _cumulative(_parse(handed_over, {})).items():
            earlier = self._inherited.setdefault(name, {})
            earlier |= {key: earlier.get(key, 0) - n for key, n in family["samples"].items()}
        self.handed_over = self._exposition = handed_over
        self._written_by, self._lock_file = saved["process"], os.stat(self._lock.name)

    def save(self, exposition: str, process: Path, is_worker: bool) -> None:
        """Takes this process's own metrics, in Prometheus's text format."""
        families = self._last | _parse(exposition, self._inherited)
        for name, last in self._last.items():
            samples = families[name]["samples"]
            gone = {key: value for key, value in last["samples"].items() if key not in samples}
            families[name]["samples"] = gone | samples
        self._last = _cumulative(families)
        if not is_worker:
            families = {name: _without_zeros(family) for name, family in self._last.items()}
        saved = SlotFile(process=process.name, is_worker=is_worker, families=families)
        replace_file(self._path, json.dumps(saved))
        self._exposition, self._written_by = exposition, process.name

    def touch(self) -> bool:
        """False once the folder has been cleared out, or this process has changed its user."""
        # Systems delete old files from /tmp, and a slot that is taken again counts its calls twice.
        with suppress(OSError):
            os.utime(self._lock.name)
            return self._has_lock() or self._lock_again()
        return False

    def _has_lock(self) -> bool:
        with suppress(OSError):
            return os.path.samestat(os.fstat(self._lock.fileno()), os.stat(self._lock.name))
        return False

    def _lock_again(self) -> bool:
        """A daemon closes every descriptor, which frees the slot for another process."""
        lost, self._lock = self._lock, _open_lock(self._path.parent)
        close_if_open(lost)
        is_free = _try_lock(self._lock, first=self._number, count=1)
        if is_free and _load(self._path)["process"] == self._written_by:
            return True
        # If the folder has been cleared out since, nobody inherited the totals.
        if self._marker.exists() and os.path.samestat(self._lock_file, os.stat(self._lock.name)):
            self.handed_over = self._exposition
        return False

    def close(self) -> None:
        close_if_open(self._lock)


def _open_lock(folder: Path) -> IO[str]:
    def opener(path: str, flags: int) -> int:
        return with_high_number(os.open(path, flags, 0o600))

    return open(folder / "slots.lock", "a", opener=opener)


def _try_lock(file: IO[str], first: int, count: int) -> bool:
    """A count of 0 means all the bytes. Closing the file, or the process's end, unlocks them."""
    import fcntl  # Windows has none.

    with suppress(BlockingIOError, PermissionError):
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, count, first)
        return True
    return False


def render(folder: Path, has_answered: Mapping[Path, bool]) -> str:
    """The text of a scrape. `has_answered` holds every living process."""
    living = {process.name: process for process in has_answered}
    up = {process: "" for process, answered in has_answered.items() if not answered}
    lines: dict[str, list[str]] = {}
    for path in sorted(folder.glob("*.json")):
        saved, label = _load(path), f'{LABEL}="{path.stem}"'
        process = living.get(saved["process"])
        if process and saved["is_worker"]:
            up[process] = f",{label}"
        for name, family in saved["families"].items():
            if family["samples"] and (process or family["is_cumulative"]):
                lines.setdefault(name, [family["header"]]).extend(
                    f"{key[:-1]},{label}}} {value}"
                    if key[-1] == "}"
                    else f"{key}{{{label}}} {value}"
                    for key, value in family["samples"].items()
                )
    lines[UP] = [f"# HELP {UP} Whether the worker answered this scrape\n# TYPE {UP} gauge"]
    for process, label in up.items():
        lines[UP].append(f'{UP}{{pid="{pid_of(process)}"{label}}} {has_answered[process]:d}')
    return "\n".join(itertools.chain(*lines.values(), [""]))


def _parse(exposition: str, inherited: Mapping[str, Mapping[str, float]]) -> Families:
    """The client library writes HELP, then TYPE, then the samples of each family."""
    families: Families = {}
    # Prometheus refuses a scrape in which a label repeats, so a clash becomes `exported_...`.
    for before in "{,":
        exposition = exposition.replace(f'{before}{LABEL}="', f'{before}exported_{LABEL}="')
    for block in f"\n{exposition}".rstrip("\n").split("\n# HELP ")[1:]:
        description, declaration, *lines = block.split("\n")
        name, kind = declaration.split()[-2:]
        header = f"# HELP {description}\n{declaration}"
        is_cumulative = kind in ("counter", "histogram", "summary")
        empty = Family(header=header, is_cumulative=is_cumulative, samples={})
        samples, earlier = families.setdefault(name, empty)["samples"], inherited.get(name, {})
        for match in filter(None, map(_SAMPLE.match, lines)):
            samples[match[1]] = float(match[2]) + earlier.get(match[1], 0)
    return families


def _load(path: Path) -> SlotFile:
    with suppress(FileNotFoundError, ValueError):  # A power cut can leave the file empty.
        saved: SlotFile = json.loads(path.read_bytes())
        return saved
    return SlotFile(process="", is_worker=False, families={})


def _cumulative(families: Families) -> Families:
    return {name: family for name, family in families.items() if family["is_cumulative"]}


def _without_zeros(family: Family) -> Family:
    """A histogram needs its empty buckets."""
    if not family["header"].endswith(" counter"):
        return family
    return {**family, "samples": {key: value for key, value in family["samples"].items() if value}}
