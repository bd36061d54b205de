"""The form that each option takes in a file: reading it, and writing it back."""

import inspect
import json
import math
import pkgutil
from collections.abc import Callable, Collection
from dataclasses import asdict
from difflib import get_close_matches
from typing import Any

from tripwatch.config.durations import read_duration, write_duration
from tripwatch.core import checks
from tripwatch.core.backoff import Backoff
from tripwatch.core.rules import (
    Adaptive,
    Combination,
    ConsecutiveFailures,
    FailureCount,
    FailureRate,
    NetFailures,
    TripRule,
)

# A rule's key holds its first argument, and the others keep their names.
_RULES: dict[str, type[TripRule]] = {
    "net_failures": NetFailures,
    "consecutive_failures": ConsecutiveFailures,
    "failure_count": FailureCount,
    "failure_rate": FailureRate,
}
ADAPTIVE = "adaptive"
"""How a file names the default rule, wait and probes."""
_JOINS = {"any": "|", "all": "&"}
_LONGEST_JOIN = 20
_DISABLED_BY_FALSE = {"slow_after", "timeout", "ramp_up", "max_concurrent"}
_DURATIONS = {"open_for", "probe_timeout", "slow_after", "timeout", "ramp_up"}
_DURATIONS |= {"within", "initial", "limit", "stretch_to"}


def refuse_unknown(keys: Collection[str], known: Collection[str], place: str = "") -> None:
    for key in keys:
        if key not in known:
            near = get_close_matches(key[:80].lower(), known, n=1)
            fix = f"did you mean {near[0]}?" if near else f"give any of {', '.join(known)}"
            raise ValueError(f"there is no key {key!r:.80}{place}; {fix}")


def read_value(option: str, value: object) -> object:
    """What the constructor takes for it. The constructor makes the remaining checks."""
    if option in _DISABLED_BY_FALSE and value is False:
        return None
    if value == ADAPTIVE and option in ("trip", "open_for", "probes"):
        return Adaptive() if option == "trip" else None
    if option == "trip":
        return _within(option, _read_rule, value)
    if option == "open_for" and isinstance(value, dict):
        return _within(option, _read_backoff, value)
    if option in ("failure_on", "ignore"):
        return _within(option, _read_errors, value)
    if option == "shadow" and not isinstance(value, bool):
        raise TypeError(f"shadow={value!r:.80} is not a switch; give true or false, unquoted")
    if option in _DURATIONS and not (option == "probe_timeout" and value == math.inf):
        return read_duration(option, value)
    return value


def _within(option: str, read: Callable[[Any], object], value: object) -> object:
    try:
        return read(value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{option}: {error}") from None


def _read_backoff(table: dict[str, object]) -> Backoff:
    refuse_unknown(table, inspect.signature(Backoff).parameters)
    arguments: dict[str, Any] = {key: read_value(key, value) for key, value in table.items()}
    return Backoff(**arguments)


def _read_rule(table: object) -> TripRule:
    if table == ADAPTIVE:
        raise ValueError(f'"{ADAPTIVE}" cannot be combined; give trip = "{ADAPTIVE}" alone')
    if not isinstance(table, dict) or not table:
        raise TypeError(
            f"{table!r:.80} is not a rule; give a table such as {{ net_failures = 8 }}, "
            f'or "{ADAPTIVE}"'
        )
    kinds = [key for key in table if key in _RULES or key in _JOINS]
    if not kinds:
        refuse_unknown(table, [*_RULES, *_JOINS, "last", "within", "min_calls"])
        raise ValueError(f"no rule is named; add one of {', '.join(_RULES)}")
    if len(kinds) > 1:
        raise ValueError(
            f"{' and '.join(kinds)} are separate rules; give each a table of its own, in "
            "any = [...] or all = [...]"
        )
    (kind,) = kinds
    if kind in _JOINS:
        refuse_unknown(table, kinds, f" beside {kind}")
        return _join(kind, table[kind])
    make: Any = _RULES[kind]
    first, *others = inspect.signature(make).parameters.values()
    refuse_unknown(table, [kind, *(other.name for other in others)], f" for {kind}")
    for other in others:
        if other.default is other.empty and other.name not in table:
            raise ValueError(f'{kind} needs {other.name}; add one such as {other.name} = "10s"')
    # Checked here, so that the error names the key and not the argument.
    (checks.ratio if first.name == "ratio" else checks.positive_int)(kind, table[kind])
    arguments = {key: read_value(key, value) for key, value in table.items() if key != kind}
    rule: TripRule = make(table[kind], **arguments)
    return rule


def _join(kind: str, tables: object) -> TripRule:
    if not isinstance(tables, list) or not 0 < len(tables) <= _LONGEST_JOIN:
        raise ValueError(
            f"{kind}={tables!r:.80} is not a list of 1 to {_LONGEST_JOIN} rules; give one such as "
            "[{ net_failures = 8 }, { failure_rate = 0.5, last = 20 }]"
        )
    joined, *others = map(_read_rule, tables)
    for rule in others:
        joined = Combination(joined, _JOINS[kind], rule)
    return joined


def _read_errors(value: object) -> tuple[type[BaseException], ...]:
    return tuple(map(_read_error, value if isinstance(value, list) else [value]))


def _read_error(name: object) -> type[BaseException]:
    wanted = 'give a name such as "ConnectionError" or "httpx.TransportError"'
    if not isinstance(name, str):
        raise TypeError(f"{name!r:.80} is not the name of an exception class; {wanted}")
    try:
        found = pkgutil.resolve_name(name if "." in name or ":" in name else f"builtins.{name}")
    # A module's own code runs here. If it exits with 0, `tripwatch check` must not pass.
    except (Exception, SystemExit) as error:
        cause = checks.printable(f"{type(error).__name__}: {error}")
        raise ValueError(f"{name!r:.80} cannot be imported ({cause}); {wanted}") from None
    if not (isinstance(found, type) and issubclass(found, BaseException)):
        raise TypeError(f"{name!r:.80} is not an exception class; {wanted}")
    return found


def write_value(option: str, value: object) -> str:
    """TOML that `read_value` turns into the same value."""
    if isinstance(value, Adaptive) or (option in ("open_for", "probes") and value is None):
        return f'"{ADAPTIVE}"'
    if value is None or isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, Combination):
        kind = next(kind for kind, operator in _JOINS.items() if operator == value.operator)
        parts = (write_value(option, part) for part in _parts(value, value.operator))
        return f"{{ {kind} = [{', '.join(parts)}] }}"
    if isinstance(value, TripRule):
        kind = next(kind for kind, rule in _RULES.items() if type(value) is rule)
        (_, first), *others = vars(value).items()
        return _write_table({kind: first, **dict(others)})
    if isinstance(value, Backoff):
        return _write_table(asdict(value))
    if isinstance(value, tuple):
        names = (f"{kind.__module__}.{kind.__qualname__}" for kind in value)
        return json.dumps([name.removeprefix("builtins.") for name in names], ensure_ascii=False)
    if option in _DURATIONS and isinstance(value, int | float) and value != math.inf:
        return f'"{write_duration(value)}"'
    return repr(value)


def _parts(rule: TripRule, operator: str) -> list[TripRule]:
    if isinstance(rule, Combination) and rule.operator == operator:
        return [*_parts(rule.left, operator), rule.right]
    return [rule]


def _write_table(table: dict[str, object]) -> str:
    pairs = (f"{key} = {write_value(key, each)}" for key, each in table.items() if each is not None)
    return f"{{ {', '.join(pairs)} }}"
