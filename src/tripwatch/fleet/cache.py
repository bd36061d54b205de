"""One process's copy of the fleet's records."""

import time

from tripwatch.fleet.records import Record, Report, Update, write_override

UNKNOWN = -1


class RecordCache:
    """Written by the store's thread. Any thread may read a record."""

    def __init__(self, host: str) -> None:
        self._host = host
        self.revision = UNKNOWN
        self.is_stale = True
        """Whether an update was missed, so that all the records must be fetched."""
        self._records: dict[str, Record] = {}
        self._lost: set[str] = set()

    def __getitem__(self, name: str) -> Record:
        return self._records.get(name, Record())

    def update(self, update: Update) -> None:
        if update.previous == self.revision:
            self.revision = update.revision
            self._store(update.name, update.record)
        elif update.revision > self.revision:
            self.is_stale = True

    def replace(self, revision: int, records: dict[str, Record]) -> None:
        self.revision, self.is_stale = revision, revision == UNKNOWN
        for name in self._records.keys() | records.keys():
            self._store(name, records.get(name, Record()))

    def forget_outages(self) -> None:
        """For when Redis cannot be reached. Overrides stay until they expire."""
        self.replace(UNKNOWN, {})

    def _store(self, name: str, record: Record) -> None:
        if record.outage and record.outage.host not in ("", self._host):
            record = record._replace(outage=None)
        ours, theirs = self[name].at(time.monotonic()).override, record.override
        self._lost.discard(name)
        if ours and (theirs is None or theirs.id == ours.id or theirs.at < ours.at):
            if theirs is None or theirs.id != ours.id:
                self._lost.add(name)
            record = record._replace(override=ours)
        if any(record):
            self._records[name] = record
        else:
            self._records.pop(name, None)

    def lost_overrides(self, now: float) -> list[Report]:
        """Reports that put back the overrides which Redis lost by being emptied or restarted."""
        lost = ((name, self[name].at(now + 1).override) for name in self._lost)
        return [write_override(name, each, "restore", now) for name, each in lost if each]

    def drop_expired(self, now: float) -> None:
        for name in [name for name, record in self._records.items() if not any(record.at(now))]:
            del self._records[name]
            self._lost.discard(name)
            self.is_stale = True  # Fetching all the records clears it out of Redis too.
