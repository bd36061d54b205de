"""Values for spans and log records that give away none of the caller's data."""

from functools import partial


def error_type_of(error: BaseException) -> str:
    """The error's class, as OpenTelemetry's `error.type` wants it."""
    kind = type(error)
    if kind.__module__ == "builtins":
        return kind.__qualname__
    return f"{kind.__module__}.{kind.__qualname__}"


def function_name(function: object) -> str:
    """The qualified name. A repr would show a partial's arguments or an object's fields."""
    while isinstance(function, partial):
        function = function.func
    name = getattr(function, "__qualname__", None) or type(function).__qualname__
    module = getattr(function, "__module__", None)
    return f"{module}.{name}" if module else name
