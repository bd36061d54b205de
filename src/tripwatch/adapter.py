"""Helpers for writing an adapter. With `Permit`, they are all that the built-in adapters use."""

from tripwatch._extras import needs_extra
from tripwatch._fork import PerProcess
from tripwatch._gc import run_outside_gc
from tripwatch.breaker.classify import came_from_dependency
from tripwatch.breaker.errors import recast
from tripwatch.breaker.group import Breakers, check_breakers
from tripwatch.breaker.grpc_statuses import grpc_retry_after, is_grpc_client_fault, is_grpc_failure
from tripwatch.breaker.statuses import is_http_failure, retry_after
from tripwatch.core.checks import known_options, printable
from tripwatch.core.checks import sync_function as check_function
from tripwatch.telemetry.config import Fields

__all__ = [
    "Breakers",
    "Fields",
    "PerProcess",
    "came_from_dependency",
    "check_breakers",
    "check_function",
    "grpc_retry_after",
    "is_grpc_client_fault",
    "is_grpc_failure",
    "is_http_failure",
    "known_options",
    "needs_extra",
    "printable",
    "recast",
    "retry_after",
    "run_outside_gc",
]
