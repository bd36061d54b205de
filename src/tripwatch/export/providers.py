"""The resource and the meter provider of one worker among several."""

import inspect
import os
import socket
from collections.abc import Sequence

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import MetricReader
from opentelemetry.sdk.metrics.view import View
from opentelemetry.sdk.resources import SERVICE_INSTANCE_ID, SERVICE_NAME, Resource

from tripwatch._fork import on_fork
from tripwatch.telemetry import names, sdk

SERIES_LIMIT = 20_000
"""For each of tripwatch's instruments. The application's own keep the SDK's limit."""


def create_resource(service_name: str) -> Resource:
    resource = Resource.create({SERVICE_NAME: service_name})
    # A platform gives all the workers in a container one id, and their series would be mixed up.
    instance = resource.attributes.get(SERVICE_INSTANCE_ID) or socket.gethostname()
    resource = resource.merge(Resource({SERVICE_INSTANCE_ID: f"{instance!s}-{os.getpid()}"}))
    on_fork(lambda: sdk.rename_instance(resource, f"{instance!s}-{os.getpid()}"))
    return resource


def meter_provider(readers: Sequence[MetricReader], resource: Resource) -> MeterProvider:
    """Its caller shuts it down."""
    views = []
    if "aggregation_cardinality_limit" in inspect.signature(View).parameters:  # Or it has no limit.
        views.append(View(meter_name=names.SCOPE, aggregation_cardinality_limit=SERIES_LIMIT))
    provider = MeterProvider(readers, resource, shutdown_on_exit=False, views=views)
    on_fork(lambda: sdk.reset_metrics(provider))
    return provider
