"""The demo still imports `setup_telemetry` from here."""

from importlib import import_module

setup_telemetry = import_module("tripwatch").setup_telemetry
