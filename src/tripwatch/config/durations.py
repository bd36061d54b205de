"""Durations as people write them: "500ms", "2s", "10m", "1h30m"."""

import re

from tripwatch.core import checks

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400}
_NUMBER = r"[0-9]{1,12}(?:\.[0-9]{1,12})?|\.[0-9]{1,12}"
_PART = rf"({_NUMBER})\s*(ms|s|m|h|d)\s*"
_WANTED = 'seconds above 0, or a number with ms, s, m, h or d, such as "500ms" or "10m"'


def read_duration(option: str, value: object) -> float:
    seconds = value
    if isinstance(value, str) and re.fullmatch(_NUMBER, value):
        seconds = float(value)
    elif isinstance(value, str) and re.fullmatch(rf"\s*(?:{_PART}){{1,5}}", value):
        parts = re.findall(_PART, value)
        seconds = round(sum(float(number) * _UNITS[unit] for number, unit in parts), 9)
    try:
        return checks.seconds(option, seconds)
    except (TypeError, ValueError):
        raise ValueError(f"{option}={value!r:.80} is not a duration; give {_WANTED}") from None


def write_duration(seconds: float) -> str:
    """In the largest unit that keeps it whole."""
    for unit, length in reversed(_UNITS.items()):
        count = round(seconds / length, 9)
        if count >= 1 and count.is_integer() and (unit != "ms" or seconds < 1):
            return f"{count:.0f}{unit}"
    return f"{seconds:.9f}".rstrip("0") + "s"
