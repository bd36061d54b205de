"""What one process knows of the fleet's circuits."""

import time

from tripwatch.fleet.records import Record, Report, Update

UNKNOWN = -1
NOTHING = Record()


class View:
    """Written by the store's thread. Any thread may read a record."""

    def __init__(self, host: str) -> None:
        self._host = host
        self.revision = UNKNOWN
        self.needs_replacing = True
        self.records: dict[str, Record] = {}
        self._lost: set[str] = set()

    def update(self, update: Update) -> None:
        if update.previous == self.revision:
            self.revision = update.revision
            self._store(update.name, update.record)
        elif update.revision > self.revision:
            self.needs_replacing = True

    def replace(self, revision: int, records: dict[str, Record]) -> None:
        self.revision, self.needs_replacing = revision, revision == UNKNOWN
        for name in self.records.keys() | records.keys():
            self._store(name, records.get(name, NOTHING))

    def lose_touch(self) -> None:
        """Each process is on its own now, but an operator's word stands."""
        self.replace(UNKNOWN, {})

    def _store(self, name: str, record: Record) -> None:
        if record.outage and record.outage.host not in ("", self._host):
            record = record._replace(outage=None)
        now = time.monotonic()
        ours, theirs = self.records.get(name, NOTHING).at(now).order, record.order
        self._lost.discard(name)
        if ours and (theirs is None or theirs.id == ours.id or theirs.at < ours.at):
            if theirs is None or theirs.id != ours.id:
                self._lost.add(name)
            record = record._replace(order=ours)
        if any(record):
            self.records[name] = record
        else:
            self.records.pop(name, None)

    def lost_orders(self, now: float) -> list[Report]:
        """Orders that Redis forgot, by being emptied or restarted, to be put back."""
        orders = ((name, self.records[name].at(now + 1).order) for name in self._lost)
        return [order.as_report(name, "restore", now) for name, order in orders if order]

    def drop_expired(self, now: float) -> None:
        for name in [name for name, record in self.records.items() if not any(record.at(now))]:
            del self.records[name]
            self._lost.discard(name)
            self.needs_replacing = True  # Reading all the records clears it out of Redis too.
