"""The folder in which one user's processes and commands find each other.

Its permissions are the only authentication, so they are checked at each use.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote, unquote

VARIABLE = "TRIPWATCH_RUN_DIR"
_SUFFIX = ".service"


def run_folder() -> Path:
    if not hasattr(os, "geteuid"):
        raise OSError("this system has no Unix sockets")
    if given := os.environ.get(VARIABLE):
        return Path(given).absolute()
    # A container with a read-only disk can usually still write to /dev/shm.
    places = os.environ.get("TMPDIR", ""), "/tmp", "/dev/shm"
    place = next((each for each in places if os.access(each, os.W_OK)), "/tmp")
    return Path(place, f"tripwatch-{os.geteuid()}").absolute()


def service_folder(service_name: str) -> Path:
    """Made if it is missing. Raises `OSError` if it cannot be, or is not private."""
    root = run_folder()
    root.mkdir(0o700, parents=True, exist_ok=True)
    _refuse_if_shared(root, 0o022, "write to")
    folder = root / (quote(service_name, safe="", errors="backslashreplace") + _SUFFIX)
    folder.mkdir(0o700, exist_ok=True)
    _refuse_if_shared(folder, 0o077, "enter")
    return folder


def service_names() -> list[str]:
    """The services that have a folder, whether or not they are running."""
    if not (root := run_folder()).exists():
        return []
    _refuse_if_shared(root, 0o022, "write to")
    return sorted(unquote(folder.stem) for folder in root.glob(f"*{_SUFFIX}"))


def replace_file(path: Path, text: str) -> None:
    """A reader finds the old text or the new, whenever this process is killed."""
    draft = path.with_suffix(".draft")
    draft.write_text(text, encoding="utf-8", errors="replace")
    draft.replace(path)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Only one process at a time is in this block for a folder."""
    import fcntl  # Windows has none.

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # A child that was forked meanwhile shares it.
        os.close(descriptor)


def _refuse_if_shared(folder: Path, forbidden_mode: int, action: str) -> None:
    # Whoever owns a link can point it elsewhere.
    owners = {folder.lstat().st_uid, folder.stat().st_uid}
    if others := owners - {os.geteuid()}:
        raise PermissionError(
            f"{folder} belongs to user {others.pop()}; run as that user, or set {VARIABLE}"
        )
    if folder.stat().st_mode & forbidden_mode:
        raise PermissionError(f"others can {action} {folder}; chmod it to 700, or set {VARIABLE}")
