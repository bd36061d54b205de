"""What happens to the server, and when."""

from enum import Enum, auto
from typing import NamedTuple


class Health(Enum):
    HEALTHY = auto()
    FAILING = auto()
    SLOW = auto()
    OVERLOADED = auto()
    FLAKY = auto()


class Act(NamedTuple):
    name: str
    health: Health
    start: float
    """In seconds, when the whole takes `USUAL_DURATION`."""
    story: str


USUAL_DURATION = 32.0

ACTS = (
    Act("healthy", Health.HEALTHY, 0, "Every call goes through."),
    Act("failing", Health.FAILING, 2, "Errors open the circuits; prices come from the cache."),
    Act("recovered", Health.HEALTHY, 6, "Probes pass, and the circuits close."),
    Act("slow", Health.SLOW, 9, "No errors, but overdue calls open the circuits too."),
    Act("recovered", Health.HEALTHY, 13, "Probes pass, and the circuits close again."),
    Act("overloaded", Health.OVERLOADED, 17, "The circuits stay closed, and throttle."),
    Act("recovered", Health.HEALTHY, 22, "Throttling stops by itself."),
    Act("flaky", Health.FLAKY, 28.5, "One call in three fails, and nothing trips."),
)


def act_at(share: float) -> Act:
    """The act that is on when this share of the time has passed."""
    return next(act for act in reversed(ACTS) if act.start <= share * USUAL_DURATION)
