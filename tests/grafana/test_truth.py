"""The table's queries at every sample of an outage, against what the breakers really did."""

import pytest
from pytest import approx

from tests.grafana import drawing, live, scenarios
from tests.grafana.board import PROMQL, TABLE, column, fill

pytestmark = pytest.mark.parametrize("interval", [15, 60], ids="{}s".format)


def samples_after(simulation, second):
    return [at for at in range(0, simulation.length + 1, simulation.interval) if at > second]


def ask(viewer, expr, second, name):
    """The labels and the value of the one result, just after the sample of that second."""
    now = scenarios.EPOCH + second + 1
    expr = fill(expr, end=now, span=3600, step=60, breaker=name)
    [result] = live.Prometheus(viewer.url).query(expr, time=now)
    return result["metric"], float(result["value"][1])


def test_the_cause_is_right_from_the_first_sample_and_the_cost_from_the_second(tmp_path, interval):
    simulation = scenarios.outage_over_background_errors(interval)
    first, *later = samples_after(simulation, scenarios.OUTAGE_AT)
    with drawing.viewing(simulation, tmp_path) as viewer:
        for second in (first, *later):
            labels, since = ask(viewer, column(TABLE, "Since"), second, "payments")
            assert labels["circuit_breaker_cause"] == "ConnectionError"
            assert 0 < since / 1000 - scenarios.EPOCH - scenarios.OUTAGE_AT < 2
        for second in later:
            truth = simulation.rejections("payments", second - 5, second)
            for rate, share in [
                (column(TABLE, "Rejected"), column(TABLE, "Share")),
                (PROMQL["Rejected now", "A"]["expr"], PROMQL["Share rejected", "A"]["expr"]),
            ]:
                shown = tuple(ask(viewer, expr, second, "payments")[1] for expr in (rate, share))
                assert shown == approx(truth, rel=0.2)


def test_a_second_outage_is_not_blamed_on_the_first(tmp_path, interval):
    simulation = scenarios.second_outage(interval)
    with drawing.viewing(simulation, tmp_path) as viewer:

        def cause(second):
            return ask(viewer, column(TABLE, "Since"), second, "stock")[0]["circuit_breaker_cause"]

        assert cause(180) == "slow"
        assert {cause(at) for at in samples_after(simulation, 290)} == {"ConnectionResetError"}
