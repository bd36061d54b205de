"""The options that every queue takes."""

import time
from collections.abc import Callable
from typing import TypedDict

from tripwatch.core import checks
from tripwatch.core.checks import Duration


class QueueOptions(TypedDict, total=False):
    max_size: int
    max_age: Duration
    max_failures: int
    retry_wait: Duration
    timeout: Duration
    clock: Callable[[], float]


class QueueSettings:
    """`QueueOptions`, checked and with their defaults."""

    def __init__(self, given: QueueOptions) -> None:
        known = QueueOptions.__annotations__
        if unknown := sorted(given.keys() - known.keys()):
            raise TypeError(f"a queue has no option {unknown[0]!r}; it has {', '.join(known)}")
        self.max_size = checks.positive_int("max_size", given.get("max_size", 1_000_000))
        self.max_age = checks.seconds("max_age", given.get("max_age", 86_400), endless=True)
        self.max_failures = checks.positive_int("max_failures", given.get("max_failures", 5))
        self.retry_wait = checks.seconds("retry_wait", given.get("retry_wait", 10))
        self.timeout = checks.seconds("timeout", given.get("timeout", 10))
        self.clock = given.get("clock", time.time)
        checks.sync_function("clock", self.clock)
