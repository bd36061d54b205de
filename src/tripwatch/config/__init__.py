"""Breakers from a TOML file."""

from tripwatch.config.file import ConfigError, load

__all__ = ["ConfigError", "load"]
