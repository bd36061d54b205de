"""Each alert and the timeline, judged by `promtool test rules` on a real breaker's samples."""

import contextlib

import pytest

from grafana.queries import Shown
from tests.grafana.board import ANNOTATION, PROMQL, fill
from tests.grafana.replay import CIRCUIT, call, expect, promtool_test, record
from tripwatch import ConsecutiveFailures, RejectedError

OPEN = "CircuitBreakerOpen"
FLAPPING = "CircuitBreakerFlapping"
REJECTING = "CircuitBreakerRejectingCalls"
FORCED = "CircuitBreakerLeftForced"


@pytest.fixture(params=[15, 60], ids="{}s".format)
def interval(request):
    return request.param


@pytest.fixture
def check(tmp_path, interval):
    """Check that an alert fires without a break through `firing`, and never in `quiet`.

    Both hold (from, to) in minutes. Without `firing`, it must be quiet throughout.
    """

    def check(alert, each_second, *, firing=None, quiet=(), minutes=25, **options):
        series = record(each_second, minutes=minutes, interval=interval, **options)
        fired = f'ALERTS{{alertname="{alert}", alertstate="firing"}}'
        periods = [(period, None) for period in (quiet if firing else [(0, minutes)])]
        periods += [(firing, 1)] if firing else []
        expectations = [
            expect(f"max by (job, circuit_breaker_name) ({fired})", second, value)
            for (start, end), value in periods
            for second in range(start * 60, end * 60 + 1, 15)
        ]
        promtool_test(tmp_path, series, interval, expectations)

    return check


def outage(start, end, *, every=1, times=2):
    def each_second(second, breaker):
        if second % every == 0:
            call(breaker, ok=not start * 60 <= second < end * 60, times=times)

    return each_second


def short_outages(*, every):
    return lambda second, breaker: call(breaker, ok=not 20 <= second % every < 25, times=3)


def force(how, *, reset_at=None):
    def each_second(second, breaker):
        if second == 60:
            getattr(breaker, how)()
        if second == reset_at:
            breaker.reset()
        call(breaker, ok=True)

    return each_second


def test_open_fires_through_probing_and_resolves_after_recovery(check):
    check(OPEN, outage(5, 20), firing=(13, 20), quiet=[(0, 10), (24, 25)])


def test_open_fires_when_one_wait_outlasts_many_samples(check):
    def trip_once(second, breaker):
        call(breaker, ok=False, times=8 * (second == 70))

    check(OPEN, trip_once, firing=(9, 25), open_for=3600)


def test_open_is_not_reset_by_brief_closes(check):
    def each_second(second, breaker):
        # Closed across a sample, at either interval, every third minute.
        call(breaker, ok=second < 60 or second % 180 >= 170 or second % 180 < 2, times=4)

    check(OPEN, each_second, firing=(11, 25))


def test_open_is_not_reset_by_a_failed_scrape(check):
    check(OPEN, outage(1, 25), firing=(9, 25), missed=[6 * 60, 15 * 60])


def test_open_fires_for_a_dead_dependency_called_every_30_seconds(check):
    def each_second(second, breaker):
        call(breaker, ok=False, times=int(second % 30 == 7))

    check(OPEN, each_second, firing=(12, 25), quiet=[(0, 4)])


@pytest.mark.parametrize("callers", ["one", "many"])
def test_open_fires_while_probes_hang(check, callers):
    hung = []

    def each_second(second, breaker):
        if second == 70:
            call(breaker, ok=False, times=8)
        elif second == 80 or (second > 80 and callers == "many"):
            with contextlib.suppress(RejectedError):
                hung.append(breaker.admit())

    check(OPEN, each_second, firing=(9, 25))


@pytest.mark.parametrize("trip_at", [1, 70, 119, 310])
def test_open_is_quiet_for_an_idle_half_open_circuit(check, trip_at):
    check(OPEN, lambda second, breaker: call(breaker, ok=False, times=20 * (second == trip_at)))


def test_open_is_quiet_for_an_outage_of_two_minutes(check):
    check(OPEN, outage(5, 7))


def test_open_is_quiet_for_a_forced_circuit_and_after_its_reset(check):
    check(OPEN, force("force_open", reset_at=15 * 60))


def test_open_is_quiet_for_a_shadow_circuit(check):
    check(OPEN, outage(1, 25), shadow=True)


def test_flapping_fires_for_trips_that_no_sample_sees(check):
    check(FLAPPING, short_outages(every=120), firing=(11, 25), quiet=[(0, 7)])


def test_flapping_is_quiet_for_the_failed_probes_of_one_outage_on_many_instances(check):
    check(FLAPPING, outage(1, 25), instances=6)


def test_flapping_is_quiet_for_rare_trips(check):
    check(FLAPPING, short_outages(every=300))


def test_flapping_is_quiet_for_a_shadow_circuit(check):
    check(FLAPPING, short_outages(every=120), shadow=True)


def test_rejecting_fires_in_a_long_outage_and_resolves(check):
    check(REJECTING, outage(2, 18), firing=(15, 21), quiet=[(0, 12), (24, 25)])


def test_rejecting_is_quiet_for_a_short_outage(check):
    check(REJECTING, outage(2, 5))


def test_rejecting_is_quiet_for_a_small_share(check):
    def each_second(second, breaker):
        call(breaker, ok=second % 30 != 0, times=8)

    # 7 of every 240 calls are rejected: enough by number, too few by share.
    check(REJECTING, each_second, trip=ConsecutiveFailures(1), open_for=0.5)


def test_rejecting_is_quiet_for_a_trickle_of_calls(check):
    check(REJECTING, outage(0, 25, every=30, times=1), trip=ConsecutiveFailures(1), open_for=600)


def test_rejecting_is_quiet_for_a_forced_circuit(check):
    check(REJECTING, force("force_open"))


@pytest.mark.parametrize("how", ["force_open", "force_closed"])
def test_left_forced_fires_after_an_hour_and_resolves_on_reset(check, how):
    forgotten = force(how, reset_at=65 * 60)
    check(FORCED, forgotten, firing=(63, 65), quiet=[(0, 60), (67, 68)], minutes=68, missed=[1800])


def test_left_forced_is_quiet_for_a_shadow_circuit(check):
    check(FORCED, outage(1, 65, every=10), minutes=65, shadow=True)


def timeline(step):
    both = f"({PROMQL['State', 'A']['expr']}) or ({PROMQL['State', 'B']['expr']})"
    return fill(both, span=600, step=step)


@pytest.mark.parametrize("first_sample", [0, 300], ids=["later", "before the first sample"])
@pytest.mark.parametrize("coarseness", [1, 5])
def test_a_trip_between_two_samples_shows_once_on_the_timeline(
    tmp_path, interval, first_sample, coarseness
):
    def each_second(second, breaker):
        call(breaker, ok=second != 290, times=8)

    series = record(each_second, minutes=10, interval=interval, first_sample=first_sample)
    step = interval * coarseness
    sampled_open = 'circuit_breaker_status{circuit_breaker_state!="closed"}'
    expectations = [expect(f"max_over_time({sampled_open}[10m]) > 0", 600, None)]
    for second in range(first_sample, 601, step):
        shown = Shown.OPEN if second == 300 else Shown.CLOSED
        marked = 299_000 if second == 300 else None
        expectations.append(expect(timeline(step), second, shown.value))
        expectations.append(expect(fill(ANNOTATION, span=600, step=step), second, marked))
    promtool_test(tmp_path, series, interval, expectations)


def test_an_open_circuit_keeps_its_cause_through_a_long_wait(tmp_path):
    def trip_once(second, breaker):
        call(breaker, ok=False, times=8 * (second == 610))

    def failures(error_type, values):
        name = "circuit_breaker_call_duration_seconds_count"
        return {"series": f'{name}{labels(error_type)[:-1]}, instance="i0"}}', "values": values}

    def labels(error_type):
        return f'{{circuit_breaker_outcome="failure", error_type="{error_type}", {CIRCUIT[1:]}'

    def cause(minute, error_type, calls):
        expr = fill(PROMQL["Open circuits", "E"]["expr"], span=900, step=60)
        return expect(expr, minute * 60 + 30, calls, labels(error_type))

    series = record(trip_once, minutes=25, interval=60, open_for=3600)
    series += [failures("Earlier", "1 50x24"), failures("Refused", "1x10 9x14")]
    # Eight calls, which increase() stretches to the ends of its window.
    promtool_test(tmp_path, series, 60, [cause(12, "Refused", 10), cause(20, "Refused", 9)])


def test_no_graph_draws_more_than_ten_lines_for_a_hundred_circuits(tmp_path):
    one = record(outage(1, 5), minutes=5, interval=60, instances=2, shadow=True, ramp_up=10)
    hundred = [
        {**series, "series": series["series"].replace("payments", f"c{number}")}
        for series in one
        for number in range(100)
    ]
    titles = ["Failure share", "Pressure", "Active calls", "Instances not closed"]
    titles += ["Share admitted", "Shadow rejections"]
    counts = [
        {
            "expr": f"count({fill(PROMQL[title, 'A']['expr'], span=300, step=60)})",
            "eval_time": "5m",
            "exp_samples": [{"labels": "{}", "value": 10}],
        }
        for title in titles
    ]
    promtool_test(tmp_path, hundred, 60, counts)


def test_the_figures_at_the_top_are_absent_rather_than_zero_without_telemetry(tmp_path):
    exprs = [target["expr"] for target in PROMQL.values() if target["instant"]]
    promtool_test(tmp_path, [], 60, [expect(fill(e, span=600, step=60), 600, None) for e in exprs])
