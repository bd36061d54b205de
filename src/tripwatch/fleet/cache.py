"""One process's copy of the fleet's records."""

import time

from tripwatch.fleet.records import Record, Report, Update, write_override

UNKNOWN = -1


class RecordCache:
    """Written by the store's thread. Any thread may read a record."""

    def __init__(self, host: str) -> None:
        self._host = host
        self.revision = UNKNOWN
        self._records: dict[str, Record] = {}
        self._lost: set[str] = set()

    @property
    def is_stale(self) -> bool:
        """Whether an update was missed, so that all the records must be fetched."""
        return self.revision == UNKNOWN

    def __getitem__(self, name: str) -> Record:
        return self._records.get(name, Record())

    def update(self, update: Update) -> None:
        if update.previous == self.revision:
            self.revision = update.revision
            self._store(update.name, update.record)
        elif update.revision > self.revision:
            self.revision = UNKNOWN

    def replace(self, revision: int, records: dict[str, Record]) -> None:
        self.revision = revision
        for name in self._records.keys() | records.keys():
            self._store(name, records.get(name, Record()))

    def forget_outages(self) -> None:
        """For when Redis cannot be reached. Overrides stay until they expire."""
        self.replace(UNKNOWN, {})

    def _store(self, name: str, record: Record) -> None:
        outage, override = record.outage, record.override
        if outage and outage.host not in ("", self._host):
            outage = None
        _, ours = self[name].at(time.monotonic())
        self._lost.discard(name)
        if ours and override and override.id == ours.id:
            override = ours
        elif ours and (override is None or override.at < ours.at):
            override = ours
            self._lost.add(name)
        if outage or override:
            self._records[name] = Record(outage, override)
        else:
            self._records.pop(name, None)

    def lost_overrides(self, now: float) -> list[Report]:
        """Reports that put back the overrides which Redis lost by being emptied or restarted."""
        lost = ((name, self[name].at(now + 1)[1]) for name in self._lost)
        return [write_override(name, each, "restore", now) for name, each in lost if each]

    def drop_expired(self, now: float) -> None:
        for name in [name for name, record in self._records.items() if not any(record.at(now))]:
            del self._records[name]
            self._lost.discard(name)
            self.revision = UNKNOWN  # Fetching all the records clears it out of Redis too.
