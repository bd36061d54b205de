"""An operator's side of the fleet: reading its state, and giving orders."""

import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from tripwatch.control import overrides
from tripwatch.core import checks
from tripwatch.fleet.records import Record, write_override
from tripwatch.fleet.server import Server, as_text

_STATES = ("open", "half_open", "closed", "forced_open", "forced_closed")


class UnknownNameError(LookupError):
    pass


@dataclass(frozen=True, slots=True)
class Override:
    state: str
    by: str
    reason: str
    expires_in: float


@dataclass(frozen=True, slots=True)
class Circuit:
    """One row of `tripwatch status`, and one item of its JSON."""

    name: str
    state: str
    """The fleet's. Single processes may be open while it is closed."""
    reason: str | None
    next_probe_in: float | None
    trace_id: str | None
    override: Override | None
    processes: dict[str, int]
    """How many are in each state."""
    hosts: int
    hosts_not_closed: list[str]


def read_circuits(server: Server) -> list[Circuit]:
    records = server.ask().records or {}
    processes = _read_processes(server)
    now = time.monotonic()
    return [
        _circuit(name, records.get(name, Record()).at(now), processes.get(name, []), now)
        for name in sorted(records.keys() | processes.keys())
    ]


def give_order(
    server: Server, name: str, action: Any, duration: float | None, reason: str, by: str
) -> int:
    """Returns how many processes have the breaker."""
    circuits = {circuit.name: circuit for circuit in read_circuits(server)}
    # The hosts are remembered for a minute, which covers a restart of every process at once.
    if name not in circuits and not (
        name.isprintable() and server.client.exists(f"{server.prefix}hosts:{name}")
    ):
        raise UnknownNameError(_unknown(name, list(circuits), server.namespace))
    override = overrides.Override.new(action, duration, reason, by)
    server.ask(reports=[write_override(name, override, "order", time.monotonic())])
    return sum(circuits[name].processes.values()) if name in circuits else 0


def _unknown(name: str, known: list[str], namespace: str) -> str:
    near = [other for other in known if other.startswith(f"{name}/")][:3]
    by_folded = {other.casefold(): other for other in known}
    alike = get_close_matches(name[: checks.MAX_TEXT].casefold(), by_folded)
    if near := near or [by_folded[each] for each in alike]:
        fix = f"did you mean {' or '.join(map(repr, near))}?"
    elif known:
        fix = "`tripwatch status` lists them"
    else:
        fix = "no process has any there, so check --redis and --namespace"
    return f"there is no breaker {name!r:.220} in namespace {namespace!r}; {fix}"


def _read_processes(server: Server) -> dict[str, list[tuple[str, str]]]:
    """For each name, the host and the state of every process that has it."""
    # An error in place of a value is a key of the wrong type, which holds no process.
    with server.client.pipeline(transaction=False) as pipeline:
        pipeline.zrange(f"{server.prefix}processes", 0, -1)
        (ids,) = pipeline.execute(raise_on_error=False)
        ids = [as_text(each) for each in _or_nothing(ids)]
        for each in ids:
            pipeline.hgetall(f"{server.prefix}process:{each}")
        entries = pipeline.execute(raise_on_error=False)
    found = defaultdict(list)
    for process, entry in zip(ids, entries, strict=True):
        host = checks.printable(process.rpartition("/")[0])
        for name, state in _or_nothing(entry).items():
            if as_text(state) in _STATES:
                found[as_text(name)].append((host, as_text(state)))
    return found


def _or_nothing(reply: Any) -> Any:
    if not isinstance(reply, Exception):
        return reply
    if "WRONGTYPE" in str(reply):
        return {}
    raise reply


def _circuit(name: str, record: Record, processes: list[tuple[str, str]], now: float) -> Circuit:
    outage, order = record
    state, reason, next_probe_in, trace_id, override = "closed", None, None, None, None
    if order and order.action != "reset":
        state, reason = "open" if order.action == "open" else "closed", order.description
        override = Override(state, order.by, order.reason, round(order.expires - now, 3))
    elif outage and not outage.over:
        state, reason = "open" if now < outage.probe_at else "half_open", outage.reason
        next_probe_in = round(outage.probe_at - now, 3) if state == "open" else None
        trace_id = f"{outage.origin.trace_id:032x}" if outage.origin else None
    counts = Counter(each for _, each in processes)
    return Circuit(
        name=checks.printable(name),
        state=state,
        reason=reason,
        next_probe_in=next_probe_in,
        trace_id=trace_id,
        override=override,
        processes={each: counts[each] for each in _STATES if counts[each]},
        hosts=len({host for host, _ in processes}),
        hosts_not_closed=sorted({host for host, each in processes if "closed" not in each}),
    )
