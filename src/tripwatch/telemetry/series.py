"""Adding up the breakers that report under one name."""

import weakref
from collections.abc import Callable
from typing import Protocol

from tripwatch._fork import ForkSafeLock
from tripwatch.core.states import IGNORED, Outcome, Snapshot
from tripwatch.core.totals import Totals
from tripwatch.telemetry import names
from tripwatch.telemetry.config import Fields

ERROR_TYPES = 12
OTHER = "_OTHER"

registry = ForkSafeLock()
"""Guards which series exist, and who belongs to them."""


class Source(Protocol):
    totals: Totals

    def observe(self) -> Snapshot: ...


class Series:
    """Kept alive by its breakers, so that totals never go backwards while one of them lives."""

    __slots__ = ("__weakref__", "_labels", "_members", "_prune_at", "fields", "room")

    def __init__(self, fields: Fields) -> None:
        self.fields = fields
        self.room = ERROR_TYPES
        self._members: list[tuple[Callable[[], Source | None], Totals]] = []
        self._prune_at = 8
        self._labels: dict[object, Fields] = {}

    def add(self, source: Source) -> None:
        with registry.value:
            if len(self._members) >= self._prune_at:
                self._prune(keep_totals=True)
            self._members.append((weakref.ref(source), source.totals))

    def after_fork(self) -> None:
        self._prune(keep_totals=False)

    def _prune(self, *, keep_totals: bool) -> None:
        """Fold the breakers that have died into one `Totals`."""
        retired, living = Totals(), []
        for source, totals in self._members:
            if source() is not None:
                living.append((source, totals))
            elif keep_totals:
                retired.absorb(totals)
        self._members = [(lambda: None, retired), *living]
        self._prune_at = 2 * len(living) + 8

    def snapshots(self) -> list[Snapshot]:
        return [source.observe() for ref, _ in self._members if (source := ref())]

    def total(self) -> Totals:
        total = Totals()
        for _, totals in self._members:
            total.absorb(totals)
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
