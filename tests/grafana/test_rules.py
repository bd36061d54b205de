"""Each alert and the timeline, judged by `promtool test rules` on a real breaker's samples."""

import contextlib

import pytest
import yaml

from tests.grafana import scenarios
from tests.grafana.board import ANNOTATION, FOLDER, PROMQL, TABLE, column, fill
from tests.grafana.replay import call, expect, expect_alert, promtool_series, promtool_test, record
from tests.grafana.simulation import Process, Simulation
from tripwatch import ConsecutiveFailures, RejectedError
from tripwatch.breaker.metrics import Condition

OPEN = "CircuitBreakerOpen"
THROTTLING = "CircuitBreakerThrottling"
FLAPPING = "CircuitBreakerFlapping"
REJECTING = "CircuitBreakerRejectingCalls"
FORCED = "CircuitBreakerLeftForced"
HUNG = "CircuitBreakerWorkerHung"


@pytest.fixture(params=[15, 60], ids="{}s".format)
def interval(request):
    return request.param


def fires(alert, firing, quiet):
    fired = f'ALERTS{{alertname="{alert}", alertstate="firing"}}'
    periods = [(period, None) for period in quiet] + ([(firing, 1)] if firing else [])
    return [
        expect(f"count by (job, circuit_breaker_name) ({fired})", second, value)
        for (start, end), value in periods
        for second in range(start * 60, end * 60 + 1, 15)
    ]


@pytest.fixture
def check(tmp_path, interval):
    """Check that an alert fires without a break through `firing`, and never in `quiet`.

    Both hold (from, to) in minutes. Without `firing`, it must be quiet throughout.
    """

    def check(alert, each_second, *, firing=None, quiet=(), minutes=25, **options):
        series = record(each_second, minutes=minutes, interval=interval, **options)
        expectations = fires(alert, firing, quiet if firing else [(0, minutes)])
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


def test_open_is_quiet_for_a_process_that_trips_and_exits(check):
    check(OPEN, outage(5, 25), last_sample=7 * 60)


def test_open_is_quiet_for_a_short_job_that_is_open_all_its_life(check):
    check(OPEN, outage(0, 12), first_sample=60, last_sample=3 * 60, minutes=12)


def test_open_is_quiet_for_a_process_that_starts_in_a_short_outage(check):
    check(OPEN, outage(0, 3.5), first_sample=60, minutes=12)


def test_open_is_not_reset_when_the_only_instance_is_replaced(tmp_path, interval):
    simulation = Simulation(minutes=20, interval=interval)
    for instance, life in {"old": {"start": 60, "end": 600}, "new": {"start": 660}}.items():
        process = Process(simulation, "shop", instance, durations=False, **life)
        process.breaker("payments", rate=1, dependency=scenarios.down(0))
    series = promtool_series(simulation.run())
    promtool_test(tmp_path, series, interval, fires(OPEN, (8, 20), []))


def test_open_does_not_add_up_the_short_outages_of_one_instances_workers(check):
    def two_minutes_in_six(start):
        return lambda second, breaker: call(breaker, ok=(second - start) % 360 >= 100, times=2)

    check(OPEN, two_minutes_in_six(0), workers=[two_minutes_in_six(120), two_minutes_in_six(240)])


def test_open_fires_for_one_worker_while_another_is_forced(check):
    check(OPEN, outage(1, 25), workers=[force("force_open")], firing=(9, 25))


def test_open_names_the_cause_and_keeps_firing_when_it_changes(tmp_path, interval):
    def each_second(second, breaker):
        error = ConnectionError if second < 720 else PermissionError
        call(breaker, ok=second < 60 or 700 <= second < 720, times=4, error=error)

    series = record(each_second, minutes=20, interval=interval, workers=[force("force_closed")])
    causes = {600: "ConnectionError", 1140: "PermissionError"}
    summaries = [
        expect_alert(
            OPEN, at, f"Circuit payments of shop is open: {cause}.", circuit_breaker_name="payments"
        )
        for at, cause in causes.items()
    ]
    # Grafana's rule gets the cause from a third query.
    [group] = yaml.safe_load((FOLDER / "provisioning/alerting.yaml").read_text())["groups"]
    third = group["rules"][0]["data"][2]["model"]["expr"]
    in_grafana = [
        expect(
            f"count by (circuit_breaker_cause) ({third})",
            at,
            1,
            f'{{circuit_breaker_cause="{cause}"}}',
        )
        for at, cause in causes.items()
    ]
    promtool_test(tmp_path, series, interval, fires(OPEN, (9, 20), []) + in_grafana, summaries)


def test_open_names_the_cause_whatever_the_circuit_is_called(tmp_path):
    name = 'a"} or `b` \\ %s {{ $x }}'
    simulation = Simulation(minutes=10, interval=60)
    Process(simulation, "shop", "i0").breaker(name, rate=1, dependency=scenarios.down(30))
    summary = f"Circuit {name} of shop is open: ConnectionError."
    alert = expect_alert(OPEN, 600, summary, circuit_breaker_name=name)
    promtool_test(tmp_path, promtool_series(simulation.run()), 60, alerts=[alert])


def over_quota(interval, start, end, **options):
    simulation = Simulation(minutes=25, interval=interval)
    dependency = scenarios.over_quota(start * 60, end * 60, quota=8)
    process = Process(simulation, "shop", "i0", durations=False)
    process.breaker("payments", rate=20, dependency=dependency, **options)
    return promtool_series(simulation.run())


def test_throttling_fires_with_its_cause_and_resolves(tmp_path, interval):
    expectations = fires(THROTTLING, (15, 19), [(0, 12), (23, 25)]) + fires(OPEN, None, [(0, 25)])
    summary = "Circuit payments of shop is throttling calls: QuotaExceeded."
    alert = expect_alert(THROTTLING, 16 * 60, summary, circuit_breaker_name="payments")
    promtool_test(tmp_path, over_quota(interval, 1, 19), interval, expectations, [alert])


@pytest.mark.parametrize(("end", "shadow"), [(8, False), (25, True)], ids=["short", "shadow"])
def test_throttling_is_quiet(tmp_path, end, shadow):
    series = over_quota(60, 1, end, shadow=shadow)
    promtool_test(tmp_path, series, 60, fires(THROTTLING, None, [(0, 25)]))


def test_throttling_is_quiet_for_a_long_ramp_up(check):
    check(THROTTLING, outage(1, 2), ramp_up=1500)


def test_worker_hung_fires_for_a_lasting_hang_only(tmp_path):
    series = [
        {"series": f'tripwatch_worker_up{{job="shop", instance="{name}"}}', "values": values}
        for name, values in {"stuck": "1 0x9", "paused": "1 0 0 0 1 0 0 0 0 1 1"}.items()
    ]
    alert = expect_alert(HUNG, 480, "A worker of shop on stuck does not answer.", instance="stuck")
    promtool_test(tmp_path, series, 60, alerts=[alert])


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
    timeline = f"max without (a_rank) ({PROMQL['State', 'A']['expr']})"
    timeline, marks = (fill(expr, end=600, span=600, step=step) for expr in (timeline, ANNOTATION))
    # A value is drawn from its own time onwards, so the trip is in the step that ends at 300 s.
    for second in range(max(0, first_sample - step), 601, step):
        holds_trip = second == 300 - step
        shown = Condition.OPEN if holds_trip else Condition.CLOSED
        expectations.append(expect(timeline, second, shown.value))
        expectations.append(expect(marks, second, 290_500 if holds_trip else None))
    promtool_test(tmp_path, series, interval, expectations)


def test_a_shadow_trip_between_two_samples_is_not_shown_as_a_real_one(tmp_path):
    def each_second(second, breaker):
        call(breaker, ok=second != 250, times=8)

    series = record(each_second, minutes=10, interval=60, shadow=True)
    timeline = f"max without (a_rank) ({PROMQL['State', 'A']['expr']})"
    trips = PROMQL["Trips in range", "A"]["expr"]
    timeline, marks, trips = (
        fill(expr, end=600, span=590, step=60) for expr in (timeline, ANNOTATION, trips)
    )
    expectations = [
        expect(timeline, 240, Condition.SHADOW_OPEN.value),
        expect(marks, 240, None),
        expect(trips, 600, 0, "{}"),
    ]
    promtool_test(tmp_path, series, 60, expectations)


def test_an_open_circuit_keeps_its_cause_through_a_long_wait(tmp_path):
    def trip_once(second, breaker):
        call(breaker, ok=False, times=8 * (second == 610))

    series = record(trip_once, minutes=25, interval=60, open_for=3600)
    since = fill(column(TABLE, "Since"), end=1500, span=900, step=60)
    since = f"max by (circuit_breaker_cause) ({since})"
    cause = '{circuit_breaker_cause="ConnectionError"}'
    promtool_test(tmp_path, series, 60, [expect(since, at, 610_500, cause) for at in (660, 1500)])


def test_no_graph_draws_more_than_ten_lines_for_a_hundred_circuits(tmp_path):
    one = record(outage(1, 5), minutes=5, interval=60, instances=2, shadow=True, ramp_up=10)
    hundred = [
        {**series, "series": series["series"].replace("payments", f"c{number}")}
        for series in one
        for number in range(100)
    ]
    titles = ["Failure share", "Pressure", "Active calls", "Share held back", "Shadow rejections"]
    counts = [
        {
            "expr": f"count({fill(PROMQL[title, 'A']['expr'], end=300, span=300, step=60)})",
            "eval_time": "5m",
            "exp_samples": [{"labels": "{}", "value": 10}],
        }
        for title in titles
    ]
    promtool_test(tmp_path, hundred, 60, counts)


def test_the_figures_at_the_top_are_absent_rather_than_zero_without_telemetry(tmp_path):
    exprs = [target["expr"] for target in PROMQL.values() if target["instant"]]
    promtool_test(
        tmp_path, [], 60, [expect(fill(e, end=600, span=600, step=60), 600, None) for e in exprs]
    )
