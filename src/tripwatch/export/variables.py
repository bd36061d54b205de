"""What the `OTEL_*` variables ask for.

A choice that is not known is ignored with a warning, as OpenTelemetry's specification says. But an
exporter logs a header or an address that it cannot use, secrets and all. So those are refused here
first, and no error repeats their values.
"""

import logging
import os
import re
from collections.abc import Collection
from contextlib import suppress
from importlib.metadata import entry_points
from urllib.parse import unquote, urlsplit

from tripwatch.telemetry import names

GRPC, HTTP = "grpc", "http/protobuf"

_HEADER = re.compile(r'[\w.-]+ *=(?:(?![";\\])[ -~])*', re.ASCII)
_PRINTABLE = re.compile("[ -~]*")
_log = logging.getLogger(names.SCOPE)


def exporter_names(signal: str) -> list[str]:
    """The entry points of the exporters that the environment names for this signal."""
    installed = entry_points(group=f"opentelemetry_{signal}_exporter").names
    chosen = _choices(f"OTEL_{signal.upper()}_EXPORTER", {"none", "otlp", *installed})
    if not chosen and _setting(signal, "ENDPOINT")[1]:
        chosen = ["otlp"]
    return [_otlp(signal) if name == "otlp" else name for name in chosen if name != "none"]


def prometheus_address() -> tuple[str, int]:
    port = os.environ.get("OTEL_EXPORTER_PROMETHEUS_PORT", "").strip() or "9464"
    if not (re.fullmatch("[0-9]{1,5}", port) and 0 < int(port) < 65536):
        _log.warning("OTEL_EXPORTER_PROMETHEUS_PORT=%.50r is ignored: give a port's number", port)
        port = "9464"
    return os.environ.get("OTEL_EXPORTER_PROMETHEUS_HOST") or "127.0.0.1", int(port)


def _choices(variable: str, known: Collection[str]) -> list[str]:
    given = dict.fromkeys(os.environ.get(variable, "").lower().replace(",", " ").split())
    for name in given.keys() - known:
        _log.warning("%s=%.50r is ignored: use one of %s", variable, name, ", ".join(sorted(known)))
    return [name for name in given if name in known]


def _otlp(signal: str) -> str:
    variable, endpoint = _setting(signal, "ENDPOINT")
    usual = GRPC if endpoint.rstrip("/").endswith(":4317") else HTTP
    protocol, *_ = _choices(_setting(signal, "PROTOCOL")[0], (GRPC, HTTP)) or [usual]
    if endpoint:
        _check_endpoint(variable, endpoint, protocol)
    _check_headers(*_setting(signal, "HEADERS"))
    return "otlp_proto_grpc" if protocol == GRPC else "otlp_proto_http"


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
