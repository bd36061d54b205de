"""Every public class, function and option explains itself in `help()`."""

import importlib
import inspect
import re

import pytest

MODULES = [
    *("tripwatch", "tripwatch.adapter", "tripwatch.config", "tripwatch.fallbacks"),
    *("tripwatch.fleet", "tripwatch.grpc", "tripwatch.grpc.aio", "tripwatch.telemetry"),
    *("tripwatch.testing", "tripwatch.http.aiohttp", "tripwatch.http.botocore"),
    *("tripwatch.http.httpx", "tripwatch.http.requests"),
]


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("tripwatch")


def public_things(module):
    for name in module.__all__:
        thing = getattr(module, name)
        if (inspect.isclass(thing) or inspect.isfunction(thing)) and is_ours(thing):
            yield name, thing


def own_text(thing):
    """Without what Python makes up for a dataclass, or takes from another library's class."""
    sources = filter(is_ours, thing.__mro__) if inspect.isclass(thing) else [thing]
    texts = (each.__doc__ or "" for each in sources)
    return "\n".join(text for text in texts if not re.match(r"\w+\(.*\)$", text))


def options_of(thing):
    if inspect.isclass(thing) and (issubclass(thing, BaseException) or not is_ours(thing.__init__)):
        return []
    parameters = inspect.signature(thing).parameters.values()
    return [each.name for each in parameters if each.default is not each.empty]


def unexplained(name, thing):
    if not (text := own_text(thing)):
        yield name
    for option in options_of(thing):
        if not re.search(rf"\b{option}\b", text):
            yield f"{name}({option}=)"
    for member, value in vars(thing).items() if inspect.isclass(thing) else ():
        is_method = inspect.isfunction(value) or isinstance(value, property)
        is_public = not member.startswith(("_", "test_"))
        overrides = any(hasattr(base, member) for base in thing.__bases__)
        if is_method and is_public and not overrides and not value.__doc__:
            yield f"{name}.{member}"


@pytest.mark.parametrize("module", MODULES)
def test_everything_public_has_help(module):
    things = list(public_things(importlib.import_module(module)))
    assert things
    assert [gap for name, thing in things for gap in unexplained(name, thing)] == []
