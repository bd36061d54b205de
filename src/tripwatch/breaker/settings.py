"""The options of a breaker that can change while it runs, and their checked form."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, TypeAlias, TypedDict

from tripwatch.breaker.classify import ErrorFilter, ErrorTest, as_test
from tripwatch.core import checks
from tripwatch.core.backoff import Backoff
from tripwatch.core.checks import Duration
from tripwatch.core.policy import Policy
from tripwatch.core.rules import Adaptive, TripRule
from tripwatch.core.states import StateChange

DEFAULT_TRIP = Adaptive()

Check: TypeAlias = Callable[[str, Any], object]


@dataclass(frozen=True, slots=True)
class Settings(Policy):
    failure_on: ErrorTest
    ignore: ErrorTest
    failure_if: Callable[[Any], object] | None
    timeout: float | None
    max_concurrent: int | None
    on_state_change: Callable[[StateChange], object] | None
    is_plain: bool
    """It has neither `timeout` nor `failure_if`."""


def _trip(option: str, value: object) -> TripRule:
    if not isinstance(value, TripRule):
        raise TypeError(f"{option}={value!r} is not a trip rule; give one such as NetFailures(8)")
    return value


def _open_for(option: str, value: object) -> Backoff | float:
    return value if isinstance(value, Backoff) else checks.seconds(option, value)


def _optional(check: Check) -> Check:
    return lambda option, value: None if value is None else check(option, value)


class Changeable(TypedDict, total=False):
    """The options that `reconfigure` takes, each with its check. `CircuitBreaker` explains them."""

    trip: Annotated[TripRule, _trip]
    open_for: Annotated[Backoff | Duration | None, _optional(_open_for)]
    probes: Annotated[int | None, _optional(checks.positive_int)]
    probe_timeout: Annotated[Duration, partial(checks.seconds, endless=True)]
    failure_on: Annotated[ErrorFilter, as_test]
    ignore: Annotated[ErrorFilter, as_test]
    failure_if: Annotated[Callable[[Any], object] | None, _optional(checks.sync_function)]
    slow_after: Annotated[Duration | None, _optional(checks.seconds)]
    timeout: Annotated[Duration | None, _optional(checks.seconds)]
    max_concurrent: Annotated[int | None, _optional(checks.positive_int)]
    ramp_up: Annotated[Duration | None, _optional(checks.seconds)]
    shadow: Annotated[bool, checks.flag]
    on_state_change: Annotated[
        Callable[[StateChange], object] | None, _optional(checks.sync_function)
    ]


CHECKS: dict[str, Check] = {
    option: hint.__metadata__[0] for option, hint in Changeable.__annotations__.items()
}


def check_settings(options: Mapping[str, Any], base: Settings | None = None) -> Settings:
    """`base` with `options` checked and laid over it."""
    for option in options.keys() & {"telemetry", "store", "clock"}:
        raise TypeError(f"{option} is fixed at construction; make a new breaker to change it")
    checks.known_options(options, CHECKS)
    values: dict[str, Any] = {option: getattr(base, option) for option in CHECKS} if base else {}
    values |= {option: CHECKS[option](option, value) for option, value in options.items()}
    is_plain = values["timeout"] is None and values["failure_if"] is None
    settings = Settings(**values, is_plain=is_plain)
    if settings.slow_after and settings.timeout and settings.slow_after >= settings.timeout:
        raise ValueError(
            f"slow_after={settings.slow_after:g} is not below timeout={settings.timeout:g}, so no "
            "call would be slow; lower slow_after or leave it out"
        )
    return settings
