"""Bounding the series of a group whose keys keep changing."""

from tripwatch.telemetry.config import Fields
from tripwatch.telemetry.metrics import Meters
from tripwatch.telemetry.series import OTHER, Series, registry

# The SDK keeps 2,000 attribute sets an instrument for good, and a name takes about 6.
NAMED_MEMBERS_PER_GROUP = 100
NAMED_MEMBERS = 200
ERROR_TYPES_PER_MEMBER = 3


class SeriesLimiter:
    """Gives a group's first keys a series each, and all later ones a single series to share."""

    def __init__(self, group: str) -> None:
        self._group = group
        self._series: dict[str, Series] = {}

    def series_for(self, meters: Meters, name: str, attributes: Fields | None) -> Series:
        with registry.value:
            if name not in self._series and (
                len(self._series) >= NAMED_MEMBERS_PER_GROUP
                or len(meters.named_members) >= NAMED_MEMBERS
            ):
                name = f"{self._group}/{OTHER}"
            if name not in self._series:
                series = self._series[name] = meters.series_for(name, attributes)
                series.room = min(series.room, ERROR_TYPES_PER_MEMBER)
                meters.named_members.add(series)
            return self._series[name]
