"""A service as its commands reach it through Redis."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from redis import exceptions

from tripwatch.control.overrides import Override
from tripwatch.control.reports import HEALTHY, STATES, CircuitReport
from tripwatch.control.service import CircuitStatus, Service, ServiceError, summarise
from tripwatch.core.checks import printable
from tripwatch.fleet.client import FleetClient, as_text
from tripwatch.fleet.heartbeat import DETAILS
from tripwatch.fleet.hosts import read_process_id
from tripwatch.fleet.records import Record, SharedOutage, decode, write_override


class FleetService(Service):
    kind = "namespace"
    where_to_look = "--redis and --namespace"

    def __init__(self, url: str, namespace: str) -> None:
        self.client = FleetClient(url, namespace)
        self.name = namespace

    def circuits(self) -> list[CircuitStatus]:
        with self._explaining_errors():
            records = self.client.ask().records or {}
            processes = self._read_processes()
        now, circuits = time.monotonic(), []
        for name in sorted(records.keys() | processes.keys()):
            outage, override = records.get(name, Record()).at(now)
            circuits.append(summarise(name, processes[name], override, _shared(outage, now)))
        return circuits

    def close(self) -> None:
        self.client.disconnect()

    def _may_have(self, name: str) -> bool:
        # The hosts are remembered for a minute, which covers a restart of every process at once.
        with self._explaining_errors():
            return bool(self.client.redis.exists(f"{self.client.prefix}hosts:{name}"))

    def _send(self, name: str, override: Override) -> None:
        with self._explaining_errors():
            self.client.ask(reports=[write_override(name, override, "order", time.monotonic())])

    def _read_processes(self) -> defaultdict[str, list[tuple[str, str, CircuitReport]]]:
        with self.client.redis.pipeline(transaction=False) as pipeline:
            pipeline.zrange(f"{self.client.prefix}processes", 0, -1)
            (ids,) = pipeline.execute(raise_on_error=False)
            ids = [as_text(each) for each in _or_nothing(ids)]
            for each in ids:
                pipeline.hgetall(f"{self.client.prefix}process:{each}")
            entries = pipeline.execute(raise_on_error=False)
        found = defaultdict(list)
        for process, entry in zip(ids, entries, strict=True):
            place = read_process_id(process)
            fields = {as_text(key): as_text(value) for key, value in _or_nothing(entry).items()}
            for name, state in fields.items():
                if state in STATES:
                    found[name].append((*place, _report(state, fields.get(DETAILS + name))))
        return found

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except exceptions.RedisError as error:
            if isinstance(error, exceptions.AuthenticationError):
                fix = "check the user and the password in the URL"
            elif isinstance(error, exceptions.ConnectionError | exceptions.TimeoutError):
                fix = "check the URL, and that the server is up"
            else:
                fix = "it must be a primary with free memory, and allow scripts and publishing"
            # Redis's own words are left out, since they can quote a password.
            problem = f"Redis at {printable(self.client.address)} cannot be used"
            raise ServiceError(f"{problem} ({type(error).__name__}); {fix}") from None


def _or_nothing(reply: Any) -> Any:
    """A key of the wrong type is garbage, and holds no process."""
    if not isinstance(reply, Exception):
        return reply
    if "WRONGTYPE" in str(reply):
        return {}
    raise reply


def _report(state: str, details: str | None) -> CircuitReport:
    if details:
        with suppress(ValueError):
            return replace(decode(details, CircuitReport), state=state)
    return CircuitReport(state)


def _shared(outage: SharedOutage | None, now: float) -> CircuitReport:
    if outage is None or outage.over:
        return HEALTHY
    return CircuitReport(
        state="open" if now < outage.probe_at else "half_open",
        reason=outage.reason,
        retry_after=outage.probe_at - now,
        trace_id=f"{outage.origin.trace_id:032x}" if outage.origin else None,
    )
