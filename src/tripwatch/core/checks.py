"""Checks on settings. Each error names the option, the value and the fix."""

import inspect
import math
import sys
from collections.abc import Callable, Collection, Iterable
from datetime import timedelta
from difflib import get_close_matches
from typing import Any, TypeAlias

Duration: TypeAlias = float | timedelta

MAX_TEXT = 200
# Longer waits overflow the platform's timers, and are a mistake of units anyway.
MAX_SECONDS = 10 * 365 * 86_400


def number(option: str, value: object, wanted: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{option}={value!r} is not a number; give {wanted}")
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        raise ValueError(f"{option} is too large for a float; give {wanted}")
    return value


def seconds(option: str, value: object, *, endless: bool = False) -> float:
    wanted = "seconds above 0, such as 2.5, or a timedelta"
    length = value.total_seconds() if isinstance(value, timedelta) else value
    length = number(option, length, wanted)
    if not 0 < length <= (math.inf if endless else MAX_SECONDS):
        raise ValueError(f"{option}={value!r} is out of range; give {wanted}")
    return float(length)


def positive_int(option: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{option}={value!r} is not a whole number; give one of 1 or more")
    if abs(value) > sys.maxsize:
        raise ValueError(f"{option} is out of range; give a number from 1 to {sys.maxsize}")
    if value < 1:
        raise ValueError(f"{option}={value!r} is too small; give 1 or more")
    return value


def ratio(option: str, value: object, *, zero: bool = False) -> float:
    wanted = f"a ratio {'from 0' if zero else 'above 0 and up'} to 1"
    given = number(option, value, wanted)
    if 0 < given <= 1 or (zero and given == 0):
        return float(given)
    hint = f", such as {given / 100:g} for {given:g}%" if 1 < given <= 100 else ""
    raise ValueError(f"{option}={value!r} is out of range; give {wanted}{hint}")


def flag(option: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{option}={value!r} is not a bool; give True or False")
    return value


def sync_function(option: str, value: object) -> Callable[..., Any]:
    """Return `value` if it is a plain function, or raise a `TypeError` that names `option`."""
    if not callable(value):
        raise TypeError(f"{option}={value!r} cannot be called; give a function")
    if inspect.iscoroutinefunction(value):
        raise TypeError(f"{option}={value!r} would never be awaited; give a plain function")
    return value


def known_options(given: Iterable[str], known: Collection[str]) -> None:
    """Raise a `TypeError` for an option that is not known, with the nearest one that is."""
    for option in given:
        if option not in known:
            nearest = get_close_matches(option[:MAX_TEXT], known, n=1)
            fix = f"did you mean {nearest[0]}?" if nearest else f"give any of {', '.join(known)}"
            raise TypeError(f"there is no option {option[:MAX_TEXT]!r}; {fix}")


def name(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"name={value!r} is not a string; give one, as in CircuitBreaker('prices')")
    if len(value) > MAX_TEXT:
        raise ValueError(f"name={value[:40]!r}... is too long; give at most {MAX_TEXT} characters")
    if not value.strip() or not value.isprintable():
        raise ValueError(f"name={value!r} cannot be shown; give printable text on one line")
    return str.__str__(value)  # A member of a string enum would print as its own name.


def printable(text: str) -> str:
    """Outside text, cut short and with whatever could steer a log or a terminal escaped."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text[:MAX_TEXT])
