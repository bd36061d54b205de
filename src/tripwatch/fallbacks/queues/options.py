"""The options that every queue takes."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self, TypedDict

from tripwatch.core import checks
from tripwatch.core.checks import Duration


class QueueOptions(TypedDict, total=False):
    max_size: int
    max_age: Duration
    max_failures: int
    retry_wait: Duration
    timeout: Duration
    clock: Callable[[], float]


@dataclass(frozen=True, slots=True)
class Options:
    max_size: int
    max_age: float
    max_failures: int
    retry_wait: float
    timeout: float
    clock: Callable[[], float]

    @classmethod
    def check(cls, given: QueueOptions) -> Self:
        known = QueueOptions.__annotations__
        if unknown := sorted(given.keys() - known.keys()):
            raise TypeError(f"a queue has no option {unknown[0]!r}; it has {', '.join(known)}")
        checks.function("clock", clock := given.get("clock", time.time))
        return cls(
            checks.count("max_size", given.get("max_size", 1_000_000)),
            checks.seconds("max_age", given.get("max_age", 86_400), endless=True),
            checks.count("max_failures", given.get("max_failures", 5)),
            checks.seconds("retry_wait", given.get("retry_wait", 10)),
            checks.seconds("timeout", given.get("timeout", 10)),
            clock,
        )
