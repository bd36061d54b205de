"""A file's tables, and the breakers that they make."""

import json
import os
import re
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Unpack

from tripwatch.breaker.circuit import CircuitBreaker, Options
from tripwatch.config.values import read_value, refuse_unknown
from tripwatch.core import checks

LARGEST = 4 * 1024 * 1024

_IN_CODE = ("failure_if", "on_state_change", "telemetry", "store", "clock")
KEYS = [option for option in Options.__annotations__ if option not in _IN_CODE]

Path = str | os.PathLike[str]


class ConfigError(ValueError):
    """A file cannot be used. The message names the file, the key and the fix."""


def load(path: Path, **options: Unpack[Options]) -> dict[str, CircuitBreaker]:
    """The breakers that a TOML file describes, by name. If any is bad, none is made.

    `options`, such as `store`, go to every breaker, unless the file says otherwise.
    """
    _check(options)
    return {name: CircuitBreaker(name, **own) for name, own in read(path, options).items()}


def read(path: Path, base: Options) -> dict[str, Options]:
    """Each breaker's checked options: its own table over `[defaults]` over `base`."""
    with _blame(path):
        document = _parse(path)
        for key in document.keys() & KEYS:
            raise ValueError(f"{key} is in no table; put it under [defaults] or [breakers.NAME]")
        refuse_unknown(document, ("defaults", "breakers"), " at the top")
        tables = document.get("breakers")
        if not tables or not isinstance(tables, dict):
            raise ValueError("there are no breakers; add a table such as [breakers.payments]")
    with _blame(path, "[defaults]"):
        defaults = _read_table(document.get("defaults", {}))
    breakers = {}
    for name, table in tables.items():
        with _blame(path, heading(name)):
            _refuse_split_name(name, table)
            breakers[checks.name(name)] = options = base | defaults | _read_table(table)
            _check(options)
    return breakers


def heading(name: str) -> str:
    is_bare = re.fullmatch(r"[A-Za-z0-9_-]+", name)
    return (
        f"[breakers.{name if is_bare else json.dumps(name, ensure_ascii=not name.isprintable())}]"
    )


@contextmanager
def _blame(path: Path, table: str = "") -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{os.fspath(path)}: {table:.240}{' ' * bool(table)}{error}") from None
    except RecursionError:
        raise ConfigError(f"{os.fspath(path)}: it is nested too deeply; flatten it") from None


def _parse(path: Path) -> dict[str, Any]:
    with open(path, "rb") as file:
        data = file.read(LARGEST + 1)
    if len(data) > LARGEST:
        raise ValueError(f"it is larger than {LARGEST >> 20} MiB; split it")
    # UTF-8, -16 or -32, with or without a byte order mark. Other bytes do no harm in a comment.
    text = data.decode(json.detect_encoding(data), errors="replace")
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
    """With escapes, so that a no-break space or a curly quote can be seen."""
    found = re.search(r"at line (\d+)", error)
    line = text.split("\n")[int(found[1]) - 1 if found else -1]
    return f" in {line.strip()[:80]!a}"


def _read_table(table: object) -> Options:
    if not isinstance(table, dict):
        raise TypeError(f"is {table!r:.80}, not a table; put its options below a [heading]")
    for key in table.keys() & _IN_CODE:
        raise ValueError(f"{key} is code, not data; give it as in tripwatch.load(path, {key}=...)")
    refuse_unknown(table, KEYS)
    options: Any = {key: read_value(key, value) for key, value in table.items()}
    checked: Options = options
    _check(checked)
    return checked


def _refuse_split_name(name: str, table: object) -> None:
    """TOML takes [breakers.api.example.com] for three tables, one inside another."""
    for key, inner in table.items() if isinstance(table, dict) else ():
        if key in KEYS or not isinstance(inner, dict):
            continue
        whole = f"{name}.{key}"
        if inner.keys() <= set(KEYS):
            raise ValueError(f"holds another table; quote a name with dots: {heading(whole):.240}")
        _refuse_split_name(whole, inner)


def _check(options: Options) -> None:
    """By making a breaker that reports nowhere and is dropped at once."""
    CircuitBreaker("check", **(options | Options(telemetry=None, store=None)))
