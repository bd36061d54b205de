"""Naming the extra that an optional part needs."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """A `with` block for importing an optional library, whose error names the extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error.name} is not installed; this part of tripwatch needs the '{extra}' extra: "
            f"tripwatch[{extra}]",
            name=error.name,
        ) from error
