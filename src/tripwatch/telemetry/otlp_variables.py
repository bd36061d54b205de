"""What the `OTEL_*` variables ask of OTLP export.

An exporter logs a header or an address that it cannot use, secrets and all. So those are refused
here first, and no error repeats their values.
"""

import os
import re
from contextlib import suppress
from urllib.parse import unquote, urlsplit

GRPC, HTTP = "grpc", "http/protobuf"

_HEADER = re.compile(r'[\w.-]+ *=(?:(?![";\\])[ -~])*', re.ASCII)
_PRINTABLE = re.compile("[ -~]*")


def protocols() -> dict[str, str]:
    """Map each signal that the environment sends over OTLP to its protocol."""
    found = {}
    for signal in ("traces", "metrics", "logs"):
        endpoint_variable, endpoint = _setting(signal, "ENDPOINT")
        variable = f"OTEL_{signal.upper()}_EXPORTER"
        exporter = os.environ.get(variable, "").strip().lower() or ("otlp" if endpoint else "none")
        if exporter == "none":
            continue
        if exporter != "otlp":
            raise ValueError(f"{variable}={exporter!r}: setup_telemetry knows 'otlp' and 'none'")
        variable, protocol = _setting(signal, "PROTOCOL")
        protocol = protocol.strip() or (GRPC if endpoint.rstrip("/").endswith(":4317") else HTTP)
        if protocol not in (GRPC, HTTP):
            raise ValueError(f"{variable}={protocol!r}: use {HTTP!r} or {GRPC!r}")
        if endpoint:
            _check_endpoint(endpoint_variable, endpoint, protocol)
        _check_headers(*_setting(signal, "HEADERS"))
        found[signal] = protocol
    return found


def _setting(signal: str, suffix: str) -> tuple[str, str]:
    """The variable that applies to this signal, and its value."""
    variable = f"OTEL_EXPORTER_OTLP_{signal.upper()}_{suffix}"
    if not os.environ.get(variable):
        variable = f"OTEL_EXPORTER_OTLP_{suffix}"
    return variable, os.environ.get(variable, "")


def _check_endpoint(variable: str, endpoint: str, protocol: str) -> None:
    if protocol == GRPC and "@" in endpoint:
        raise ValueError(
            f"{variable} holds credentials, which gRPC does not take from an address: "
            "move them to OTEL_EXPORTER_OTLP_HEADERS"
        )
    if protocol == HTTP and not _is_url(endpoint):
        raise ValueError(f"{variable} is not a URL: give one such as http://collector:4318")


def _is_url(text: str) -> bool:
    with suppress(ValueError):
        url = urlsplit(text)
        is_whole = url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
        return is_whole and not re.search(r"\s", text)
    return False


def _check_headers(variable: str, headers: str) -> None:
    for number, entry in enumerate(headers.split(","), start=1):
        is_sound = _HEADER.fullmatch(entry.strip()) and _PRINTABLE.fullmatch(unquote(entry).strip())
        if entry.strip() and not is_sound:
            raise ValueError(
                f"entry {number} of {variable} is not a header: write name=value in printable "
                'ASCII, with commas between entries, and percent-encode any , ; " or \\'
            )
