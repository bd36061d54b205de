"""Breakers from a TOML file."""

from tripwatch.config.file import ConfigError
from tripwatch.config.loader import load

__all__ = ["ConfigError", "load"]
