"""Which gRPC and HTTP statuses mean that the dependency is unhealthy."""

GRPC_FAILURES = frozenset({"UNAVAILABLE", "RESOURCE_EXHAUSTED", "INTERNAL", "UNKNOWN", "DATA_LOSS"})
GRPC_TIMEOUT = "DEADLINE_EXCEEDED"


def is_http_failure(status: int) -> bool:
    """Whether a status is the server's fault: a 429, or any 5xx but 501."""
    return status == 429 or (status >= 500 and status != 501)
