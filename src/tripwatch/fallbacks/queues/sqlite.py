"""Keeping calls in a SQLite file, which any number of processes on one machine can share."""

import os
import sqlite3
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakSet

from tripwatch.fallbacks.names import SET_ASIDE, WAITING
from tripwatch.fallbacks.queues.record import DeferredCall, decode
from tripwatch.fallbacks.queues.storage import Entry, QueueError

APPLICATION_ID = int.from_bytes(b"trpw")
VERSION = 1

_SCHEMA = (
    """CREATE TABLE calls (
        position INTEGER PRIMARY KEY AUTOINCREMENT,
        state TEXT NOT NULL,
        function TEXT NOT NULL,
        stored_at REAL NOT NULL,
        payload BLOB NOT NULL
    )""",
    "CREATE INDEX calls_in_order ON calls (state, position, function)",
    "CREATE INDEX calls_by_age ON calls (state, stored_at)",
    # COUNT(*) reads every row, and each new call is checked against `max_size`.
    "CREATE TABLE totals (state TEXT PRIMARY KEY, calls INTEGER NOT NULL) WITHOUT ROWID",
    f"INSERT INTO totals VALUES ('{WAITING}', 0), ('{SET_ASIDE}', 0)",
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
    f"PRAGMA user_version = {VERSION}",
)


class SQLiteStorage:
    errors: tuple[type[Exception], ...] = (sqlite3.Error, OSError)

    def __init__(self, path: Path, timeout: float) -> None:
        self.path, self._timeout = path, timeout
        self.turn: sqlite3.Connection | None = None
        """Holds a lock that lets one replayer at a time in, and that dies with its process."""
        self._connection: sqlite3.Connection | None = None
        self._file: int | None = None
        self.lock = threading.RLock()
        _forks.add(self)

    def run(self, statement: str, *values: object) -> list[Any]:
        with self.lock:
            if self._file != self._file_at_path():  # Or nobody could read what is written.
                self.close()
            if self._connection is None:
                self._connection, self._file = self._connect(), self._file_at_path()
            return self._connection.execute(statement, values).fetchall()

    def _file_at_path(self) -> int | None:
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
            connection.execute("BEGIN IMMEDIATE")
            self._adopt(connection)
            connection.execute("COMMIT")
            self._use_write_ahead_log(connection)
        except BaseException:
            connection.close()
            raise
        return connection

    def _adopt(self, connection: sqlite3.Connection) -> None:
        owner, version, tables = connection.execute(
            "SELECT *, (SELECT COUNT(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if not (owner or version or tables):
            for statement in _SCHEMA:
                connection.execute(statement)
        elif owner != APPLICATION_ID:
            raise QueueError(f"{self.path} is another database; give the queue a file of its own")
        elif version != VERSION:
            raise QueueError(
                f"{self.path} has format {version}, and this release reads {VERSION}; "
                "upgrade tripwatch"
            )

    def _use_write_ahead_log(self, connection: sqlite3.Connection) -> None:
        # SQLite does not wait here by itself, when several processes meet at a new file.
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                connection.execute("PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError as error:
                if not _is_busy(error) or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)

    def put(self, entry: Entry, max_size: int) -> bool:
        with self.lock:
            self.run(
                "INSERT INTO calls (payload, function, stored_at, state) "
                "SELECT ?, ?, ?, ? WHERE (SELECT SUM(calls) FROM totals) < ?",
                *entry,
                WAITING,
                max_size,
            )
            return bool(self.run("SELECT changes()")[0][0])

    def measure(self) -> tuple[int, int, float | None]:
        total = "(SELECT calls FROM totals WHERE state = ?)"
        oldest = "(SELECT CAST(MIN(stored_at) AS REAL) FROM calls WHERE state = ?)"
        (row,) = self.run(f"SELECT {total}, {total}, {oldest}", WAITING, SET_ASIDE, WAITING)
        return row[0], row[1], row[2]

    def cursor(self, state: str) -> "SQLiteCursor":
        return SQLiteCursor(self, state)

    def take_turn(self) -> sqlite3.Connection | None:
        with self.lock:
            turn = _open(f"{self.path}-lock", 0)
            try:
                turn.execute("PRAGMA journal_mode = OFF")
                turn.execute("BEGIN IMMEDIATE")
            except sqlite3.Error as error:
                turn.close()
                if _is_busy(error):
                    return None
                raise
            self.turn = turn
            return turn

    def close(self) -> None:
        with self.lock:
            if self._connection is not None:
                self._connection.close()
                self._connection = None


class SQLiteCursor:
    def __init__(self, storage: SQLiteStorage, state: str) -> None:
        self._storage, self._state = storage, state
        self._position, self._payload = 0, b""
        self._turn: sqlite3.Connection | None = None

    def next(self, skipping: Collection[str]) -> DeferredCall | None:
        if self._state == WAITING and self._turn is None:
            self._turn = self._storage.take_turn()
            if self._turn is None:
                return None
        rows = self._storage.run(
            "SELECT position, CAST(payload AS BLOB) FROM calls WHERE state = ? AND position > ? "
            f"AND function NOT IN ({', '.join('?' * len(skipping))}) ORDER BY position LIMIT 1",
            self._state,
            self._position,
            *skipping,
        )
        if not rows:
            return None
        self._position, self._payload = rows[0]
        return decode(self._payload)

    def remove(self) -> None:
        self._change("DELETE FROM calls")

    def move(self, state: str, entry: Entry) -> None:
        columns = "payload = ?, function = ?, stored_at = ?, state = ?"
        self._change(f"UPDATE calls SET {columns}", *entry, state)

    def _change(self, statement: str, *values: object) -> None:
        # If the file has been made again, the position is another call's.
        row = "position = ? AND state = ? AND CAST(payload AS BLOB) = ?"
        self._storage.run(
            f"{statement} WHERE {row}", *values, self._position, self._state, self._payload
        )

    def close(self) -> None:
        with self._storage.lock:
            if self._turn is not None:
                self._turn.close()


def _open(path: Path | str, timeout: float) -> sqlite3.Connection:
    return sqlite3.connect(path, timeout, isolation_level=None, check_same_thread=False)


def _is_busy(error: sqlite3.Error) -> bool:
    return error.sqlite_errorname.startswith("SQLITE_BUSY")


class _Forks:
    """Closes every file before a fork.

    A child that inherits an open one believes it holds its parent's locks, and can corrupt it.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._storages: WeakSet[SQLiteStorage] = WeakSet()
        self._paused: list[SQLiteStorage] = []
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=self._pause, after_in_parent=self._resume, after_in_child=self._start_child
            )

    def add(self, storage: SQLiteStorage) -> None:
        with self._lock:
            self._storages.add(storage)

    def _pause(self) -> None:
        self._lock.acquire()
        self._paused = list(self._storages)
        for storage in self._paused:
            storage.lock.acquire()
            storage.close()

    def _resume(self) -> None:
        while self._paused:
            self._paused.pop().lock.release()
        self._lock.release()

    def _start_child(self) -> None:
        for storage in self._paused:
            if storage.turn is not None:
                storage.turn.close()  # It guards no data, and the parent keeps its lock.
        self._resume()


_forks = _Forks()
