"""One breaker for each key, such as each host, with a bound on how many are kept."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from typing import TypeAlias, Unpack

from tripwatch._fork import reset_after_fork
from tripwatch.breaker.circuit import CircuitBreaker
from tripwatch.breaker.settings import DEFAULT_TELEMETRY, Options, check_fixtures
from tripwatch.core import checks
from tripwatch.core.phases import Closed, Forced
from tripwatch.telemetry.limiter import SeriesLimiter

# An open member unused for this long is a host that has gone, and must not crowd out live ones.
DEPARTED = 300.0


class _Member(CircuitBreaker):
    def __init__(self, name: str, limiter: SeriesLimiter, options: Options) -> None:
        self._limiter = limiter
        super().__init__(name, **options)
        self._used = self._engine.clock()


class BreakerGroup:
    """`group[key]` is a breaker named `<name>/<key>`, made on first use.

    A full group drops its least recently used member, closed ones first.
    """

    def __init__(self, name: str, max_size: int = 256, **options: Unpack[Options]) -> None:
        self.name = checks.name(name)
        if len(self.name) > checks.MAX_TEXT // 2:
            raise ValueError(
                f"name={name[:40]!r}... leaves no room for keys; "
                f"give at most {checks.MAX_TEXT // 2} characters"
            )
        self.max_size = checks.count("max_size", max_size)
        # Bad options are refused now, not at the first call. This breaker reports nowhere.
        CircuitBreaker(name, **(options | Options(telemetry=None, store=None)))
        check_fixtures(options.get("telemetry", DEFAULT_TELEMETRY), options.get("store"), float)
        self._options = options
        self._limiter = SeriesLimiter(self.name)
        self._members: OrderedDict[Hashable, _Member] = OrderedDict()
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._lock = threading.RLock()

    def __getitem__(self, key: Hashable) -> CircuitBreaker:
        with self._lock:
            member = self._members.get(key)
            if member is not None:
                self._members.move_to_end(key)
                member._used = member._engine.clock()
                return member
        # Made outside the lock, since making the first instruments waits for the SDK.
        member = _Member(self._name_for(key), self._limiter, self._options)
        with self._lock:
            if key not in self._members and len(self._members) >= self.max_size:
                del self._members[self._least_needed()]
            return self._members.setdefault(key, member)

    def _name_for(self, key: Hashable) -> str:
        whole = f"{self.name}/{key}"
        if len(whole) <= checks.MAX_TEXT and whole.isprintable():
            return whole
        # Keys come from traffic, so an odd one is made safe, and kept distinct, not refused.
        digest = hashlib.sha256(whole.encode(errors="surrogatepass")).hexdigest()[:12]
        return f"{checks.printable(whole)[: checks.MAX_TEXT - 13]}~{digest}"

    def _least_needed(self) -> Hashable:
        for key, member in self._members.items():
            phase, idle = member._engine.machine.phase, member._engine.clock() - member._used
            if isinstance(phase, Closed) or (idle > DEPARTED and not isinstance(phase, Forced)):
                return key
        return next(iter(self._members))

    def __bool__(self) -> bool:
        return True  # Though it has no members yet.

    def __len__(self) -> int:
        return len(self._members)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._members

    def __iter__(self) -> Iterator[Hashable]:
        with self._lock:
            return iter(list(self._members))

    def __repr__(self) -> str:
        return f"<BreakerGroup {self.name!r} of {len(self)}>"


Breakers: TypeAlias = CircuitBreaker | BreakerGroup
"""What a client adapter takes."""


def check_breakers(breakers: object) -> None:
    if not isinstance(breakers, Breakers):
        raise TypeError(
            f"breakers is a {type(breakers).__name__}; give a CircuitBreaker or a BreakerGroup"
        )
