"""Real breakers under traffic on a fake clock, sampled through the real Prometheus exporter."""

import heapq
import itertools
from collections import defaultdict
from typing import NamedTuple
from unittest import mock

from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import MeterProvider
from prometheus_client import CollectorRegistry

from tripwatch import CircuitBreaker, RejectedError, Telemetry
from tripwatch.testing import FakeClock


class Answer(NamedTuple):
    """What a dependency does with one call."""

    error: Exception | None = None
    seconds: float = 0.02


def healthy(second):
    return Answer()


class Simulation:
    """Times are seconds from its start, which the wall clock gives as `epoch`."""

    def __init__(self, *, minutes, interval, epoch=0):
        self.length, self.interval, self.epoch = minutes * 60, interval, epoch
        self.clock = FakeClock()
        self.series = defaultdict(dict)
        """The samples of each series, by second. A series is a metric's name and its labels."""
        self.calls = defaultdict(list)
        """The truth: for each circuit, when each call came and whether it was rejected."""
        self._events = []
        self._order = itertools.count()

    def at(self, second, action):
        heapq.heappush(self._events, (second, next(self._order), action))

    def every(self, seconds, action, *, start=0, end=None):
        def repeat(count=0):
            action()
            if (following := start + (count + 1) * seconds) <= (end or self.length):
                self.at(following, lambda: repeat(count + 1))

        self.at(start, repeat)

    def run(self):
        with mock.patch("time.time", lambda: self.epoch + self.clock()):
            while self._events and self._events[0][0] <= self.length:
                second, _, action = heapq.heappop(self._events)
                self.clock.advance(max(0, second - self.clock()))
                action()
        return self

    def rejections(self, name, start, end):
        """The circuit's true rejections a second in that period, and their share of its calls."""
        calls = [rejected for second, rejected in self.calls[name] if start <= second < end]
        return sum(calls) / (end - start), sum(calls) / len(calls)


class Process:
    """One process. With several `instances` it stands for that many, which all do the same."""

    def __init__(self, simulation, job, *instances, start=0, end=None, durations=True, **labels):
        self._simulation, self._end = simulation, end
        self._targets = [{"job": job, "instance": each, **labels} for each in instances]
        self._registry = CollectorRegistry()
        reader = PrometheusMetricReader(disable_target_info=True, registry=self._registry)
        meters = MeterProvider([reader], shutdown_on_exit=False)
        self._telemetry = Telemetry(meter_provider=meters, spans=False, durations=durations)
        self._breakers = []
        self._samples = {}
        simulation.every(simulation.interval, self._sample, start=start, end=end)

    def breaker(self, name, *, rate=0, dependency=healthy, **options):
        """A breaker that gets `rate` calls a second, which `dependency(second)` answers."""
        simulation = self._simulation
        breaker = CircuitBreaker(name, clock=simulation.clock, telemetry=self._telemetry, **options)
        self._breakers.append(breaker)
        if rate:
            first = 0.5 / rate
            simulation.every(
                1 / rate, lambda: self._call(breaker, dependency), start=first, end=self._end
            )
        return breaker

    def _call(self, breaker, dependency):
        simulation, now = self._simulation, self._simulation.clock()
        try:
            permit = breaker.admit()
        except RejectedError:
            permit = None
        else:
            error, seconds = dependency(now)
            simulation.at(now + seconds, lambda: permit.fail(error) if error else permit.succeed())
        simulation.calls[breaker.name] += [(now, permit is None)] * len(self._targets)

    def _sample(self):
        second = round(self._simulation.clock())
        for family in self._registry.collect():
            for sample in family.samples:
                self._samples_of(sample)[second] = sample.value

    def _samples_of(self, sample):
        key = sample.name, tuple(sample.labels.items())
        if key not in self._samples:
            self._samples[key] = {}
            for target in self._targets:
                labels = {**target, **sample.labels}.items()
                labels = tuple((label, value) for label, value in labels if value)
                self._simulation.series[sample.name, labels] = self._samples[key]
        return self._samples[key]


def series_text(metric, labels):
    """A series as PromQL and OpenMetrics write it."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"'})
    pairs = ",".join(f'{label}="{value.translate(escapes)}"' for label, value in labels)
    return f"{metric}{{{pairs}}}"
