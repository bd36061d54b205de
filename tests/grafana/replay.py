"""Drives a real breaker through minutes of fake time, and asks promtool about its samples."""

import contextlib
import subprocess
from collections import defaultdict

import yaml
from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import MeterProvider
from prometheus_client import CollectorRegistry

from tests.grafana.board import RULES_FILE
from tests.support import require
from tripwatch import CircuitBreaker, RejectedError, Telemetry
from tripwatch.testing import FakeClock

CIRCUIT = '{job="shop", circuit_breaker_name="payments"}'


def call(breaker, *, ok, times=1):
    for _ in range(times):
        with contextlib.suppress(RejectedError):
            permit = breaker.admit()
            permit.succeed() if ok else permit.fail(ConnectionError())


def record(each_second, *, minutes, interval, instances=1, first_sample=0, missed=(), **options):
    """Run `each_second(second, breaker)` and return promtool's input series.

    Scrapes fail at the seconds in `missed`.
    """
    clock, registry = FakeClock(), CollectorRegistry()
    meters = MeterProvider([PrometheusMetricReader(registry=registry)], shutdown_on_exit=False)
    telemetry = Telemetry(meter_provider=meters, spans=False, durations=False)
    breaker = CircuitBreaker("payments", clock=clock, telemetry=telemetry, **options)
    series = defaultdict(dict)
    trip_second = {0: 0}

    for second in range(minutes * 60 + 1):
        if second % interval == 0 and second >= first_sample:
            for family in registry.collect():
                for sample in family.samples:
                    value = sample.value
                    if "last_opened" in sample.name:
                        # That gauge reads the wall clock, while promtool's time starts at 0.
                        value = trip_second.setdefault(value, second - 1)
                    labels = "".join(f',{k}="{v}"' for k, v in sample.labels.items() if v)
                    series[sample.name, labels][second] = "stale" if second in missed else value
        each_second(second, breaker)
        clock.advance(1)

    seconds = range(0, minutes * 60 + 1, interval)
    return [
        {
            "series": f'{name}{{job="shop",instance="i{instance}"{labels}}}',
            "values": " ".join(str(values.get(second, "_")) for second in seconds),
        }
        for (name, labels), values in series.items()
        for instance in range(instances)
    ]


def expect(expr, second, value, labels=CIRCUIT):
    """`expr` has this value for the circuit at that time, or no result if it is None."""
    samples = [] if value is None else [{"labels": labels, "value": value}]
    return {"expr": expr, "eval_time": f"{second}s", "exp_samples": samples}


def promtool_test(folder, series, interval, expectations):
    require("promtool")
    test = {"interval": f"{interval}s", "input_series": series, "promql_expr_test": expectations}
    document = {"rule_files": [str(RULES_FILE)], "evaluation_interval": "15s", "tests": [test]}
    (folder / "test.yaml").write_text(yaml.safe_dump(document))
    run = subprocess.run(
        ["promtool", "test", "rules", folder / "test.yaml"], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
