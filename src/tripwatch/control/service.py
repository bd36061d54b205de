"""An operator's side: the circuits of all a service's processes, however they are reached."""

import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import ClassVar

from tripwatch.control.overrides import Override
from tripwatch.control.reports import HEALTHY, STATES, CircuitReport
from tripwatch.core.checks import MAX_TEXT, printable

URL_VARIABLE = "TRIPWATCH_REDIS_URL"


class ServiceError(Exception):
    """A command cannot be carried out. The message says why, and what to do."""


@dataclass(frozen=True, slots=True)
class OverrideStatus:
    state: str
    by: str
    reason: str
    expires_in: float


@dataclass(frozen=True, slots=True)
class CircuitStatus:
    """One row of `tripwatch status`, and one item of its JSON. docs/commands.md has the fields."""

    name: str
    state: str
    reason: str | None
    cause: str | None
    since: float | None
    rejected: int
    would_reject: int
    shadow: bool
    admitted_share: float | None
    next_probe_in: float | None
    trace_id: str | None
    override: OverrideStatus | None
    processes: dict[str, int]
    hosts: int
    hosts_not_closed: list[str]


class Service(ABC):
    kind: ClassVar[str]
    """What `name` is to the operator: a service or a namespace."""
    where_to_look: ClassVar[str]
    name: str
    unanswered: Sequence[int] = ()
    """The ids of the living processes that did not answer the last request."""

    @abstractmethod
    def circuits(self) -> list[CircuitStatus]: ...

    @abstractmethod
    def _may_have(self, name: str) -> bool:
        """Whether a process that is not reporting now could have this breaker."""

    @abstractmethod
    def _send(self, name: str, override: Override) -> None: ...

    def close(self) -> None:  # noqa: B027
        """Let go of any connection."""

    def override(self, name: str, override: Override) -> CircuitStatus | None:
        """Returns the circuit as it was before, or None if no process reports it."""
        circuits = {circuit.name: circuit for circuit in self.circuits()}
        if name not in circuits and not (name.isprintable() and self._may_have(name)):
            raise ServiceError(self._explain_unknown(name, list(circuits)))
        self._send(name, override)
        return circuits.get(name)

    def _explain_unknown(self, name: str, known: list[str]) -> str:
        near = [other for other in known if other.startswith(f"{name}/")][:3]
        by_folded = {other.casefold(): other for other in known}
        alike = get_close_matches(name[:MAX_TEXT].casefold(), by_folded)
        if near := near or [by_folded[each] for each in alike]:
            fix = f"did you mean {' or '.join(map(repr, near))}?"
        elif known:
            fix = "`tripwatch status` lists them"
        else:
            fix = f"no process has any there, so check {self.where_to_look}"
        return f"there is no breaker {name!r:.220} in {self.kind} {self.name!r}; {fix}"


def summarise(
    name: str,
    processes: list[tuple[str, str, CircuitReport]],
    override: Override | None,
    shared: CircuitReport | None = None,
) -> CircuitStatus:
    """Takes each process's host, host name and report. `shared` is the fleet's circuit, if any."""
    reports = [report for *_, report in processes]
    worst = max(reports, key=lambda report: report.urgency, default=HEALTHY)
    shared = shared or worst
    state, reason, forced = shared.state, shared.reason or worst.reason, None
    next_probe_in = shared.retry_after if state == "open" else None
    if override and override.action != "reset":
        state, reason, next_probe_in = override.state.value, override.description, None
        expires_in = round(override.expires - time.monotonic(), 3)
        forced = OverrideStatus(state, override.by, override.reason, expires_in)
    counts = Counter(report.state for report in reports)
    return CircuitStatus(
        name=printable(name),
        state=state.removeprefix("forced_"),
        reason=_text(reason),
        cause=_text(worst.cause),
        since=min((report.since for report in reports if report.since), default=None),
        rejected=sum(report.rejected for report in reports if not report.shadow),
        would_reject=sum(report.rejected for report in reports if report.shadow),
        shadow=worst.shadow,
        admitted_share=min(
            (each.admitted_share for each in reports if each.admitted_share is not None),
            default=None,
        ),
        next_probe_in=next_probe_in and round(next_probe_in, 3),
        trace_id=_text(shared.trace_id or worst.trace_id),
        override=forced,
        processes={each: counts[each] for each in STATES if counts[each]},
        hosts=len({host for host, *_ in processes}),
        hosts_not_closed=sorted(
            {host for _, host, each in processes if "closed" not in each.state}
        ),
    )


def _text(text: str | None) -> str | None:
    """`printable` also shortens, which would cut off an override's author."""
    return text if text is None or text.isprintable() else printable(text)
