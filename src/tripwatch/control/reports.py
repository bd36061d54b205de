"""What one process says of its circuits, through Redis or its socket."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

from tripwatch.breaker.sharing import SharedCircuit
from tripwatch.core.states import Mode, Snapshot

STATES = ("open", "half_open", "closed", "forced_open", "forced_closed")
_BY_URGENCY = ("closed", "forced_closed", "half_open", "forced_open", "open")


@dataclass(frozen=True, slots=True)
class CircuitReport:
    """One circuit in one process. The fields mean what those of a `Snapshot` do."""

    state: str = "closed"
    """One of `STATES`."""
    shadow: bool = False
    reason: str | None = None
    cause: str | None = None
    since: float | None = None
    rejected: int = 0
    trace_id: str | None = None
    admitted_share: float | None = None
    """Only while a closed circuit is throttled or ramping up."""
    retry_after: float | None = None

    @property
    def urgency(self) -> tuple[object, ...]:
        """Orders reports by how much they matter. Of two alike, the earlier trouble comes first."""
        is_troubled = "closed" not in self.state or self.admitted_share is not None
        return (
            is_troubled and not self.shadow,
            is_troubled,
            _BY_URGENCY.index(self.state),
            -(self.since or float("inf")),
            not self.shadow,
        )

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        """A process of a later release may send more fields."""
        return cls(**{field: fields[field] for field in fields.keys() & cls.__slots__})

    def as_json(self) -> dict[str, Any]:
        """Only what differs from a healthy circuit's, so most reports are empty."""
        return {
            field: value
            for field in self.__slots__
            if (value := getattr(self, field)) != getattr(HEALTHY, field)
        }


HEALTHY = CircuitReport()


def report_on(snapshots: Iterable[tuple[SharedCircuit, Snapshot]]) -> dict[str, CircuitReport]:
    """Breakers of one name count as one."""
    reports: dict[str, CircuitReport] = {}
    for circuit, snapshot in snapshots:
        report = _report(snapshot, circuit.is_shadow)
        if other := reports.get(snapshot.name):
            worse = max(report, other, key=lambda each: each.urgency)
            report = replace(worse, rejected=report.rejected + other.rejected)
        reports[snapshot.name] = report
    return reports


def _report(snapshot: Snapshot, shadow: bool) -> CircuitReport:
    share = 1.0 if snapshot.admitted_share is None else snapshot.admitted_share
    is_closed = snapshot.state == "closed" and snapshot.mode is not Mode.FORCED
    is_limited = is_closed and (share < 1 or snapshot.reason is not None)
    if is_closed and not (is_limited or shadow):
        return HEALTHY
    return CircuitReport(
        state=f"{'forced_' * (snapshot.mode is Mode.FORCED)}{snapshot.state}",
        shadow=shadow,
        reason=snapshot.reason,
        cause=snapshot.cause,
        since=snapshot.since,
        rejected=snapshot.rejected,
        trace_id=snapshot.trace_id,
        admitted_share=round(share, 3) if is_limited else None,
        retry_after=snapshot.retry_after,
    )
