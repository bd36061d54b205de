"""The settings that the state machine follows."""

from dataclasses import dataclass

from tripwatch.core.backoff import Backoff
from tripwatch.core.rules import TripRule


@dataclass(frozen=True, slots=True)
class Policy:
    trip: TripRule
    open_for: Backoff | float
    probes: int
    probe_timeout: float
    slow_after: float | None
    ramp_up: float | None
    shadow: bool
