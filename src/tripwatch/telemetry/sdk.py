"""The private parts of the OpenTelemetry SDK and of prometheus_client that tripwatch uses.

A test checks each one.
"""

import threading
from typing import Any


def is_unset(provider: object) -> bool:
    """Whether this is the proxy that the API hands out until a provider is set."""
    kind = type(provider)
    return kind.__module__.startswith("opentelemetry.") and "Proxy" in kind.__name__


def reset_metrics(provider: Any, scope: str | None = None) -> None:
    """Make a forked child count from zero, so that the processes' totals add up.

    The SDK lets a child inherit its sums, and its locks too, which a thread of the parent may
    have held at the fork. With a `scope`, only that meter's instruments are reset.
    """
    if (consumer := getattr(provider, "_measurement_consumer", None)) is None:
        return  # It is not the SDK's provider.
    consumer._lock = threading.Lock()
    for reader, storage in consumer._reader_storages.items():
        storage._lock = threading.RLock()
        sums = storage._instrument_view_instrument_matches
        for instrument in list(sums):
            if scope in (None, instrument.instrumentation_scope.name):
                del sums[instrument]
        if hasattr(reader, "_export_lock"):
            reader._export_lock = threading.Lock()


def rename_instance(resource: Any, instance_id: str) -> None:
    """In place, since providers take no other resource. Later SDKs then choose a random id."""
    resource._attributes = {**resource.attributes, "service.instance.id": instance_id}


def reset_prometheus(reader: Any, registry: Any) -> None:
    """Do what `reset_metrics` does for the reader, and for the metrics in prometheus_client."""
    # What the parent had collected names the parent as its instance.
    reader._collector._target_info = None
    reader._collector._metrics_datas.clear()
    registry._lock = threading.Lock()
    for collector in registry._collector_to_names:
        if not hasattr(collector, "_metric_init"):  # It is a custom collector.
            continue
        for metric in (collector, *getattr(collector, "_metrics", {}).values()):
            for part in metric, getattr(metric, "_value", metric):
                if hasattr(part, "_lock"):
                    part._lock = threading.Lock()
            if metric._type in ("counter", "histogram", "summary") and metric._is_observable():
                metric._metric_init()
