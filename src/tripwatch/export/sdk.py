"""All that tripwatch knows of the OpenTelemetry SDK's private parts. A test checks each one."""

import threading
from typing import Any


def is_unset(provider: object) -> bool:
    """Whether this is the proxy that the API hands out until a provider is set."""
    kind = type(provider)
    return kind.__module__.startswith("opentelemetry.") and "Proxy" in kind.__name__


def reset_metrics(provider: Any) -> None:
    """Make a forked child count from zero, so that the processes' totals add up.

    The SDK lets a child inherit its sums, and its locks too, which a thread of the parent may
    have held at the fork.
    """
    consumer = provider._measurement_consumer
    consumer._lock = threading.Lock()
    for reader, storage in consumer._reader_storages.items():
        storage._lock = threading.RLock()
        storage._instrument_view_instrument_matches.clear()
        if hasattr(reader, "_export_lock"):
            reader._export_lock = threading.Lock()


def reset_prometheus(reader: Any) -> None:
    """Drop what the parent had collected, which names the parent as its instance."""
    reader._collector._target_info = None
    reader._collector._metrics_datas.clear()
