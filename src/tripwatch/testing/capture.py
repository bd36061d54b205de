"""Reading a breaker's signals in a test."""

from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import structlog
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader, Metric
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_ON
from structlog.testing import LogCapture

from tripwatch.fallbacks import names as fallback_names
from tripwatch.telemetry import names
from tripwatch.telemetry.config import Telemetry
from tripwatch.telemetry.instruments import ObservedCounter, Source
from tripwatch.telemetry.limiter import SeriesLabels
from tripwatch.telemetry.metrics import Meters, meters_for
from tripwatch.telemetry.providers import GLOBAL_LOGS, GLOBAL_TRACES

_KNOWN_NAMES = {
    name
    for module in (names, fallback_names)
    for key, name in vars(module).items()
    if key.isupper()
}


class _CaptureMeters(Meters):
    """Leaves out what other tests did, and the breakers that they left behind."""

    def __init__(self, provider: MeterProvider) -> None:
        self._earlier: set[SeriesLabels] = set()
        self._new_names: set[object] = set()
        super().__init__(provider)

    def start(self) -> None:
        for source in super().sources():
            self._earlier.add(source.labels)
            for instrument in source.instruments:
                if isinstance(counter := self.observed[instrument], ObservedCounter):
                    counter.last_read[source] = dict(instrument.read(source.totals))

    def sources(self) -> list[Source]:
        sources = super().sources()
        new = {each.labels for each in sources} - self._earlier
        self._new_names.update(map(_name, new))
        return [s for s in sources if s.labels in new or _name(s.labels) not in self._new_names]


def _name(labels: SeriesLabels) -> object:
    return labels.fields.get(names.NAME, labels.fields.get(fallback_names.QUEUE_NAME))


class CapturedTelemetry:
    """Signals as the real SDK and structlog produced them.

    Attributes:
        tracer_provider: For the test's own spans.
        meter_provider: For the test's own instruments.
        telemetry: Sends the signals of a breaker that is given it here.
    """

    def __init__(self) -> None:
        self._exporter = InMemorySpanExporter()
        self._reader = InMemoryMetricReader()
        self._log = LogCapture()
        self.tracer_provider = TracerProvider(ALWAYS_ON, shutdown_on_exit=False)
        self.tracer_provider.add_span_processor(SimpleSpanProcessor(self._exporter))
        self.meter_provider = MeterProvider([self._reader], shutdown_on_exit=False)
        self._meters = _CaptureMeters(self.meter_provider)
        self._final_metrics: dict[str, Metric] | None = None
        logger = structlog.wrap_logger(
            structlog.ReturnLogger(),
            processors=[structlog.contextvars.merge_contextvars, self._log],
            wrapper_class=structlog.make_filtering_bound_logger(0),
        )
        self.telemetry = Telemetry(self.tracer_provider, self.meter_provider, logger)

    @property
    def spans(self) -> list[ReadableSpan]:
        """The spans that have ended."""
        return list(self._exporter.get_finished_spans())

    @property
    def logs(self) -> list[MutableMapping[str, Any]]:
        """Each record is a dict, with `event` and `log_level`."""
        return list(self._log.entries)

    @property
    def metrics(self) -> dict[str, Metric]:
        """A fresh collection, by instrument name. After the capture, its last one."""
        if self._final_metrics is not None:
            return self._final_metrics
        data = self._reader.get_metrics_data()
        return {
            metric.name: metric
            for resource in (data.resource_metrics if data else ())
            for scope in resource.scope_metrics
            for metric in scope.metrics
        }

    def value(self, instrument: str, /, **attributes: object) -> float:
        """The sum of the matching points: `value("calls", name="prices", outcome="failure")`.

        Names may leave out `circuit_breaker.`. A counter gives its growth during the capture,
        and a histogram its count.
        """
        metrics = self.metrics
        metric = metrics.get(instrument) or metrics.get(names.PREFIX + instrument)
        if metric is None and not {instrument, names.PREFIX + instrument} & _KNOWN_NAMES:
            raise ValueError(f"there is no instrument {instrument!r}; give one such as 'calls'")
        points: Any = metric.data.data_points if metric else ()
        return sum(
            point.value if hasattr(point, "value") else point.count
            for point in points
            if all(
                point.attributes.get(label, point.attributes.get(names.PREFIX + label)) == wanted
                for label, wanted in attributes.items()
            )
        )


@contextmanager
def capture_telemetry() -> Iterator[CapturedTelemetry]:
    """Capture the signals of breakers that use the global providers, whenever they were made.

    OpenTelemetry's and structlog's own globals are not touched.
    """
    captured, meters = CapturedTelemetry(), meters_for(None)
    tracer = captured.tracer_provider.get_tracer(names.SCOPE)
    meters.prune()
    meters.set_mirrors(*meters.mirrors, captured._meters)
    captured._meters.start()
    try:
        with (
            patch.multiple(GLOBAL_TRACES, tracer=tracer, is_unknown=False),
            patch.multiple(GLOBAL_LOGS, logger=captured.telemetry.logger, drops_debug_under=False),
        ):
            yield captured
    finally:
        captured._final_metrics = captured.metrics
        meters.set_mirrors(*(each for each in meters.mirrors if each is not captured._meters))
