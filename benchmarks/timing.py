"""CPU time for one operation, measured in interleaved rounds so that noise hits all alike."""

import statistics
import time
from collections.abc import Callable, Mapping

Batch = Callable[[int], object]
"""Does the operation this many times."""


def repeat(operation: Callable[[], object]) -> Batch:
    def batch(times: int) -> None:
        for _ in range(times):
            operation()

    return batch


def cpu_times(
    contenders: Mapping[str, Batch],
    *,
    times: int = 5_000,
    rounds: int = 15,
    clock: Callable[[], float] = time.process_time,
) -> dict[str, float]:
    """Each contender's median, in microseconds for one operation."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for batch in contenders.values():
        batch(max(1, times // 5))
    for round_ in range(rounds):
        for name in list(contenders)[:: -1 if round_ % 2 else 1]:
            started = clock()
            contenders[name](times)
            samples[name].append((clock() - started) / times * 1e6)
    return {name: statistics.median(each) for name, each in samples.items()}
