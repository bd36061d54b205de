"""Drives a real breaker through minutes of fake time, and asks promtool about its samples."""

import contextlib
import json
import subprocess
from functools import partial

from tests.grafana.board import RULES
from tests.grafana.simulation import Process, Simulation, series_text
from tests.support import require
from tripwatch import RejectedError

CIRCUIT = '{job="shop", circuit_breaker_name="payments"}'


def call(breaker, *, ok, times=1, error=ConnectionError):
    for _ in range(times):
        with contextlib.suppress(RejectedError):
            permit = breaker.admit()
            permit.succeed() if ok else permit.fail(error())


def record(each_second, *, minutes, interval, instances=1, workers=(), **options):
    """Run `each_second(second, breaker)` and return promtool's input series.

    `workers` has such a function for each further worker of the same instances.
    """
    simulation = Simulation(minutes=minutes, interval=interval)
    first_sample, last_sample = options.pop("first_sample", 0), options.pop("last_sample", None)
    missed = options.pop("missed", ())
    for slot, action in enumerate((each_second, *workers)):
        process = Process(
            simulation,
            "shop",
            *(f"i{number}" for number in range(instances)),
            start=first_sample,
            end=last_sample,
            durations=False,
            worker_slot=str(slot),
        )
        breaker = process.breaker("payments", **options)
        for second in range(minutes * 60):
            simulation.at(second + 0.5, partial(action, second, breaker))
    return promtool_series(simulation.run(), missed)


def promtool_series(simulation, missed=()):
    """Scrapes fail at the seconds in `missed`."""
    seconds = range(0, simulation.length + 1, simulation.interval)
    return [
        {
            "series": series_text(*key),
            "values": " ".join(
                "stale" if at in missed else str(values.get(at, "_")) for at in seconds
            ),
        }
        for key, values in simulation.series.items()
    ]


def expect(expr, second, value, labels=CIRCUIT):
    """`expr` has this value for the circuit at that time, or no result if it is None."""
    samples = [] if value is None else [{"labels": labels, "value": value}]
    return {"expr": expr, "eval_time": f"{second}s", "exp_samples": samples}


def expect_alert(name, second, summary, **labels):
    """The alert is firing at that time, once, with this summary."""
    [rule] = (each for each in RULES if each["alert"] == name)
    alert = {
        "exp_labels": {"job": "shop", **labels, **rule["labels"]},
        "exp_annotations": {**rule["annotations"], "summary": summary},
    }
    return {"alertname": name, "eval_time": f"{second}s", "exp_alerts": [alert]}


def promtool_test(folder, series, interval, expectations=(), alerts=()):
    require("promtool")
    test = {
        "interval": f"{interval}s",
        "input_series": series,
        "promql_expr_test": list(expectations),
        "alert_rule_test": list(alerts),
    }
    # Evaluating rules is most of promtool's time, so it gets only those that are asked about.
    asked = str([expectations, alerts])
    group = {"name": "tripwatch", "rules": [rule for rule in RULES if rule["alert"] in asked]}
    document = {"rule_files": ["rules.yaml"], "evaluation_interval": "15s", "tests": [test]}
    # JSON is YAML too, and is far quicker to write.
    (folder / "rules.yaml").write_text(json.dumps({"groups": [group]}))
    (folder / "test.yaml").write_text(json.dumps(document))
    run = subprocess.run(
        ["promtool", "test", "rules", folder / "test.yaml"], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
