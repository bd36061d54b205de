"""Spans, metrics and logs for every call and every state change."""

from typing import TYPE_CHECKING, Any

from tripwatch.telemetry.config import Telemetry
from tripwatch.telemetry.limiter import set_series_limit

if TYPE_CHECKING:
    from tripwatch.telemetry.sampling import KeepStateChanges

__all__ = ["KeepStateChanges", "Telemetry", "set_series_limit"]


def __getattr__(name: str) -> Any:
    if name != "KeepStateChanges":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # It needs the SDK, which `import tripwatch` does not load.
    from tripwatch.telemetry.sampling import KeepStateChanges

    return KeepStateChanges
