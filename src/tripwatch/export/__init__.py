"""Setting up OpenTelemetry, Prometheus and structlog for an application that has no set-up."""
