"""Guarding every client of a service, with no change to the code that uses them."""

from tripwatch.auto.setup import instrument, uninstrument

__all__ = ["instrument", "uninstrument"]
