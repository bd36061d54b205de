"""Every PromQL expression of the dashboard, against a Prometheus that watches service.py.

To ask the compose stack instead of a Prometheus of the test's own, set
STACK_PROMETHEUS_URL=http://127.0.0.1:9090 and STACK_OTLP_ENDPOINT=http://127.0.0.1:4318.
"""

import contextlib
import os
import re
import time
import uuid
from dataclasses import dataclass

import pytest
from pytest import approx

from tests.grafana import live
from tests.grafana.board import ANNOTATION, DASHBOARD, PROMQL, RULES, TABLE, VARIABLES, fill
from tests.support import eventually
from tripwatch.breaker.metrics import Condition

SPAN = 140  # Seconds. The range and the rate window both hold the whole scenario.
# rate() stretches a count past a series' first and last samples. The scenario is sampled until
# that adds this share at most.
STRETCH = 0.06
UNNAMED = {"job", "worker_slot", "a_rank", "otel_scope_name"}


@dataclass
class Scenario:
    prometheus: live.Prometheus
    job: str
    trips: dict
    end: float

    def ask(self, expr, *, instant, **chosen):
        """Map each series, named by its labels, to its values over time."""
        expr = fill(
            expr, end=self.end, span=SPAN, step=1, rate_window=SPAN, **{"job": self.job, **chosen}
        )
        if instant:
            result = self.prometheus.query(expr, time=self.end)
        else:
            period = {"start": f"{self.end - SPAN:.3f}", "end": f"{self.end:.3f}", "step": 1}
            result = self.prometheus.get("query_range", query=expr, **period)["result"]
        return {
            " ".join(
                value for label, value in sorted(series["metric"].items()) if label not in UNNAMED
            ): {at: float(value) for at, value in series.get("values") or [series["value"]]}
            for series in result
        }

    def shown(self, title, ref="A", **chosen):
        """What a panel's query gives at the end of the range."""
        target = PROMQL[title, ref]
        answer = self.ask(target["expr"], instant=target["instant"], **chosen)
        return {
            name: line[max(line)] for name, line in answer.items() if max(line) > self.end - 0.5
        }


@pytest.fixture(scope="module")
def scenario(tmp_path_factory):
    job = f"check-{uuid.uuid4().hex[:8]}"
    folder = tmp_path_factory.mktemp("scenario")
    with contextlib.ExitStack() as stack:
        url = os.environ.get("STACK_PROMETHEUS_URL")
        endpoint = os.environ["STACK_OTLP_ENDPOINT"] if url else None
        steps, targets = zip(
            *(stack.enter_context(live.service(folder, job, name, endpoint)) for name in "ab"),
            strict=True,
        )
        if url:
            prometheus = live.Prometheus(url)
        else:
            prometheus = stack.enter_context(live.prometheus(folder, job, list(targets)))

        def sample_times(metric, labels=""):
            result = prometheus.query(f'{metric}{{job="{job}",{labels}}}[{SPAN}s]')
            return {s["metric"]["instance"]: [at for at, _ in s["values"]] for s in result}

        def take(step_name):
            trips = [step(step_name) for step in steps]
            done = time.time()

            def sampled():
                times = sample_times("circuit_breaker_active_calls").values()
                return len(times) == 2 and min(each[-1] for each in times) > done

            eventually(sampled)
            return trips

        def settled():
            # The histogram's series are the youngest, so they are stretched most.
            times = sample_times(
                "circuit_breaker_call_duration_seconds_count", 'circuit_breaker_name="payments"'
            ).values()
            assert len(times) == 2
            end = min(each[-1] for each in times)
            for each in ([at for at in each if at <= end] for each in times):
                span = each[-1] - each[0] if len(each) > 1 else 0
                if not span or (end - each[-1]) / span + 1.1 / (len(each) - 1) > STRETCH:
                    return None
            # A missed scrape makes a target's series absent until the next one.
            up = f'count by (instance) (circuit_breaker_active_calls{{job="{job}"}})'
            present = prometheus.query(up, time=end)
            # The graphs' ranking of circuits needs a whole step of the finished work.
            return end if len(present) == 2 and end > worked + 2 else None

        take("start")
        take("warm up")
        trips = {}
        for of_instance in take("work"):
            for name, periods in of_instance.items():
                trips.setdefault(name, []).extend(periods)
        worked = time.time()
        yield Scenario(prometheus, job, trips, eventually(settled, within=90))


class Between:
    def __init__(self, low, high):
        self.low, self.high = low, high

    def __eq__(self, value):
        return self.low <= value <= self.high

    def __repr__(self):
        return f"from {self.low} to {self.high}"


def rate(calls):
    return Between(calls / SPAN * 0.999, calls / SPAN * (1 + STRETCH))


def share(part, whole):
    return approx(part / whole, rel=STRETCH)


def first_trip(trips, name):
    """The time, in milliseconds, at which the scenario first tripped a circuit."""
    return Between(*(1000 * at for at in min(trips[name])))


def forced(trips):
    """Circuits are forced after the last trip of search, and before that of trial."""
    return Between(1000 * max(trips["search"])[1], 1000 * min(trips["trial"])[0])


# What service.py does, summed over both instances. Its first trips of "idle" and "ramping" come
# before the first sample, so no rate holds their calls.
SUCCESSES = 2 * 101 + 2 + 1 + 20  # catalog, search, ramping, trial
FAILURES = 3 + 2 * 8 + 16 + 8  # catalog, payments, search, trial
REJECTIONS = 2 * 70 + 30  # payments, legacy
CIRCUITS = ["catalog", "payments", "search", "idle", "legacy", "pinned", "ramping", "trial"]
NONE = dict.fromkeys(CIRCUITS, 0)
TROUBLED = {
    "payments": Condition.OPEN,
    "legacy": Condition.FORCED_OPEN,
    "ramping": Condition.RAMPING_UP,
    "trial": Condition.SHADOW_OPEN,
    "pinned": Condition.FORCED_CLOSED,
    "idle": Condition.IDLE,
}
CONDITIONS = NONE | TROUBLED
PROCESSES = dict.fromkeys(CIRCUITS, 1) | {"catalog": 2, "payments": 2}

EXPECTED = {
    ("Open", "A"): {"": 1},
    ("Throttled", "A"): {"": 0},
    ("Forced", "A"): {"": 2},
    ("Shadow", "A"): {"": 1},
    # The calls ended some samples ago. test_truth.py checks these rates under traffic.
    ("Rejected now", "A"): {"": 0},
    ("Share rejected", "A"): {"": 0},
    ("Trips in range", "A"): {"": 2 + 2 + 1 + 1},  # payments, search, idle, ramping
    ("Processes", "A"): {"": 2},
    ("Hung workers", "A"): {"": 0},
    (TABLE, "A"): CONDITIONS,
    (TABLE, "B"): lambda trips: {
        "ConnectionRefusedError payments a": first_trip(trips, "payments"),
        "ConnectionRefusedError idle a": first_trip(trips, "idle"),
        "ConnectionRefusedError ramping a": first_trip(trips, "ramping"),
        "ConnectionRefusedError trial a": first_trip(trips, "trial"),
        "forced legacy a": forced(trips),
        "forced pinned a": forced(trips),
    },
    (TABLE, "C"): dict.fromkeys(TROUBLED, Between(2, SPAN)),
    (TABLE, "D"): PROCESSES,
    (TABLE, "E"): PROCESSES,
    (TABLE, "F"): NONE,
    (TABLE, "G"): NONE,
    ("State", "A"): CONDITIONS,
    ("Where", "A"): {
        **{f"{name} a": CONDITIONS[name] for name in TROUBLED},
        "payments b": Condition.OPEN,
    },
    ("Where", "B"): lambda trips: {
        **EXPECTED[TABLE, "B"](trips),
        "ConnectionRefusedError payments b": Between(*(1000 * at for at in max(trips["payments"]))),
    },
    ("Calls by outcome", "A"): {
        "success": rate(SUCCESSES),
        "failure": rate(FAILURES),
        "rejected": rate(REJECTIONS),
        "slow": 0,
        "timeout": 0,
        "ignored": 0,
    },
    ("Failure share", "A"): {
        "catalog": share(3, 205),
        "payments": 1,
        "search": share(16, 18),
        "ramping": 0,
        "trial": share(8, 28),
    },
    ("Pressure", "A"): {**NONE, "catalog": 2 / 8, "payments": 1, "idle": 1, "trial": 1},
    # Of catalog's calls 70% take 0.02 s, 27% take 0.2 s and 3% take 3 s. These are their buckets.
    ("Latency", "A"): {"": Between(0.01, 0.025)},
    ("Latency", "B"): {"": Between(2.5, 5)},
    ("Slowest circuits", "A"): {"catalog": approx(0.158, rel=0.02)},
    ("Active calls", "A"): {**NONE, "catalog": 6},
    ("Share held back", "A"): {
        **NONE,
        **dict.fromkeys(("payments", "idle", "legacy", "trial"), 1),
        "ramping": approx(0.95 / 2),
    },
    ("Shadow rejections", "A"): {"trial": rate(20)},
    ("Fallbacks", "A"): {
        "Default answered": rate(120),
        "Defer answered": rate(20),
        **dict.fromkeys(("Default passed", "Default failed", "Defer passed", "Defer failed"), 0),
    },
    ("Queue depth", "A"): {"refunds waiting": 20, "refunds set_aside": 0},
    ("Queue age", "A"): {"refunds": 45},
}


def test_every_query_has_an_expectation():
    assert EXPECTED.keys() == PROMQL.keys()


@pytest.mark.parametrize(("title", "ref"), EXPECTED)
def test_a_query_gives_what_the_scenario_implies(scenario, title, ref):
    expected = EXPECTED[title, ref]
    assert scenario.shown(title, ref) == (
        expected(scenario.trips) if callable(expected) else expected
    )


def test_annotations_mark_real_trips_at_their_true_times(scenario):
    marks = scenario.ask(ANNOTATION, instant=False)
    assert marks.keys() == {"payments", "search", "idle", "ramping"}
    for name, line in marks.items():
        for at in line.values():
            assert at / 1000 in [Between(*period) for period in scenario.trips[name]]


def test_variables_narrow_the_panels(scenario):
    assert scenario.shown("Active calls", instance="b") == {"catalog": 3, "payments": 0}
    assert scenario.shown("Trips in range", breaker="(search|idle)") == {"": 3}
    assert scenario.shown("Open", breaker="catalog") == {"": 0}
    assert scenario.shown("Open", job=f"not-{scenario.job}") == {}


def test_variables_offer_the_jobs_instances_and_breakers(scenario):
    def offered(name, **chosen):
        query = fill(VARIABLES[name]["query"], end=scenario.end, span=SPAN, step=1, **chosen)
        selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", query).groups()
        return set(scenario.prometheus.get(f"label/{label}/values", **{"match[]": selector}))

    assert scenario.job in offered("job")
    assert offered("instance", job=scenario.job) == {"a", "b"}
    assert offered("breaker", job=scenario.job) == set(CIRCUITS)
    assert offered("breaker", job=scenario.job, instance="b") == {"catalog", "payments"}


def test_every_metric_label_and_label_value_named_is_one_that_is_emitted(scenario):
    series = scenario.prometheus.get("series", **{"match[]": f'{{job="{scenario.job}"}}'})
    emitted = {pair for labels in series for pair in labels.items()}
    known = {value if label == "__name__" else label for label, value in emitted}
    asked = str([RULES, ANNOTATION, PROMQL, VARIABLES, DASHBOARD["annotations"]])

    assert set(re.findall(r"\b(?:circuit_breaker|tripwatch|worker)_\w+", asked)) <= known
    for label, values in re.findall(r'(circuit_breaker_\w+)[=!~]+"([\w|]+)"', asked):
        assert {(label, value) for value in values.split("|")} <= emitted
