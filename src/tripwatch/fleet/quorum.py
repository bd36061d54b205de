"""How much of a fleet must trip before the rest follows."""

from dataclasses import dataclass

from tripwatch.core import checks


@dataclass(frozen=True, slots=True, kw_only=True)
class Quorum:
    """How much of a fleet must trip before the circuit opens for all. All three must hold.

    Args:
        processes: The least number of processes.
        hosts: The least number of hosts, or every host that has the breaker if they are fewer.
        share: The least share, from 0 to 1, of the hosts that called it in the last minute.
    """

    processes: int = 2
    hosts: int = 2
    share: float = 0.25

    def __post_init__(self) -> None:
        checks.positive_int("processes", self.processes)
        checks.positive_int("hosts", self.hosts)
        checks.ratio("share", self.share, zero=True)
