"""A breaker's options: their defaults, and their checked form."""

from collections.abc import Callable
from dataclasses import dataclass
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any, Protocol, TypedDict, runtime_checkable

from tripwatch.breaker.classify import ErrorFilter, ErrorTest, as_test
from tripwatch.core import checks
from tripwatch.core.backoff import Backoff
from tripwatch.core.checks import Duration
from tripwatch.core.policy import Policy
from tripwatch.core.rules import NetFailures, TripRule
from tripwatch.core.states import StateChange
from tripwatch.telemetry.config import Telemetry

if TYPE_CHECKING:
    from tripwatch.breaker.engine import Engine

DEFAULT_TRIP = NetFailures(8)
DEFAULT_OPEN_FOR = Backoff(0.1, factor=1.15, limit=1.6, jitter=0.2, stretch_to=5)
DEFAULT_TELEMETRY = Telemetry()


@runtime_checkable
class Store(Protocol):
    def attach(self, engine: "Engine") -> None:
        """Share this breaker's state from now on, without keeping it alive."""


class Changeable(TypedDict, total=False):
    """The options that `reconfigure` takes."""

    trip: TripRule
    open_for: Backoff | Duration
    probes: int
    probe_timeout: Duration
    failure_on: ErrorFilter
    ignore: ErrorFilter
    failure_if: Callable[[Any], object] | None
    slow_after: Duration | None
    timeout: Duration | None
    max_concurrent: int | None
    ramp_up: Duration | None
    shadow: bool
    on_state_change: Callable[[StateChange], object] | None


class Options(Changeable, total=False):
    telemetry: Telemetry | None
    store: Store | None
    clock: Callable[[], float]


@dataclass(frozen=True, slots=True)
class Settings(Policy):
    failure_on: ErrorTest
    ignore: ErrorTest
    failure_if: Callable[[Any], object] | None
    timeout: float | None
    max_concurrent: int | None
    on_state_change: Callable[[StateChange], object] | None


def _trip(option: str, value: object) -> TripRule:
    if not isinstance(value, TripRule):
        raise TypeError(f"{option}={value!r} is not a trip rule; give one such as NetFailures(8)")
    return value


def _open_for(option: str, value: object) -> Backoff | float:
    return value if isinstance(value, Backoff) else checks.seconds(option, value)


def _function(option: str, value: object) -> object:
    checks.function(option, value)
    return value


def _optional(check: Callable[[str, Any], object]) -> Callable[[str, Any], object]:
    return lambda option, value: None if value is None else check(option, value)


_CHECKS: dict[str, Callable[[str, Any], object]] = {
    "trip": _trip,
    "open_for": _open_for,
    "probes": checks.count,
    "probe_timeout": lambda option, value: checks.seconds(option, value, endless=True),
    "failure_on": as_test,
    "ignore": as_test,
    "failure_if": _optional(_function),
    "slow_after": _optional(checks.seconds),
    "timeout": _optional(checks.seconds),
    "max_concurrent": _optional(checks.count),
    "ramp_up": _optional(checks.seconds),
    "shadow": checks.flag,
    "on_state_change": _optional(_function),
}


def check_settings(base: Settings | None, options: Changeable) -> Settings:
    """`base` with `options` checked and laid over it."""
    values: dict[str, Any] = {option: getattr(base, option) for option in _CHECKS} if base else {}
    for option, value in options.items():
        if option not in _CHECKS:
            raise TypeError(_not_changeable(option))
        values[option] = _CHECKS[option](option, value)
    settings = Settings(**values)
    if settings.slow_after and settings.timeout and settings.slow_after >= settings.timeout:
        raise ValueError(
            f"slow_after={settings.slow_after:g} is not below timeout={settings.timeout:g}, so no "
            "call would be slow; lower slow_after or leave it out"
        )
    return settings


def _not_changeable(option: str) -> str:
    if option in Options.__annotations__:
        return f"{option} is fixed at construction; make a new breaker to change it"
    nearest = get_close_matches(option, _CHECKS, n=1)
    fix = f"did you mean {nearest[0]}?" if nearest else f"give any of {', '.join(_CHECKS)}"
    return f"there is no option {option!r}; {fix}"


def check_fixtures(telemetry: object, store: object, clock: Callable[[], float]) -> None:
    if not isinstance(telemetry, Telemetry | None):
        raise TypeError(f"telemetry={telemetry!r} is not a Telemetry; give one, or None for none")
    if store is not None and not isinstance(store, Store):
        # Only the type is shown: a URL given by mistake may hold a password.
        raise TypeError(f"store is a {type(store).__name__}; give a tripwatch.fleet.RedisStore")
    checks.function("clock", clock)
    checks.number("clock()", clock(), "a clock that returns seconds, as time.monotonic does")
