"""The settings that the state machine follows."""

from dataclasses import dataclass

from tripwatch.core.backoff import Backoff
from tripwatch.core.rules import TripRule


@dataclass(frozen=True, slots=True)
class Policy:
    trip: TripRule
    open_for: Backoff | float | None
    """None is the wait that follows the traffic."""
    probes: int | None
    """None is two, which under the default wait are sent one at a time."""
    probe_timeout: float
    slow_after: float | None
    ramp_up: float | None
    shadow: bool

    @property
    def probes_to_pass(self) -> int:
        return self.probes or 2

    @property
    def probes_take_turns(self) -> bool:
        return self.probes is None and self.open_for is None
