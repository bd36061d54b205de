"""Which gRPC and HTTP statuses mean that the dependency is unwell."""

GRPC_FAILURES = frozenset({"UNAVAILABLE", "RESOURCE_EXHAUSTED", "INTERNAL", "UNKNOWN", "DATA_LOSS"})
GRPC_TIMEOUT = "DEADLINE_EXCEEDED"


def is_http_failure(status: int) -> bool:
    return status == 429 or (status >= 500 and status != 501)
