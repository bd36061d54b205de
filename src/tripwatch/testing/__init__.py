"""Help for testing code that uses a breaker, and adapters."""

from tripwatch.testing.capture import CapturedTelemetry, capture_telemetry
from tripwatch.testing.clock import FakeClock
from tripwatch.testing.contract import AdapterContract

__all__ = ["AdapterContract", "CapturedTelemetry", "FakeClock", "capture_telemetry"]
