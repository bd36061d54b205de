"""One breaker for each key, such as each host, with a bound on how many are kept."""

import hashlib
import operator
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeAlias, Unpack
from weakref import WeakValueDictionary

from tripwatch._fork import ForkSafeLock
from tripwatch.breaker.circuit import DEFAULTS, CircuitBreaker, Options, changes, check_options
from tripwatch.breaker.patterns import Patterns
from tripwatch.breaker.pickling import Picklable
from tripwatch.breaker.settings import CHECKS, Changeable, check_settings
from tripwatch.core import checks
from tripwatch.core.phases import Forced, pressure
from tripwatch.telemetry import names
from tripwatch.telemetry.config import Telemetry
from tripwatch.telemetry.emitter import Emitter
from tripwatch.telemetry.limiter import Priority

# A failing member unused for this long is a host that has gone, and must not crowd out live ones.
UNUSED_AFTER = 300.0
DEFAULT_SIZE = 256
NAMED_MEMBERS = 100
EVICTION_CANDIDATES = 16


class _Member(CircuitBreaker):
    def __init__(self, group: "BreakerGroup", key: Hashable) -> None:
        self._group, self._key = group, key
        name = group._name_for(key)
        self._given = group._options_for(name)
        super().__init__(name, **self._given)
        self._clock = self._engine.clock
        self._used_at = self._clock()

    def _make_emitter(self, name: str, telemetry: Telemetry | None) -> Emitter:
        priority = self._group._priority_of(name)
        return Emitter(telemetry, {names.NAME: name}, self._group.name, priority)

    def _follow_group(self, also: Iterable[str] = ()) -> None:
        """Take over what has changed in the group's options, and those that are named."""
        old, new = self._given, self._group._options_for(self.name)
        differences = changes(old, new) | {key: new[key] for key in also}
        # A member's own `reconfigure` may have given it a value that the new ones do not suit.
        limits = {key: getattr(self._engine.settings, key) for key in ("slow_after", "timeout")}
        if differences:
            self.reconfigure(**_without_useless_slow_after(limits | differences))
        self._given = new

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, (self._group, self._key)

    def _keep_priority(self) -> int:
        """How much would be lost by dropping it, from 0 to 2."""
        engine = self._engine
        phase, now = engine.machine.phase, engine.clock()
        if now - self._used_at > UNUSED_AFTER and not isinstance(phase, Forced):
            return 0
        if engine.incident():
            return 2
        with engine.lock:
            return int(pressure(phase, now) > 0)


def _without_useless_slow_after(options: dict[str, Any]) -> dict[str, Any]:
    """Options from several places may each be good, and yet no call could be slow under them."""
    slow_after, timeout = options.get("slow_after"), options.get("timeout")
    if slow_after and timeout and checks.seconds("", slow_after) >= checks.seconds("", timeout):
        return options | {"slow_after": None}
    return options


class BreakerGroup(Picklable):
    """`group[key]` is a breaker named `<name>/<key>`, made on first use.

    Args:
        name: The first part of each member's name.
        max_size: How many members it keeps. When it is full, it drops one that has not been used
            lately, and prefers one that has had no failures.
        **options: The options of `CircuitBreaker`, for every member.
    """

    def __init__(self, name: str, max_size: int = DEFAULT_SIZE, **options: Unpack[Options]) -> None:
        self.name = check_group_name(name)
        self.max_size = checks.positive_int("max_size", max_size)
        check_options(options)  # Bad options are refused now, and not at the first call.
        self._options: dict[str, Any] = dict(options)
        self._patterns = Patterns()
        self._named: set[str] = set()
        self._members: OrderedDict[Hashable, _Member] = OrderedDict()
        self._dropped: WeakValueDictionary[Hashable, _Member] = WeakValueDictionary()
        """A decorated function still uses its member, so that must stay the key's only breaker."""
        self._keeps_order = False
        """Whether members are kept in the order of their last use. Only a full group needs it."""
        self._lock = ForkSafeLock()
        self._register()

    def __getitem__(self, key: Hashable) -> CircuitBreaker:
        if (member := self._members.get(key)) is not None:
            member._used_at = member._clock()
            if self._keeps_order:
                with self._lock.value, suppress(KeyError):  # It may just have been dropped.
                    self._members.move_to_end(key)
            return member
        # It is made outside the lock, since making the first instruments waits for the SDK.
        revision, member = self._revision, self._dropped.get(key) or _Member(self, key)
        member._used_at = member._clock()
        with self._lock.value:
            if not self._keeps_order and len(self._members) + 1 >= self.max_size:
                self._keeps_order = True
                for each in sorted(self._members.values(), key=lambda each: each._used_at):
                    self._members.move_to_end(each._key)
            while key not in self._members and len(self._members) >= self.max_size:
                self._evict()
            member = self._members.setdefault(key, self._dropped.pop(key, member))
        if self._revision != revision:
            member._follow_group()
        return member

    def reconfigure(self, **options: Unpack[Changeable]) -> None:
        """Change options for all present and later members. If one is bad, nothing changes."""
        check_settings(options, check_options(self._options))
        self._apply_settings((self._options | options, self._patterns), also=options)

    def _apply_settings(
        self, settings: tuple[Mapping[str, Any], Patterns], also: Iterable[str] = ()
    ) -> None:
        options, patterns = settings
        with self._lock.value:
            fixed = {key: value for key, value in self._options.items() if key not in CHECKS}
            self._options, self._patterns = {**options, **fixed}, patterns
            self._revision += 1
            members = [*self._members.values(), *self._dropped.values()]
        for member in members:
            member._follow_group(also)

    def _options_for(self, name: str) -> dict[str, Any]:
        return _without_useless_slow_after(self._options | self._patterns.options_for(name))

    def _pickle_state(self) -> tuple[type[Picklable], dict[str, Any], Any]:
        every = {**DEFAULTS, **self._options}
        fixed = {key: every.pop(key) for key in DEFAULTS.keys() - CHECKS}
        return (
            BreakerGroup,
            {"name": self.name, "max_size": self.max_size, **fixed},
            (every, self._patterns),
        )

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
        return Priority.ORDINARY if name in self._named else Priority.OVERFLOW

    def _evict(self) -> None:
        needs: dict[Hashable, int] = {}
        for key, member in self._members.items():
            needs[key] = need = member._keep_priority()
            if need == 0 or (need == 1 and len(needs) >= EVICTION_CANDIDATES):
                break
        least_needed = min(needs, key=needs.__getitem__)
        # Those that are kept go to the back, so that the next search does not meet them again.
        for key in needs:
            self._members.move_to_end(key)
        self._dropped[least_needed] = self._members.pop(least_needed)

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


def check_group_name(name: str) -> str:
    if len(checks.name(name)) > checks.MAX_TEXT // 2:
        raise ValueError(
            f"name={name[:40]!r}... leaves no room for keys; "
            f"give at most {checks.MAX_TEXT // 2} characters"
        )
    return checks.name(name)


Breakers: TypeAlias = CircuitBreaker | BreakerGroup
"""What a client adapter takes."""


def check_breakers(breakers: object) -> None:
    """Raise a `TypeError` for anything but a breaker or a group."""
    if not isinstance(breakers, Breakers):
        raise TypeError(
            f"breakers is a {type(breakers).__name__}; give a CircuitBreaker or a BreakerGroup"
        )
