"""Keeping calls in a SQLite file, which any number of processes on one machine can share."""

import sqlite3
from collections.abc import Collection
from pathlib import Path

from tripwatch.fallbacks.names import SET_ASIDE, WAITING
from tripwatch.fallbacks.queues.record import DeferredCall, decode, encode
from tripwatch.fallbacks.queues.sqlite_file import SQLiteFile

# The oldest due call is looked for among this many, so that the cost does not grow with the queue.
SORT_WINDOW = 1000


class SQLiteStorage(SQLiteFile):
    errors: tuple[type[Exception], ...] = (sqlite3.Error, OSError)

    def put(self, call: DeferredCall, max_size: int) -> bool:
        return self.write(
            "INSERT INTO calls (payload, function, stored_at, state) "
            "SELECT ?, ?, ?, ? WHERE (SELECT SUM(calls) FROM totals) < ?",
            *(encode(call), call.function, call.stored_at, WAITING, max_size),
        )

    def measure(self) -> tuple[int, int, float | None]:
        total = "(SELECT calls FROM totals WHERE state = ?)"
        oldest = "(SELECT CAST(MIN(stored_at) AS REAL) FROM calls WHERE state = ?)"
        row = self.read(f"SELECT {total}, {total}, {oldest}", WAITING, SET_ASIDE, WAITING)
        return row[0], row[1], row[2]

    def cursor(self) -> "SQLiteCursor":
        return SQLiteCursor(self)


class SQLiteCursor:
    def __init__(self, file: SQLiteFile) -> None:
        self._file = file
        self._lock: sqlite3.Connection | None = None
        """The lock of the only replayer, or after `detach` the lock of one call."""
        self._call_locks = Path(f"{file.path}-running")
        self._held_by_others: list[int] = []
        self._selected: tuple[int, str, bytes] = (0, "", b"")
        self._attempts, self._has_begun = 0, False
        self.is_detached = False
        self._passed = 0
        """No call up to this position is wanted again by `next_new` or `next_set_aside`."""

    def next_new(self, skipping: Collection[str]) -> DeferredCall | None:
        return self._next_in_order(WAITING, skipping) if self._may_replay() else None

    def next_set_aside(self) -> DeferredCall | None:
        return self._next_in_order(SET_ASIDE, ())

    def _next_in_order(self, state: str, skipping: Collection[str]) -> DeferredCall | None:
        query = f"{self._positions(skipping)} AND not_before = 0 AND position > ? ORDER BY position"
        if call := self._select(f"{query} LIMIT 1", state, *skipping, self._passed):
            self._passed = self._selected[0]
        return call

    def next_due(self, skipping: Collection[str], now: float, oldest: bool) -> DeferredCall | None:
        if not self._may_replay():
            return None
        due = f"{self._positions(skipping)} AND not_before > 0 AND not_before <= ?"
        window = f"{due} ORDER BY not_before LIMIT {SORT_WINDOW if oldest else 1}"
        return self._select(f"SELECT MIN(position) FROM ({window})", WAITING, *skipping, now)

    def _positions(self, skipping: Collection[str]) -> str:
        marks, held = ", ".join("?" * len(skipping)), ", ".join(map(str, self._held_by_others))
        wanted = f"function NOT IN ({marks}) AND position NOT IN ({held})"
        return f"SELECT position FROM calls WHERE state = ? AND {wanted}"

    def _may_replay(self) -> bool:
        if self._lock is None:
            self._lock = self._file.try_lock(Path(f"{self._file.path}-lock"))
            # Only the replayer makes and deletes these files, so one look at them is enough.
            for path in self._call_locks.glob("*.lock") if self._lock else ():
                if holder := self._file.try_lock(path):
                    self._file.unlock(holder)
                    path.unlink()
                else:
                    self._held_by_others.append(int(path.stem))
        return self._lock is not None

    def detach(self, erase_attempt: bool) -> None:
        if erase_attempt:
            self._erase_attempt()
        if self.is_detached:
            return
        self._call_locks.mkdir(exist_ok=True)
        call_lock = self._file.try_lock(self._call_locks / f"{self._selected[0]}.lock")
        self._file.unlock(self._lock)
        self._lock, self.is_detached = call_lock, True

    def _select(self, position: str, *values: object) -> DeferredCall | None:
        self._erase_attempt()
        columns = "position, state, CAST(payload AS BLOB), attempts"
        row = self._file.read(f"SELECT {columns} FROM calls WHERE position = ({position})", *values)
        if row is None:
            return None
        self._selected, self._attempts = row[:3], row[3]
        return decode(row[2])

    def begin(self) -> int:
        self._change("UPDATE calls SET attempts = attempts + 1")
        self._has_begun = True
        return self._attempts

    def _erase_attempt(self) -> None:
        if self._has_begun:
            self._change("UPDATE calls SET attempts = ?", self._attempts)

    def remove(self) -> None:
        self._change("DELETE FROM calls")

    def move(self, state: str, call: DeferredCall) -> bool:
        self._change(
            "UPDATE calls SET payload = ?, stored_at = ?, not_before = ?, state = ?, attempts = 0",
            *(encode(call), call.stored_at, call.not_before if state == WAITING else 0, state),
        )
        return True

    def _change(self, statement: str, *values: object) -> None:
        # The payload is compared too: in a file that was made again, the position is another's.
        row = "position = ? AND state = ? AND CAST(payload AS BLOB) = ?"
        self._file.write(f"{statement} WHERE {row}", *values, *self._selected)
        self._has_begun = False

    def close(self) -> None:
        try:
            self._erase_attempt()
        finally:
            self._file.unlock(self._lock)
