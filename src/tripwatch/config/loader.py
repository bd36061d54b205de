"""Making the breakers that a file describes, and keeping them in step with it."""

import logging
import os
import threading
import weakref
from collections.abc import Mapping
from typing import Any, Unpack

from tripwatch._fork import on_fork
from tripwatch._threads import start_thread
from tripwatch.breaker.circuit import DEFAULTS, CircuitBreaker, Options, changes, check_options
from tripwatch.breaker.group import DEFAULT_SIZE, BreakerGroup
from tripwatch.breaker.patterns import Patterns
from tripwatch.breaker.settings import check_settings
from tripwatch.config.file import (
    ConfigError,
    GroupTable,
    ParsedFile,
    Path,
    heading,
    read,
    read_bytes,
)
from tripwatch.core import checks
from tripwatch.telemetry import names
from tripwatch.telemetry.emitter import Emitter

POLL_EVERY = 1.0
CONFIG_EVENT = "circuit_breaker.config"
FILE = "file.path"

_watching: set["Loader"] = set()


class Loaded(dict[str, Any]):
    """Breakers and groups by name. Unlike a plain dict, it can be referred to weakly."""


def load(path: Path, *, watch: bool = False, **options: Unpack[Options]) -> dict[str, Any]:
    """The breakers and groups that a TOML file describes, by name. If any is bad, none is made.

    Args:
        path: The file.
        watch: Follow later changes to the file, for as long as any of these breakers lives.
        **options: Options for every breaker, such as `store`. The file's own take their place.

    Raises:
        ConfigError: The file has a mistake. The message names the key and the fix.
    """
    check_options(options)
    loaded = Loaded()
    loader = Loader(path, options, loaded)
    loader.load()
    if checks.flag("watch", watch):
        loader.watch()
    return loaded


class Loader:
    """Fills `loaded` from a file. If that already holds groups, the file is for those alone."""

    def __init__(self, path: Path, base: Mapping[str, Any], loaded: Loaded) -> None:
        # Links are not resolved, since Kubernetes updates a ConfigMap by swapping one.
        self._shown, self._path = path, os.path.join(os.getcwd(), path)
        self._base, self._allowed_groups = base, tuple(loaded)
        self._loaded = weakref.ref(loaded)
        self._targets: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary(loaded)
        self._applied: dict[str, Any] = dict.fromkeys(
            loaded, GroupTable(dict(base), DEFAULT_SIZE, {})
        )
        self._last_polled: bytes | str | None = None
        self._handled: bytes | str | None = None
        self._emitter = Emitter(base.get("telemetry", DEFAULTS["telemetry"]), {})
        self._stopped = threading.Event()

    def load(self) -> None:
        self._handled = self._last_polled = data = read_bytes(self._shown)
        self._apply(read(self._shown, data, self._base, self._allowed_groups))

    def poll(self, *, at_once: bool = False) -> None:
        """Apply the file once two looks agree, since a half-written file is often valid."""
        try:
            content: bytes | str = read_bytes(self._path)
        except OSError as error:
            content = f"{os.fspath(self._shown)}: {error.strerror}"
        previous, self._last_polled = self._last_polled, content
        if content == self._handled or not (content == previous or at_once):
            return
        self._handled = content
        try:
            if isinstance(content, str):
                raise ConfigError(content)
            parsed = read(self._shown, content, self._base, self._allowed_groups, is_change=True)
            changed = self._apply(parsed)
        except ValueError as error:
            self._log(logging.WARNING, f"{error}; no setting was changed")
        else:
            for description in changed:
                self._log(self._emitter.notice_level(), description)

    def _log(self, level: int, reason: str) -> None:
        self._emitter.log(level, CONFIG_EVENT, {FILE: self._path, names.REASON: reason})

    def _apply(self, plan: ParsedFile) -> list[str]:
        """Change everything or nothing, and say what changed."""
        # A table that was taken out leaves its breaker running, on the defaults.
        wanted: dict[str, Any] = {
            name: GroupTable(plan.defaults, DEFAULT_SIZE, {})
            if isinstance(old, GroupTable)
            else plan.defaults
            for name, old in self._applied.items()
        }
        wanted |= plan.breakers | plan.groups
        targets = dict(self._targets)
        for name, target in targets.items():
            if isinstance(wanted[name], GroupTable) != isinstance(target, BreakerGroup):
                raise ConfigError(f"{name!r} cannot change between a breaker and a group; restart")
            if isinstance(target, CircuitBreaker):
                check_settings(changes(self._applied[name], wanted[name]), target._engine.settings)
        described = []
        for name, new in wanted.items():
            if name in targets:
                described += _update(targets[name], self._applied[name], new)
            elif name not in self._applied and (loaded := self._loaded()) is not None:
                loaded[name] = self._targets[name] = _make(name, new)
                described.append(f"{name!r} was added")
        self._applied = wanted
        return described

    def watch(self) -> None:
        _watching.add(self)
        self._stopped = threading.Event()
        start_thread(self._keep_polling, self._stopped)

    def stop(self) -> None:
        _watching.discard(self)
        self._stopped.set()

    def _keep_polling(self, stopped: threading.Event) -> None:
        # Under gevent a forked child also runs its parent's loop, which a new event ends.
        while not stopped.wait(POLL_EVERY) and self._stopped is stopped and self._targets:
            try:
                self.poll()
            except Exception as fault:
                self._emitter.fault("applying a file of settings", fault)
        if self._stopped is stopped:
            self.stop()


def _make(name: str, wanted: Any) -> CircuitBreaker | BreakerGroup:
    if not isinstance(wanted, GroupTable):
        return CircuitBreaker(name, **wanted)
    group = BreakerGroup(name, wanted.max_size, **wanted.options)
    group._apply_settings((wanted.options, Patterns(wanted.members)))
    return group


def _update(target: CircuitBreaker | BreakerGroup, old: Any, new: Any) -> list[str]:
    """Only what differs is changed, so that what code has reconfigured meanwhile stays."""
    if isinstance(target, CircuitBreaker):
        if differences := changes(old, new):
            target.reconfigure(**differences)
        return _describe(heading(target.name), differences)
    differences = changes(old.options, new.options)
    target.max_size = new.max_size
    target._apply_settings((target._options | differences, Patterns(new.members)))
    if new.max_size != old.max_size:
        differences["max_size"] = new.max_size
    described = _describe(heading(target.name, "groups"), differences)
    for pattern in old.members | new.members:
        before, after = old.members.get(pattern, {}), new.members.get(pattern, {})
        gone = dict.fromkeys(before.keys() - after.keys(), "as in its group")
        own = {key: value for key, value in after.items() if (key, value) not in before.items()}
        described += _describe(heading(pattern), own | gone)
    return described


def _describe(table: str, differences: Mapping[str, object]) -> list[str]:
    words = ", ".join(f"{key} is now {value}" for key, value in differences.items())
    return [f"{table} {words}"] if words else []


def _watch_again() -> None:
    for loader in _watching.copy():
        loader.watch()


on_fork(_watch_again)
