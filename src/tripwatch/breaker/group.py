"""One breaker for each key, such as each host, with a bound on how many are kept."""

import hashlib
import inspect
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from typing import TypeAlias, Unpack

from tripwatch._fork import ForkSafeLock
from tripwatch.breaker.circuit import CircuitBreaker, Options, check_fixed_options
from tripwatch.breaker.settings import CHECKS, check_settings
from tripwatch.core import checks
from tripwatch.core.phases import Forced, pressure
from tripwatch.telemetry import names
from tripwatch.telemetry.config import Telemetry
from tripwatch.telemetry.emitter import Emitter
from tripwatch.telemetry.limiter import Priority

# A failing member unused for this long is a host that has gone, and must not crowd out live ones.
DEPARTED = 300.0
NAMED_MEMBERS = 100
EVICTION_CANDIDATES = 16

DEFAULTS = {
    option: parameter.default
    for option, parameter in inspect.signature(CircuitBreaker).parameters.items()
    if option != "name"
}


class _Member(CircuitBreaker):
    def __init__(self, group: "BreakerGroup", name: str) -> None:
        self._group, self._priority = group.name, group._priority_of(name)
        super().__init__(name, **group._options)
        self._used = self._engine.clock()

    def _make_emitter(self, name: str, telemetry: Telemetry | None) -> Emitter:
        return Emitter(telemetry, {names.NAME: name}, self._group, self._priority)

    def _need(self) -> int:
        """How much would be lost by dropping it, from 0 to 2."""
        engine = self._engine
        phase, now = engine.machine.phase, engine.clock()
        if now - self._used > DEPARTED and not isinstance(phase, Forced):
            return 0
        if engine.incident():
            return 2
        with engine.lock:
            return int(pressure(phase, now) > 0)


class BreakerGroup:
    """`group[key]` is a breaker named `<name>/<key>`, made on first use.

    Args:
        name: The first part of each member's name.
        max_size: How many members it keeps. When it is full, it drops one that has not been used
            lately, and prefers one that has had no failures.
        **options: The options of `CircuitBreaker`, for every member.
    """

    def __init__(self, name: str, max_size: int = 256, **options: Unpack[Options]) -> None:
        self.name = checks.name(name)
        if len(self.name) > checks.MAX_TEXT // 2:
            raise ValueError(
                f"name={name[:40]!r}... leaves no room for keys; "
                f"give at most {checks.MAX_TEXT // 2} characters"
            )
        self.max_size = checks.count("max_size", max_size)
        # Bad options are refused now, and not at the first call.
        checks.known_options(options, DEFAULTS)
        every = {**DEFAULTS, **options}
        check_settings({option: every[option] for option in CHECKS})
        check_fixed_options(every["telemetry"], every["store"], every["clock"])
        self._options = options
        self._named: set[str] = set()
        self._members: OrderedDict[Hashable, _Member] = OrderedDict()
        self._lock = ForkSafeLock()

    def __getitem__(self, key: Hashable) -> CircuitBreaker:
        with self._lock.value:
            member = self._members.get(key)
            if member is not None:
                self._members.move_to_end(key)
                member._used = member._engine.clock()
                return member
        # It is made outside the lock, since making the first instruments waits for the SDK.
        member = _Member(self, self._name_for(key))
        with self._lock.value:
            if key not in self._members and len(self._members) >= self.max_size:
                self._evict()
            return self._members.setdefault(key, member)

    def _name_for(self, key: Hashable) -> str:
        whole = f"{self.name}/{key}"
        if len(whole) <= checks.MAX_TEXT and whole.isprintable():
            return whole
        # Keys come from traffic, so an odd one is made safe, and kept distinct, not refused.
        digest = hashlib.sha256(whole.encode(errors="surrogatepass")).hexdigest()[:12]
        return f"{checks.printable(whole)[: checks.MAX_TEXT - 13]}~{digest}"

    def _priority_of(self, name: str) -> Priority:
        """A group whose keys keep changing must not use up the series of every instrument."""
        if len(self._named) < max(NAMED_MEMBERS, self.max_size):
            self._named.add(name)
        return Priority.ORDINARY if name in self._named else Priority.SURPLUS

    def _evict(self) -> None:
        needs: dict[Hashable, int] = {}
        for key, member in self._members.items():
            needs[key] = need = member._need()
            if need == 0 or (need == 1 and len(needs) >= EVICTION_CANDIDATES):
                break
        least_needed = min(needs, key=needs.__getitem__)
        # Those that are kept go to the back, so that the next search does not meet them again.
        for key in needs:
            self._members.move_to_end(key)
        del self._members[least_needed]

    def __bool__(self) -> bool:
        return True  # Without this, a group with no members yet would be false.

    def __len__(self) -> int:
        return len(self._members)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._members

    def __iter__(self) -> Iterator[Hashable]:
        with self._lock.value:
            return iter(list(self._members))

    def __repr__(self) -> str:
        return f"<BreakerGroup {self.name!r} of {len(self)}>"


Breakers: TypeAlias = CircuitBreaker | BreakerGroup
"""What a client adapter takes."""


def check_breakers(breakers: object) -> None:
    """Raise a `TypeError` for anything but a breaker or a group."""
    if not isinstance(breakers, Breakers):
        raise TypeError(
            f"breakers is a {type(breakers).__name__}; give a CircuitBreaker or a BreakerGroup"
        )
