"""Adding up the breakers that report under one name, with a bound on how many names there are."""

import threading
import weakref
from typing import Protocol

from tripwatch._fork import tell_of_forks
from tripwatch.core.states import IGNORED, Outcome, Snapshot
from tripwatch.core.tally import Tally
from tripwatch.telemetry import names
from tripwatch.telemetry.config import Fields

# The SDK keeps 2,000 attribute sets an instrument for good, and a name takes about 6.
NAMED_MEMBERS_PER_GROUP = 100
NAMED_MEMBERS = 200
ERROR_TYPES = 12
ERROR_TYPES_PER_MEMBER = 3
OTHER = "_OTHER"


class Source(Protocol):
    tally: Tally

    def snapshot(self) -> Snapshot: ...


class Series:
    """Kept alive by its breakers, so that totals never go backwards while one of them lives."""

    __slots__ = ("__weakref__", "_dead", "_labels", "_live", "_lock", "_retired", "fields", "room")

    def __init__(self, fields: Fields) -> None:
        self.fields = fields
        self.room = ERROR_TYPES
        self._live: dict[weakref.ref[Source], Tally] = {}
        self._dead: list[weakref.ref[Source]] = []
        self._labels: dict[object, Fields] = {}
        self._retired: Tally | None = None
        self._lock = threading.RLock()
        tell_of_forks(self)

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        self._retire_dead()
        self._retired = None

    def add(self, source: Source) -> None:
        with self._lock:
            self._retire_dead()
            self._live[weakref.ref(source, self._dead.append)] = source.tally

    def _retire_dead(self) -> None:
        while self._dead:
            self._retired = self._retired or Tally()
            self._retired.absorb(self._live.pop(self._dead.pop()))

    def snapshots(self) -> list[Snapshot]:
        return [source.snapshot() for ref in self._live.copy() if (source := ref())]

    def total(self) -> Tally:
        total = Tally()
        with self._lock:
            self._retire_dead()
            for tally in (*self._live.values(), self._retired):
                if tally is not None:
                    total.absorb(tally)
        return total

    def duration_labels(self, outcome: Outcome, error_type: str | None) -> Fields:
        if outcome is IGNORED:
            error_type = None
        key = outcome if error_type is None else (outcome, error_type)
        labels = self._labels.get(key)
        if labels is None:
            labels = {**self.fields, names.OUTCOME: outcome.value}
            if error_type is not None:
                if error_type != OTHER and self.room <= 0:
                    return self.duration_labels(outcome, OTHER)
                self.room -= 1
                labels[names.ERROR_TYPE] = error_type
            self._labels[key] = labels
        return labels
