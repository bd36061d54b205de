"""`instrument` and `uninstrument`, and the variables that they read."""

import os
from functools import cache

from tripwatch._fork import ForkSafeLock
from tripwatch.auto import patches, state
from tripwatch.config.file import Path
from tripwatch.control.agent import enable_control
from tripwatch.core import checks

CONFIG = "TRIPWATCH_CONFIG"
PORT = "TRIPWATCH_PROMETHEUS_PORT"

_lock = ForkSafeLock()


def instrument(shadow: bool = True, config: Path | None = None) -> None:
    """Guard every gRPC, httpx, httpx2, requests, aiohttp and botocore client in this process.

    Each host and port gets a circuit, named like `http/api.stripe.com:443`, and so does each gRPC
    target and service, like `grpc/stock:50051/shop.Stock`. No client is imported. A second call
    starts afresh, with new circuits.

    If `OTEL_SERVICE_NAME` is set, `tripwatch status` and the other commands reach the circuits
    under that name. If `TRIPWATCH_PROMETHEUS_PORT` is set, all workers serve their metrics there.

    Args:
        shadow: Report what would be rejected, but reject nothing and apply no `timeout`.
        config: A TOML file of settings, which is followed as it changes. By default it is the one
            in `TRIPWATCH_CONFIG`, if any. A mistake in that one is logged, and not raised.

    Raises:
        ConfigError: `config` has a mistake. Nothing is changed.
        OSError: `config` cannot be read.
    """
    circuits = state.Circuits(checks.flag("shadow", shadow), config or variable(CONFIG))
    if (loader := circuits.loader) is not None:
        loader.load() if config else loader.poll(at_once=True)
    with _lock.value:
        uninstrument()
        state.circuits = circuits
        if loader is not None:
            loader.watch()
        patches.install()
    if variable("OTEL_SERVICE_NAME") or variable(PORT):
        start_control_and_metrics()


def uninstrument() -> None:
    """Stop guarding, also for the clients that already exist, and drop the circuits.

    The local commands and the Prometheus port go on serving the process's other breakers.
    """
    with _lock.value:
        circuits, state.circuits = state.circuits, None
        if circuits is not None and circuits.loader is not None:
            circuits.loader.stop()
        patches.remove()


@cache
def start_control_and_metrics() -> None:
    """Let the commands and Prometheus reach this process. It is done once, and cannot fail."""
    try:
        from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector

        # With one name for all, a command for one unnamed service would steer the others too.
        unnamed = f"unknown_service:{os.path.basename(os.getcwd())}"
        name = str(OTELResourceDetector().detect().attributes.get(SERVICE_NAME, unnamed))
        enable_control(name)
        if port := variable(PORT):
            _serve_metrics(name, port)
    except (ImportError, OSError, ValueError) as error:
        state.log(f"metrics are not served on {PORT}: {error}")
    except Exception as fault:
        state.report_fault(fault)


def _serve_metrics(service_name: str, port: str) -> None:
    from tripwatch.export.prometheus import serve_beside_global_provider

    if not (port.isdecimal() and 0 < int(port) < 65536):
        raise ValueError(f"{port!r:.50} is not a port; give a number such as 9464")
    host = variable("OTEL_EXPORTER_PROMETHEUS_HOST") or "127.0.0.1"
    serve_beside_global_provider(service_name, host, int(port))


def variable(name: str) -> str:
    return os.environ.get(name, "").strip()
