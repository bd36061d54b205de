"""The signals of fallbacks, which go wherever those of the breaker concerned do."""

import logging
from collections import Counter
from typing import Any
from weakref import WeakKeyDictionary

from tripwatch._fork import ForkSafeLock, reset_after_fork
from tripwatch._gc import skipped_in_gc
from tripwatch.fallbacks import names
from tripwatch.telemetry.emitter import Emitter
from tripwatch.telemetry.instruments import Instrument, Points


class _Uses:
    """How often each handler had each outcome, for one breaker."""

    def __init__(self) -> None:
        self.counts: Counter[tuple[str, str]] = Counter()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self.counts = Counter(dict.fromkeys(self.counts, 0))

    def points(self) -> Points:
        for (handler, outcome), times in dict(self.counts).items():
            yield ((names.HANDLER, handler), (names.OUTCOME, outcome)), times


_FALLBACKS = Instrument(
    names.FALLBACKS,
    "counter",
    "{call}",
    "Calls given to a fallback handler",
    _Uses.points,
    series_each=3,
)
_uses: WeakKeyDictionary[Emitter, _Uses] = WeakKeyDictionary()
_counting = ForkSafeLock()


def count(emitter: Emitter, handler: str, outcome: str, times: int = 1) -> None:
    with _counting.value:
        if is_new := emitter not in _uses:
            _uses[emitter] = _Uses()
        uses = _uses[emitter]
        uses.counts[handler, outcome] += times
    if is_new:  # Outside the lock, because registering can wait for a collection of metrics.
        emitter.observe(emitter, (_FALLBACKS,), uses)


@skipped_in_gc
def fell_back(emitter: Emitter, fields: dict[str, Any]) -> None:
    outcome = fields[names.OUTCOME]
    count(emitter, fields[names.HANDLER], outcome)
    # This is as quiet as the rejection behind it, since there is one for each call of an outage.
    level = logging.INFO if outcome == names.FAILED else logging.DEBUG
    emitter.log(level, names.FALLBACK_EVENT, fields)
