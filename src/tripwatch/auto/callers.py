"""Which calls are left alone, judged by the code that makes them.

An address cannot say, since an exporter or a credential lookup can be pointed anywhere. So this
looks at the packages on the stack, whose names are public and outlast their internals.
"""

import sys
from typing import Any

from opentelemetry.context import _SUPPRESS_INSTRUMENTATION_KEY, get_current

from tripwatch.http.exchange import in_adapter

SUPPRESSED = _SUPPRESS_INSTRUMENTATION_KEY
adapters_request = in_adapter.get

# The deepest case is a credential lookup through Azure's pipeline, at about half of this.
FRAMES = 48
MAX_MODULES = 4096

# Only these look up credentials through httpx or aiohttp.
CREDENTIAL_LIBRARIES = "aiobotocore", "azure.identity", "google.auth", "msal"
imported_credential_libraries: set[object] = set()

# The nearest caller that says True or False decides. A module has its package's answer, unless it
# has a row of its own.
_IS_EXEMPT: dict[str, bool | None] = {
    "opentelemetry.exporter": True,
    # Credential lookups. Google's transports also carry the application's own requests.
    "botocore.credentials": True,
    "botocore.tokens": True,
    "aiobotocore.credentials": True,
    "aiobotocore.tokens": True,
    "azure.identity": True,
    "msal": True,
    "google.oauth2": True,
    "google.auth": True,
    "google.auth.transport": None,
    "google.auth.aio.transport": None,
    # An adapter is already guarding this call, unless an upload's own code makes it.
    "tripwatch.http": True,
    "tripwatch.http.exchange": False,
    "tripwatch.http.httpx_exchange": False,
    "tripwatch.http.urllib3_hooks": False,
    "tripwatch.grpc.sync": True,
    "tripwatch.grpc.lazy_stream": True,
    "tripwatch.grpc.aio": True,
    # Whatever runs the event loop is not the caller of its tasks.
    "asyncio.events": False,
    "asyncio.runners": False,
}


_undecided: set[str | None] = set()
"""The modules met so far that have no answer."""


def is_suppressed() -> object:
    """OpenTelemetry's SDK suppresses instrumentation for every export."""
    return get_current().get(SUPPRESSED)


def is_httpx_exempt() -> object:
    """Reading the stack is costly, so it is left out where it could find nothing."""
    return is_exempt(1) if imported_credential_libraries or adapters_request() else is_suppressed()


def is_exempt(skip: int = 0) -> bool:
    """Whether this call must not be guarded. The nearest `skip` callers are not asked."""
    if is_suppressed():
        return True
    frame: Any = sys._getframe(skip + 1)
    for _ in range(FRAMES):
        if (module := frame.f_globals.get("__name__")) not in _undecided:
            if (answer := _answer_for(module)) is not None:
                return answer
            if len(_undecided) < MAX_MODULES:
                _undecided.add(module)
        if (frame := frame.f_back) is None:
            break
    return False


def _answer_for(module: str | None) -> bool | None:
    while module and module not in _IS_EXEMPT:
        module = module.rpartition(".")[0]
    return _IS_EXEMPT[module] if module else None
