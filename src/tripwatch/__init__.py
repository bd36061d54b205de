"""An observability-first circuit breaker."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tripwatch.breaker.circuit import CircuitBreaker, breakers
from tripwatch.breaker.classify import find_rejection
from tripwatch.breaker.errors import (
    CallTimeoutError,
    CircuitOpenError,
    ConcurrencyLimitError,
    RejectedError,
)
from tripwatch.breaker.group import BreakerGroup
from tripwatch.breaker.permit import Permit
from tripwatch.core.backoff import Backoff
from tripwatch.core.counters import Counts
from tripwatch.core.rules import (
    Adaptive,
    ConsecutiveFailures,
    FailureCount,
    FailureRate,
    NetFailures,
    TripRule,
    When,
)
from tripwatch.core.states import Mode, Outcome, Snapshot, State, StateChange
from tripwatch.telemetry.config import Telemetry

if TYPE_CHECKING:
    from tripwatch.auto import instrument, uninstrument
    from tripwatch.config import load
    from tripwatch.control.agent import enable_control
    from tripwatch.export.setup import setup_telemetry
    from tripwatch.fallbacks import fallback

__all__ = [
    "Adaptive",
    "Backoff",
    "BreakerGroup",
    "CallTimeoutError",
    "CircuitBreaker",
    "CircuitOpenError",
    "ConcurrencyLimitError",
    "ConsecutiveFailures",
    "Counts",
    "FailureCount",
    "FailureRate",
    "Mode",
    "NetFailures",
    "Outcome",
    "Permit",
    "RejectedError",
    "Snapshot",
    "State",
    "StateChange",
    "Telemetry",
    "TripRule",
    "When",
    "breakers",
    "enable_control",
    "fallback",
    "find_rejection",
    "instrument",
    "load",
    "setup_telemetry",
    "uninstrument",
]

# Loaded on first use, to keep `import tripwatch` quick and free of the SDK.
_LAZY = {
    "enable_control": "control.agent",
    "fallback": "fallbacks",
    "instrument": "auto",
    "load": "config",
    "setup_telemetry": "export.setup",
    "uninstrument": "auto",
}

if not TYPE_CHECKING:  # Type checkers would accept any misspelt name.

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
