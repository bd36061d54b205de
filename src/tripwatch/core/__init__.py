"""The breaker's logic, with time as an argument and no lock, clock, I/O or telemetry."""
