"""Naming the extra that an optional part needs."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Put around the imports of an optional library."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error.name} is not installed; this part of tripwatch needs the '{extra}' extra: "
            f"tripwatch[{extra}]",
            name=error.name,
        ) from error
