"""How many must see a trip for themselves before it spreads."""

from dataclasses import dataclass

from tripwatch.core import checks


@dataclass(frozen=True, slots=True, kw_only=True)
class Quorum:
    """All three must hold."""

    processes: int = 2
    hosts: int = 2
    """Or every host that runs the breaker, where there are fewer."""
    share: float = 0.25
    """Of the hosts with recent calls."""

    def __post_init__(self) -> None:
        checks.count("processes", self.processes)
        checks.count("hosts", self.hosts)
        checks.share("share", self.share, zero=True)
