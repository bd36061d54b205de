"""Patching each client's classes when the application imports it, and taking the patches off."""

import re
import sys
from collections.abc import Iterator
from functools import partial
from operator import attrgetter
from types import ModuleType
from typing import Any

import wrapt

from tripwatch._fork import ForkSafeLock
from tripwatch.auto import callers, grpc, http, state
from tripwatch.auto.wrappers import Function

# By module and method, what makes the method's replacement. Each is the layer of its library that
# reaches the network, so it covers subclasses, proxies and older clients, and no mock or test app.
PATCHES: dict[str, dict[str, Function]] = http.PATCHES | grpc.PATCHES

# The first version that each adapter suits, and the first that it may not, as in the extras.
_URLLIB3 = {"urllib3": ((2, 2, 1), (3,))}
VERSIONS: dict[str, dict[str, tuple[tuple[int, ...], tuple[int, ...]]]] = {
    "httpx": {"httpx": ((0, 27), (1,))},
    "httpx2": {"httpx2": ((2, 18), (3,))},
    "requests": {"requests": ((2, 32, 2), (3,)), **_URLLIB3},
    "aiohttp": {"aiohttp": ((3, 12), (4,))},
    "botocore.client": {"botocore": ((1, 45), (2,)), **_URLLIB3},
}

_lock = ForkSafeLock()
_awaited: set[str] = set()
_patched: dict[str, ModuleType] = {}


def install() -> None:
    for name in set(callers.CREDENTIAL_LIBRARIES) - _awaited:
        _awaited.add(name)
        wrapt.register_post_import_hook(callers.imported_credential_libraries.add, name)
    for name in PATCHES.keys() - _awaited:
        _awaited.add(name)
        wrapt.register_post_import_hook(partial(_patch, name), name)


def remove() -> None:
    """A patch that another library has since wrapped must stay. It passes every call through."""
    with _lock.value:
        while _patched:
            for _, holder, attribute, method in _methods(*_patched.popitem()):
                if getattr(method, "tripwatch_patch", None) == id(method):
                    setattr(holder, attribute, method.__wrapped__)


def _patch(name: str, module: ModuleType) -> None:
    """This runs inside the application's `import`, which must not fail because of it."""
    try:
        with _lock.value:
            _awaited.discard(name)
            # httpx2 can be made to answer to the name httpx.
            if state.circuits is None or name in _patched or module.__name__ != name:
                return None
            if problem := _unsuitable_version(name):
                return state.log(f"{name.partition('.')[0]} is not guarded: {problem}")
            for replace, holder, attribute, method in list(_methods(name, module)):
                patch: Any = replace(method)
                patch.tripwatch_patch = id(patch)  # A wrapper's copy of this will not match.
                setattr(holder, attribute, patch)
            _patched[name] = module
    except Exception as fault:
        state.report_fault(fault)


def _methods(name: str, module: ModuleType) -> Iterator[tuple[Any, Any, str, Any]]:
    """Each method's row of `PATCHES`, the object and the attribute that hold it, and the method.

    Ours go beneath any of wrapt's wrappers, since OpenTelemetry removes only the outermost one.
    """
    for path, replace in PATCHES[name].items():
        class_path, _, attribute = path.rpartition(".")
        holder = attrgetter(class_path)(module)
        method = vars(holder)[attribute]
        while isinstance(method, wrapt.FunctionWrapper):
            holder, attribute, method = method, "__wrapped__", method.__wrapped__
        yield replace, holder, attribute, method


def _unsuitable_version(name: str) -> str | None:
    for package, (first, limit) in VERSIONS.get(name, {}).items():
        found = sys.modules[package].__version__
        if not first <= tuple(map(int, re.findall(r"\d+", found))) < limit:
            wanted = ".".join(map(str, first))
            return f"it needs {package}>={wanted},<{limit[0]}, and {found} is installed"
    return None
