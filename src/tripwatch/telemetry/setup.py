"""The demo still imports `setup_telemetry` from here."""

from tripwatch import setup_telemetry

__all__ = ["setup_telemetry"]
