"""Answering with a fixed value."""

from contextlib import suppress
from copy import deepcopy
from typing import Any

from tripwatch.fallbacks.attempt import Attempt
from tripwatch.fallbacks.handler import Handler, T_co


class Default(Handler[T_co]):
    """Answers with `value`. Each caller gets its own copy of a list, a dict or the like."""

    def __init__(self, value: T_co) -> None:
        self._value, self._copies = value, False
        # A sentinel or a client is not equal to its copy, if it has one, and is shared.
        with suppress(Exception):
            copy = deepcopy(value)
            if copy is not value and copy == value:
                self._value, self._copies = copy, True

    async def answer(self, attempt: Attempt, error: Exception, notes: dict[str, Any]) -> T_co:
        return deepcopy(self._value) if self._copies else self._value
