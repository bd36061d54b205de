"""Which calls are left alone, judged by the code that makes them.

An address cannot say, since an exporter or a credential lookup can be pointed anywhere. So this
looks at the packages on the stack, whose names are public and outlast their internals.
"""

import sys
from functools import lru_cache
from types import FrameType

from opentelemetry.context import _SUPPRESS_INSTRUMENTATION_KEY, get_value

# The deepest case is a credential lookup through Azure's pipeline, at about half of this.
FRAMES = 48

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
}


def is_exempt(skip: int = 0) -> bool:
    """Whether this call must not be guarded. The nearest `skip` callers are not asked."""
    if get_value(_SUPPRESS_INSTRUMENTATION_KEY):  # OpenTelemetry's SDK sets it for every export.
        return True
    frame: FrameType | None = sys._getframe(skip + 1)
    for _ in range(FRAMES):
        if frame is None:
            break
        if (answer := _answer_for(frame.f_globals.get("__name__"))) is not None:
            return answer
        frame = frame.f_back
    return False


@lru_cache(maxsize=4096)
def _answer_for(module: str | None) -> bool | None:
    if not module:
        return None
    return _IS_EXEMPT[module] if module in _IS_EXEMPT else _answer_for(module.rpartition(".")[0])
