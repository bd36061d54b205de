"""The overrides of one service on this machine. They are in a file, to bind later workers too."""

import json
import time
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from tripwatch.control.folder import locked, replace_file
from tripwatch.control.overrides import Override

FILE = "overrides.json"


def read_overrides(folder: Path) -> dict[str, Override]:
    """Those that have not expired, by the breaker's name."""
    # The file has Unix times, because the monotonic clock starts again when the machine does.
    now = time.monotonic()
    shift = now - time.time()
    with suppress(FileNotFoundError, ValueError, TypeError, AttributeError):
        stored = json.loads((folder / FILE).read_bytes())
        found = {name: _shifted(Override(**fields), shift) for name, fields in stored.items()}
        return {name: override for name, override in found.items() if override.expires > now}
    return {}


def write_override(folder: Path, name: str, override: Override) -> None:
    with locked(folder):
        overrides = read_overrides(folder)
        # A reset outlasts what it ends, so that a worker which is stopped now hears of it later.
        if override.action == "reset" and name in overrides:
            override = replace(override, expires=max(override.expires, overrides[name].expires))
        overrides[name] = override
        shift = time.time() - time.monotonic()
        stored = {name: asdict(_shifted(each, shift)) for name, each in overrides.items()}
        replace_file(folder / FILE, json.dumps(stored))


def _shifted(override: Override, seconds: float) -> Override:
    return replace(override, at=override.at + seconds, expires=override.expires + seconds)
