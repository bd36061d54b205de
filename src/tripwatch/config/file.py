"""Reading a file's tables, and checking them."""

import json
import os
import re
import tomllib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from tripwatch.breaker.circuit import DEFAULTS, check_options
from tripwatch.breaker.group import DEFAULT_SIZE, check_group_name
from tripwatch.config.values import read_value, refuse_unknown
from tripwatch.core import checks

LARGEST = 4 * 1024 * 1024

# Each automatic group, what can match its members' keys, and an example. A table whose name can
# match nothing would silently do nothing. A gRPC key has no "dns:///" and no method.
AUTOMATIC_GROUPS = {
    "http": (re.compile(r"(unix:.*|[^/]*)(\*|[:*]\d+)"), "http/example.com:443"),
    "grpc": (re.compile(r"(?!dns:///|[^/]*:\d+/.*/).*[/*][^:/]*"), "grpc/stock:50051/*"),
}

_IN_CODE = ("failure_if", "on_state_change", "telemetry", "store", "clock")
KEYS = [option for option in DEFAULTS if option not in _IN_CODE]

# The parser's time and memory grow with the square of the number of parts in a dotted key.
_LONG_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){64}""")

Path = str | os.PathLike[str]
Options = dict[str, Any]


class ConfigError(ValueError):
    """A file cannot be used. The message names the file, the key and the fix."""


class GroupTable(NamedTuple):
    options: Options
    max_size: int
    members: dict[str, Options]
    """What the file says of some members, by name or pattern."""


class ParsedFile(NamedTuple):
    """What a file asks for. Each table is laid over `defaults`, but for those of members."""

    defaults: Options
    breakers: dict[str, Options]
    groups: dict[str, GroupTable]


def read_bytes(path: Path) -> bytes:
    with open(path, "rb") as file:
        return file.read(LARGEST + 1)


def read(
    path: Path,
    data: bytes,
    base: Mapping[str, Any],
    allowed_groups: Collection[str] = (),
    *,
    is_change: bool = False,
) -> ParsedFile:
    """`base` holds the options from code. With `allowed_groups`, the file is for those alone.

    A change may take out every table but `[defaults]`, since the breakers already exist.
    """
    with _located(path):
        document = _parse(data)
        for key in document.keys() & KEYS:
            raise ValueError(f"{key} is in no table; put it under [defaults] or [breakers.NAME]")
        refuse_unknown(document, ("defaults", "breakers", "groups"), " at the top")
        breakers, groups = document.get("breakers", {}), document.get("groups", {})
        if allowed_groups and not document:
            raise ValueError("it is empty; to use the built-in settings, write the line [defaults]")
        has_tables = isinstance(breakers, dict) and isinstance(groups, dict)
        if not (has_tables and (breakers or groups or allowed_groups or (is_change and document))):
            raise ValueError("there are no breakers; add a table such as [breakers.payments]")
        refuse_unknown(groups if allowed_groups else (), allowed_groups, " under [groups]")
    with _located(path, "[defaults]"):
        plan = ParsedFile({**base, **_read_table(document.get("defaults", {}))}, {}, {})
    for name, table in ({name: {} for name in allowed_groups} | groups).items():
        with _located(path, heading(name, "groups")):
            size = table.pop("max_size", DEFAULT_SIZE) if isinstance(table, dict) else DEFAULT_SIZE
            options = plan.defaults | _read_table(table)
            check_options(options)
            plan.groups[check_group_name(name)] = GroupTable(
                options, checks.positive_int("max_size", size), {}
            )
    for name, table in breakers.items():
        with _located(path, heading(name)):
            _refuse_split_name(name, table)
            _add_breaker(plan, checks.name(name), _read_table(table), allowed_groups)
    return plan


def _add_breaker(
    plan: ParsedFile, name: str, options: Options, allowed_groups: Collection[str]
) -> None:
    owners = (name[:end] for end in reversed(range(len(name))) if name[end] == "/")
    if group := next(filter(None, map(plan.groups.get, owners)), None):
        if allowed_groups:
            _check_automatic_name(name)
        check_options(group.options | options)
        group.members[name] = options
    elif allowed_groups:
        starts = " or ".join(f'"{group}/"' for group in allowed_groups)
        raise ValueError(f'names no circuit; begin it with {starts}, as in "http/example.com:443"')
    elif name in plan.groups:
        raise ValueError("has the name of a group; rename one of them")
    else:
        plan.breakers[name] = plan.defaults | options
        check_options(plan.breakers[name])


def _check_automatic_name(name: str) -> None:
    group, _, key = name.partition("/")
    form, example = AUTOMATIC_GROUPS[group]
    if not form.fullmatch(key):
        raise ValueError(f'can match no circuit; name one as in "{example}"')


def heading(name: str, section: str = "breakers") -> str:
    is_bare = re.fullmatch(r"[A-Za-z0-9_-]+", name)
    quoted = name if is_bare else json.dumps(name, ensure_ascii=not name.isprintable())
    return f"[{section}.{quoted}]"


@contextmanager
def _located(path: Path, table: str = "") -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, OverflowError) as error:
        raise ConfigError(f"{os.fspath(path)}: {table:.240}{' ' * bool(table)}{error}") from None
    except RecursionError:
        raise ConfigError(f"{os.fspath(path)}: it is nested too deeply; flatten it") from None


def _parse(data: bytes) -> dict[str, Any]:
    if len(data) > LARGEST:
        raise ValueError(f"it is larger than {LARGEST >> 20} MiB; split it")
    # Windows editors save UTF-16. Bytes of any other encoding do no harm in a comment.
    text = data.decode(json.detect_encoding(data), errors="replace")
    if _LONG_KEY.search(text):
        raise ValueError("a key has more than 64 dotted parts; quote a name that has dots")
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ValueError(
            f"it is not TOML: {error}{_quote_line(text, str(error))}; write each table and key "
            "once, with plain spaces, true and false in lower case, and straight quotes around a "
            'duration or an odd name, as in timeout = "2s"'
        ) from None
    if "\N{REPLACEMENT CHARACTER}" in repr(document):
        raise ValueError("a name or a value is not Unicode text; save the file as UTF-8")
    return document


def _quote_line(text: str, error: str) -> str:
    """The line has escapes, so that a no-break space or a curly quote can be seen."""
    found = re.search(r"at line (\d+)", error)
    line = text.split("\n")[int(found[1]) - 1 if found else -1]
    return f" in {line.strip()[:80]!a}"


def _read_table(table: object) -> Options:
    if not isinstance(table, dict):
        raise TypeError(f"is {table!r:.80}, not a table; put its options below a [heading]")
    for key in table.keys() & _IN_CODE:
        raise ValueError(f"{key} is code, not data; give it as in tripwatch.load(path, {key}=...)")
    refuse_unknown(table, KEYS)
    options = {key: read_value(key, value) for key, value in table.items()}
    check_options(options)
    return options


def _refuse_split_name(name: str, table: object) -> None:
    """TOML takes [breakers.api.example.com] for three tables, one inside another."""
    for key, inner in table.items() if isinstance(table, dict) else ():
        if key in KEYS or not isinstance(inner, dict):
            continue
        whole = f"{name}.{key}"
        if inner.keys() <= set(KEYS):
            raise ValueError(f"holds another table; quote a name with dots: {heading(whole):.240}")
        _refuse_split_name(whole, inner)
