"""Keeping each instrument within the SDK's limit on series.

The SDK never frees a series, and past its limit it loses observed values. So each instrument
hands out its series by priority, and breakers that get none add up under the name `_OTHER`.
"""

from collections import Counter
from collections.abc import Callable
from enum import Enum, auto
from typing import TypeAlias

from tripwatch.core import checks
from tripwatch.telemetry import names
from tripwatch.telemetry.config import Fields

Labels: TypeAlias = tuple[tuple[str, str | bool | int | float], ...]

OTHER = "_OTHER"
SDK_LIMIT = 2_000
RESERVED_CIRCUITS = 200
"""How many circuits can still get their own series when they first have an incident."""
RESERVED_OUTSIDE_GROUPS = 25
"""How many breakers that are in no group get theirs, however many the groups have used."""
OVERFLOW_DIVISOR = 20
"""One series in so many is kept for the names that breakers share."""
VALUES_PER_NAME = 12
_OPEN_ENDED = (names.ERROR_TYPE, names.CAUSE)


class Priority(Enum):
    OVERFLOW = auto()
    """A member of a group whose keys keep changing."""
    ORDINARY = auto()
    INCIDENT = auto()
    """A circuit that has been open, throttled or forced."""


Recorders: TypeAlias = list[tuple[Callable[..., None], Fields]]
"""Each histogram's `record`, with the attributes to give it."""


class SeriesLabels:
    """Whose signals these are."""

    __slots__ = ("cache", "fields", "group", "priority")

    def __init__(
        self, fields: Fields, group: str | None = None, priority: Priority = Priority.ORDINARY
    ) -> None:
        self.fields, self.group, self.priority = fields, group, priority
        self.cache: dict[object, Recorders] = {}
        """How its calls are recorded, by outcome and error type."""

    def promote(self) -> None:
        if self.priority is not Priority.INCIDENT:
            self.priority, self.cache = Priority.INCIDENT, {}


class Series:
    """One series that the SDK has been given, and its value if it is a counter's."""

    __slots__ = ("fields", "total")

    def __init__(self, labels: Labels) -> None:
        self.fields: Fields = dict(labels)
        self.total: float = 0


class SeriesLimiter:
    """One instrument's series. `series_each` is how many one circuit needs in an incident."""

    limit = SDK_LIMIT

    def __init__(self, series_each: int) -> None:
        self.series: dict[Labels, Series] = {}
        self.is_full = False
        self._series_each = series_each
        self._left_outside_groups = RESERVED_OUTSIDE_GROUPS * series_each
        self._named = self._shared = 0
        self._values: Counter[Labels] = Counter()

    def choose(self, who: SeriesLabels, labels: Labels, optional: bool = False) -> Series | None:
        """The series for a point. An optional point, such as a zero, may get none."""
        own = tuple(who.fields.items())
        if known := self.series.get(own + labels):
            return known
        if who.group is None and self._left_outside_groups:
            self._left_outside_groups -= self._is_new(own, labels)
        elif self._named < self._room(who, optional):
            self._named += self._is_new(own, labels)
        else:
            return None if optional else self._share(who, labels)
        return self._add(own, labels)

    def _share(self, who: SeriesLabels, labels: Labels) -> Series:
        self.is_full |= who.priority is Priority.INCIDENT
        name = f"{who.group}/{OTHER}" if who.group else OTHER
        shared = tuple({**who.fields, names.NAME: name}.items())
        if self._is_new(shared, labels):
            self._shared += 1
            if self._shared > self.limit // OVERFLOW_DIVISOR // 2:
                shared = ((names.NAME, OTHER),)
        return self._add(shared, labels)

    def _room(self, who: SeriesLabels, optional: bool) -> int:
        """How many series may have been named, for this breaker to get one more."""
        named = (
            self.limit
            - self.limit // OVERFLOW_DIVISOR
            - RESERVED_OUTSIDE_GROUPS * self._series_each
        )
        limit_if_healthy = named - RESERVED_CIRCUITS * self._series_each
        if who.priority is Priority.INCIDENT and not optional:
            return named
        if who.priority is Priority.OVERFLOW:
            return 0
        return limit_if_healthy * 2 // 3 if optional or who.group else limit_if_healthy

    def _key(self, name: Labels, labels: Labels) -> Labels:
        """Past a few error types or causes for one name, all others are `_OTHER`."""
        if name + labels in self.series or self._values[name] < VALUES_PER_NAME:
            return name + labels
        return name + tuple((key, OTHER if key in _OPEN_ENDED else v) for key, v in labels)

    def _is_new(self, name: Labels, labels: Labels) -> bool:
        return self._key(name, labels) not in self.series

    def _add(self, name: Labels, labels: Labels) -> Series:
        if (key := self._key(name, labels)) not in self.series:
            self.series[key] = Series(key)
            if any(label in _OPEN_ENDED for label, _ in labels):
                self._values[name] += 1
        return self.series[key]


def set_series_limit(limit: int) -> None:
    """Say how many series the SDK keeps for each of tripwatch's instruments.

    Call it if you have raised the SDK's cardinality limit from 2,000, so that more breakers get
    series of their own. Ten for each breaker is enough.
    """
    if checks.positive_int("limit", limit) < SDK_LIMIT:
        raise ValueError(f"limit={limit} is below the SDK's default; give {SDK_LIMIT} or more")
    SeriesLimiter.limit = limit
