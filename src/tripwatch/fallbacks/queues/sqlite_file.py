"""A queue's SQLite file: its format, and how several processes share it safely."""

import sqlite3
import threading
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Any
from weakref import WeakSet

from tripwatch._fork import on_fork
from tripwatch.fallbacks.queues.storage import QueueError

APPLICATION_ID = int.from_bytes(b"trpw")
WRITES_PER_CHECKPOINT = 200

# Each item leads from one format to the next. A new file goes through all of them.
_MIGRATIONS = (
    (
        """CREATE TABLE calls (
            position INTEGER PRIMARY KEY AUTOINCREMENT,
            state TEXT NOT NULL,
            function TEXT NOT NULL,
            stored_at REAL NOT NULL,
            payload BLOB NOT NULL
        )""",
        "CREATE INDEX calls_by_age ON calls (state, stored_at)",
        # COUNT(*) reads every row, and each new call is checked against `max_size`.
        "CREATE TABLE totals (state TEXT PRIMARY KEY, calls INTEGER NOT NULL) WITHOUT ROWID",
        "INSERT INTO totals VALUES ('waiting', 0), ('set_aside', 0)",
        """CREATE TRIGGER added AFTER INSERT ON calls BEGIN
            UPDATE totals SET calls = calls + 1 WHERE state = new.state;
        END""",
        """CREATE TRIGGER removed AFTER DELETE ON calls BEGIN
            UPDATE totals SET calls = calls - 1 WHERE state = old.state;
        END""",
        """CREATE TRIGGER moved AFTER UPDATE OF state ON calls BEGIN
            UPDATE totals SET calls = calls + (state = new.state) - (state = old.state);
        END""",
        f"PRAGMA application_id = {APPLICATION_ID}",
    ),
    (
        "ALTER TABLE calls ADD COLUMN not_before REAL NOT NULL DEFAULT 0",
        "ALTER TABLE calls ADD COLUMN attempts INTEGER NOT NULL DEFAULT 0",
        "DROP INDEX IF EXISTS calls_in_order",
        "CREATE INDEX calls_in_order ON calls (state, not_before, position, function)",
    ),
)
VERSION = len(_MIGRATIONS)


class SQLiteFile:
    """Connects on first use, and again if the file was replaced or the process forked."""

    def __init__(self, path: Path, timeout: float) -> None:
        self.path, self._timeout = path, timeout
        self._connection: sqlite3.Connection | None = None
        self._inode: int | None = None
        self._writes = 0
        self.held_locks: set[sqlite3.Connection] = set()
        self.lock = threading.RLock()
        """Keeps a fork from happening in the middle of a statement."""
        with _files_lock:
            _files.add(self)

    def read(self, statement: str, *values: object) -> Any:
        """The first row, or None."""
        with self.lock:
            rows = self._connected().execute(statement, values).fetchall()
        return rows[0] if rows else None

    def write(self, statement: str, *values: object) -> bool:
        """Returns once the change is on disk. True if it changed a row."""
        with self.lock:
            connection = self._connected()
            if self._writes % WRITES_PER_CHECKPOINT == 0:
                self._checkpoint(connection)
            self._writes += 1
            return connection.execute(statement, values).rowcount > 0

    def _checkpoint(self, connection: sqlite3.Connection) -> None:
        # Before 3.51.3, a commit at the start of a checkpoint can corrupt the file (SQLite's
        # "WAL-reset bug"). So automatic checkpoints are off, and this one holds the write lock.
        with closing(_open(self.path, self._timeout)) as writer:
            writer.execute("BEGIN IMMEDIATE")
            with suppress(sqlite3.OperationalError):  # On a full disk, the log may still have room.
                connection.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    def _connected(self) -> sqlite3.Connection:
        if self._inode != self._inode_at_path():  # Nobody could read writes to a deleted file.
            self.close()
        if self._connection is None:
            self._connection, self._inode = self._connect(), self._inode_at_path()
        return self._connection

    def _inode_at_path(self) -> int | None:
        try:
            return self.path.stat().st_ino
        except FileNotFoundError:
            return None

    def _connect(self) -> sqlite3.Connection:
        with suppress(FileExistsError):
            self.path.touch(0o600, exist_ok=False)  # Arguments may be private.
        connection = _open(self.path, self._timeout)
        try:
            connection.execute("PRAGMA synchronous = FULL")
            connection.execute("PRAGMA wal_autocheckpoint = 0")
            connection.execute("BEGIN IMMEDIATE")
            self._migrate(connection)
            connection.execute("COMMIT")
            self._use_write_ahead_log(connection)
        except BaseException:
            connection.close()
            raise
        return connection

    def _migrate(self, connection: sqlite3.Connection) -> None:
        owner, version, tables = connection.execute(
            "SELECT *, (SELECT COUNT(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if (owner or version or tables) and owner != APPLICATION_ID:
            raise QueueError(f"{self.path} is another database; give the queue a file of its own")
        if version > VERSION:
            raise QueueError(
                f"{self.path} has format {version}, and this release reads up to {VERSION}; "
                "upgrade tripwatch"
            )
        for reached, statements in enumerate(_MIGRATIONS[version:], version + 1):
            for statement in (*statements, f"PRAGMA user_version = {reached}"):
                connection.execute(statement)

    def _use_write_ahead_log(self, connection: sqlite3.Connection) -> None:
        # SQLite does not wait here by itself, when several processes open a new file at once.
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                connection.execute("PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError as error:
                if not _is_busy(error) or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)

    def try_lock(self, path: Path) -> sqlite3.Connection | None:
        """Lock another file until `unlock` or the end of this process. None if it is locked."""
        with self.lock:
            holder = _open(path, 0)
            try:
                holder.execute("PRAGMA journal_mode = OFF")
                holder.execute("BEGIN IMMEDIATE")
            except sqlite3.Error as error:
                holder.close()
                if _is_busy(error):
                    return None
                raise
            self.held_locks.add(holder)
            return holder

    def unlock(self, holder: sqlite3.Connection | None) -> None:
        with self.lock:
            if holder is not None:
                self.held_locks.discard(holder)
                holder.close()

    def close(self) -> None:
        with self.lock:
            if self._connection is not None:
                self._connection.close()
                self._connection = None


def _open(path: Path, timeout: float) -> sqlite3.Connection:
    return sqlite3.connect(path, timeout=timeout, isolation_level=None, check_same_thread=False)


def _is_busy(error: sqlite3.Error) -> bool:
    return error.sqlite_errorname.startswith("SQLITE_BUSY")


# A child that inherits an open file believes that it holds its parent's locks, and can corrupt
# the file. So every file is closed before a fork, and kept closed until it is over.
_files: WeakSet[SQLiteFile] = WeakSet()
_files_lock = threading.RLock()
_paused: list[SQLiteFile] = []


def _pause() -> None:
    _files_lock.acquire()
    _paused.extend(_files)
    for file in _paused:
        file.lock.acquire()
        file.close()


def _resume() -> None:
    while _paused:
        _paused.pop().lock.release()
    _files_lock.release()


def _resume_in_child() -> None:
    for file in _paused:
        while file.held_locks:
            file.held_locks.pop().close()  # It guards no data, and the parent keeps its lock.
    _resume()


on_fork(_resume_in_child, before=_pause, after_in_parent=_resume)
