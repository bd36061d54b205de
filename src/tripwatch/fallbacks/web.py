"""What fallbacks know of web frameworks, none of which is imported."""

import inspect
import linecache
import re
import sys
import warnings
from functools import lru_cache
from types import FrameType
from typing import Any

_REQUESTS = {
    ("aiohttp", "BaseRequest"),
    ("django", "HttpRequest"),
    ("rest_framework", "Request"),
    ("starlette", "Request"),
}
_ROUTERS = {
    ("aiohttp", "RouteTableDef"),
    ("flask", "Scaffold"),
    ("starlette", "Router"),
    ("starlette", "Starlette"),
}
# Tracers and proxies give these headers a new value in each request.
_PER_REQUEST_HEADER = re.compile(
    r"traceparent|tracestate|b3|x-b3-.*|x-datadog-.*|sentry-trace|cf-ray|x-amz-cf-id"
    r"|x-cloud-trace-context|x-request-start|.*(trace|request|correlation)-id",
    re.IGNORECASE,
)


def _class_names(kind: type) -> set[tuple[str, str]]:
    return {(str(base.__module__).partition(".")[0], base.__name__) for base in kind.__mro__}


@lru_cache(maxsize=512)
def is_request(kind: type) -> bool:
    return not _REQUESTS.isdisjoint(_class_names(kind))


def key_for_request(request: Any) -> tuple[object, ...]:
    """Its method, URL and headers. Any header may say who is asking, or change the answer."""
    headers = request.headers
    has_body = int(headers.get("content-length") or 0) or "transfer-encoding" in headers
    if has_body or request.method not in ("GET", "HEAD"):
        raise TypeError("a request's body can be read only once")
    url = request.get_full_path() if hasattr(request, "get_full_path") else str(request.url)
    lasting = [each for each in headers.items() if not _PER_REQUEST_HEADER.fullmatch(each[0])]
    user = getattr(request, "environ", {}).get("REMOTE_USER")
    return request.method, url, user, *sorted(lasting, key=lambda header: header[0])


def key_for_flask_view(function: Any) -> tuple[object, ...] | None:
    """The key of the current request if `function` is its view, which gets it as no argument."""
    flask = sys.modules.get("flask")
    if flask is None or not flask.has_request_context():
        return None
    view = flask.current_app.view_functions.get(flask.request.endpoint)
    if kind := getattr(view, "view_class", None):
        view = getattr(kind, flask.request.method.lower(), kind.dispatch_request)
    is_view = view is not None and inspect.unwrap(view) is inspect.unwrap(function)
    return key_for_request(flask.request) if is_view else None


def head_of_flask_tuple(result: Any) -> Any:
    """A view may return a body with a status, headers or both. This stands for that response."""
    flask = sys.modules["flask"]
    try:
        # The body is left out, since Flask would serialise it, or change a response.
        empty = flask.Response(status=getattr(result[0], "status_code", None))
        return flask.current_app.make_response((empty, *result[1:]))
    except Exception:  # It is a plain value, which a decorator above turns into a response.
        return None


def is_web_response(value: object) -> bool:
    """Whether it is a server's response, on which a framework puts one user's cookies."""
    return hasattr(type(value), "set_cookie")


def sets_cookie(response: Any) -> bool:
    """Django keeps a response's cookies apart from its headers."""
    headers = getattr(response, "headers", ())
    return bool(getattr(response, "cookies", None)) or "Set-Cookie" in headers


def warn_if_above_route(frame: FrameType) -> None:
    """Look at the decorators below the one that `frame` is applying.

    A route's decorator registers the function that it is given and leaves no mark on it, so only
    the source shows that requests will not pass through the decorators above.
    """
    path = frame.f_code.co_filename
    lines = linecache.getlines(path, frame.f_globals)[frame.f_lineno - 1 :]
    if not lines or not lines[0].lstrip().startswith("@"):
        return
    for line in lines[1:]:
        if re.match(r"\s*(async +)?def ", line):
            return
        if (owner := re.match(r"\s*@(\w+)\.", line)) is None:
            continue
        router = frame.f_locals.get(owner[1], frame.f_globals.get(owner[1]))
        if not _ROUTERS.isdisjoint(_class_names(type(router))):
            message = f"this fallback never runs for requests; put it below the @{owner[1]} line"
            warnings.warn_explicit(message, RuntimeWarning, path, frame.f_lineno)
