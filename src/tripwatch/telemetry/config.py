"""Where a breaker's signals go."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from types import MappingProxyType
from typing import Any, TypeAlias

from opentelemetry.metrics import MeterProvider
from opentelemetry.trace import TracerProvider

from tripwatch.core import checks
from tripwatch.telemetry import names

Fields: TypeAlias = Mapping[str, str | bool | int | float]

# The keys that tripwatch sets itself, and the one that structlog does.
_TAKEN = {"event"} | {value for key, value in vars(names).items() if key.isupper()}


@dataclass(frozen=True, slots=True)
class Telemetry:
    """Where a breaker's signals go, and which of them it emits.

    Args:
        tracer_provider: Where spans go. None is the global provider, even if it is set later.
        meter_provider: The same, for metrics.
        logger: A structlog logger, or one from the standard library. None follows structlog's
            configuration, and uses the standard library's `tripwatch` logger until there is one.
        spans: Whether to emit spans.
        durations: Whether to record the histogram, the only metric that costs time on each call.
        error_messages: Whether to put exception messages, which may hold private data, in spans
            and logs.
        attributes: Added to every signal.
    """

    tracer_provider: TracerProvider | None = None
    meter_provider: MeterProvider | None = None
    logger: Any = None
    spans: bool = True
    durations: bool = True
    error_messages: bool = False
    attributes: Fields | None = field(default=None, hash=False)

    def __post_init__(self) -> None:
        for option in ("spans", "durations", "error_messages"):
            checks.flag(option, getattr(self, option))
        for option, method in (
            ("tracer_provider", "get_tracer"),
            ("meter_provider", "get_meter"),
            ("logger", "info"),
        ):
            value = getattr(self, option)
            if value is not None and not hasattr(value, method):
                raise TypeError(f"{option}={value!r} has no {method}(); give one that has, or None")
        if self.attributes is not None:
            object.__setattr__(self, "attributes", _checked(self.attributes))

    def __reduce__(self) -> tuple[Any, ...]:
        # A mapping proxy cannot be pickled.
        *others, attributes = (getattr(self, each.name) for each in fields(self))
        return type(self), (*others, dict(attributes) if attributes else None)


def _checked(attributes: Fields) -> Fields:
    if not isinstance(attributes, Mapping):
        raise TypeError(f"attributes={attributes!r} is not a mapping; give a dict")
    for key, value in attributes.items():
        if not isinstance(key, str) or not isinstance(value, str | int | float):
            raise TypeError(
                f"attributes has {key!r}: {value!r}; give string keys, and strings, numbers or "
                "bools as values"
            )
        if key in _TAKEN:
            raise ValueError(f"attributes has {key!r}, which tripwatch sets itself; rename it")
    return MappingProxyType(dict(attributes))
