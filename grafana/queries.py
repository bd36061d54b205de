"""What each panel of the dashboard asks."""

from grafana import promql as q
from grafana.promql import BREAKER, CIRCUIT, LATELY
from tripwatch.breaker.metrics import Condition

TOP = 10
_process = q.Scope(('job=~"$job"', 'instance=~"$instance"'))
# A raw string, because Grafana does not escape a double quote in a variable's value.
_BREAKER_MATCHER = q.NAME + "=~`${breaker:regex}`"
_chosen = q.Scope((*_process.matchers, _BREAKER_MATCHER))
_condition = _chosen(q.CONDITION)
_last_opened = _chosen(q.LAST_OPENED)
_FROM, _TO = "${__from:date:seconds}", "${__to:date:seconds}"

# Now: at the end of the time range.


def _live(selector: str) -> str:
    """Prometheus keeps showing what a dead process pushed for 5 minutes. This ends it sooner."""
    return f"({selector}\n  and present_over_time({selector}[{LATELY}]))"


def _rate_now(*matchers: str, by: str = "") -> str:
    """Calls a second between the last two samples. A longer window would hide a new outage."""
    rates = f"irate({_chosen(q.CALLS, *matchers)}[{LATELY}])"
    # A process that has gone would otherwise keep its last rate.
    return f"sum by ({by}) ({rates}\n  and on ({BREAKER}) {_condition})"


def _rejected_share(by: str = "") -> str:
    return f"{_rate_now(q.REJECTED, by=by)}\n/ clamp_min({_rate_now(by=by)}, 1e-9)"


def _or_zero(expr: str) -> str:
    """0 while breakers report. With no metrics at all, a 0 would look like health."""
    return f"{expr}\nor 0 * count({_now})"


def _circuits(where: str) -> str:
    return _or_zero(f"count(group by ({CIRCUIT}) ({where}))")


_now = _live(_condition)
_began = f"{_chosen(q.INCIDENT_START)} > 0"

OPEN = _circuits(f"{_now} == {Condition.OPEN}")
THROTTLED = _circuits(f"{_now} == {Condition.THROTTLED}")
FORCED = _circuits(f"{_live(_chosen(q.MODE_STATUS, q.FORCED))} > 0")
SHADOW = _circuits(f"{_now} >= {Condition.SHADOW_THROTTLED} <= {Condition.SHADOW_OPEN}")
REJECTED = _rate_now(q.REJECTED)
REJECTED_SHARE = _rejected_share()
PROCESSES = f"count(group by ({q.PROCESS}) ({_now}))"
HUNG_WORKERS = f"sum({_process(q.WORKER_UP)} == bool 0)"

CIRCUIT_CONDITION = f"max by ({CIRCUIT}) ({_now})"
_at_worst = f"{_now}\n== on ({CIRCUIT}) group_left {CIRCUIT_CONDITION}"
# The process that began first knows the cause. The others may only have heard from the fleet.
_first_began = f"bottomk by ({CIRCUIT}) (1, {_began}\nand on ({BREAKER}) ({_at_worst}))"
CIRCUIT_SINCE = f"1000 * {_first_began}"
CIRCUIT_DURATION = f"time() - min by ({CIRCUIT}) ({_first_began})"
CIRCUIT_PROCESSES_AT_WORST = f"count by ({CIRCUIT}) ({_at_worst})"
CIRCUIT_PROCESSES = f"count by ({CIRCUIT}) ({_now})"
CIRCUIT_REJECTED = _rate_now(q.REJECTED, by=CIRCUIT)
CIRCUIT_REJECTED_SHARE = _rejected_share(by=CIRCUIT)

PROCESS_CONDITION = f"max by ({BREAKER}) ({_now} > 0)"
PROCESS_SINCE = f"1000 * max by ({BREAKER}, {q.CAUSE}) ({_began}\nand on ({BREAKER}) {_now} > 0)"

# Over the time range.

_shadow = _chosen(q.MODE_STATUS, q.SHADOW)
# increase() misses a trip that came before a process's first sample, but last_opened has it.
TRIPS = _or_zero(
    f"sum(round(increase({_chosen(q.TRANSITIONS, q.TRIP)}[$__range])) > 0\n"
    f"or on ({BREAKER}) sgn(max_over_time({_last_opened}[$__range]) > {_FROM})\n"
    f"unless on ({BREAKER}) max_over_time({_shadow}[$__range]) > 0)"
)

# Grafana draws a value from its own time to the next step, so these look one step ahead.
# Looking back would leave out the newest step, which is half an hour in a range of a week.
_AHEAD = "offset -$__interval"
# A step that holds no sample takes the one before, which is at most a minute old.
_sampled = (
    f"max_over_time({_condition}[$__interval] {_AHEAD})\nor last_over_time({_condition}[90s])"
)
# A trip between two samples moves last_opened and nothing else. The time limit keeps an old trip
# from showing again after a gap in the samples.
_next_trip = f"last_over_time({_last_opened}[$__interval] {_AHEAD})"
_new_trip = f"{_next_trip} > 0 > time() - 150\nunless {_next_trip} == {_last_opened}"
_in_shadow = f"last_over_time({_shadow}[$__interval] {_AHEAD})"
_tripped = (
    f"sgn({_new_trip})\n* ignoring (circuit_breaker_mode) "
    f"({Condition.OPEN} - {Condition.OPEN - Condition.SHADOW_OPEN} * sgn({_in_shadow}))"
)
# First what is wrong now, then what tripped in the range, then the rest, each by its worst.
_urgency = (
    f"10 + ({_condition} @ {_TO} > 0)\n"
    f"or 9 * sgn({_last_opened} @ {_TO} > {_FROM})\n"
    f"or max_over_time({_condition}[$__range] @ {_TO})"
)
# Prometheus sorts a result by its labels, and this label's name comes before the others.
_rank = f'count_values by ({CIRCUIT}) ("a_rank", 99 - max by ({CIRCUIT}) ({_urgency}))'
TIMELINE = (
    f"max by ({CIRCUIT}) ({_tripped}\nor {_sampled})\n* on ({CIRCUIT}) group_left (a_rank) {_rank}"
)
TRIP_TIMES = (
    f"1000 * topk({TOP}, min by ({CIRCUIT}) ({_new_trip}\nunless on ({BREAKER}) {_in_shadow} > 0))"
)


def _rate(metric: str, *matchers: str, by: str = CIRCUIT) -> str:
    return f"sum by ({by}) (rate({_chosen(metric, *matchers)}[$__rate_interval]))"


def _worst(expr: str, judged_by: str | None = None) -> str:
    """The same few lines across the whole range; a bare topk picks anew at every step.

    A later value counts for more, so that what is bad now beats what was as bad earlier.
    """
    weighted = f"({judged_by or expr})\n* (time() - {_FROM})"
    return f"({expr})\nand topk({TOP}, max_over_time(({weighted})[$__range:$__interval] @ end()))"


CALLS_BY_OUTCOME = _rate(q.CALLS, by="circuit_breaker_outcome")
_pressure = f"max by ({CIRCUIT}) ({_chosen(q.PRESSURE)})"
PRESSURE = _worst(_pressure)
FAILURE_SHARE = _worst(
    f"{_rate(q.CALLS, q.FAILED)}\n/ ({_rate(q.CALLS, q.JUDGED)} > 0)", judged_by=_pressure
)
ACTIVE_CALLS = _worst(f"sum by ({CIRCUIT}) ({_chosen(q.ACTIVE_CALLS)})")
HELD_BACK = _worst(f"1 - avg by ({CIRCUIT}) ({_chosen(q.ADMITTED)})")
LATENCY = {
    f"p{percent}": f"histogram_quantile({percent / 100}, {_rate(q.DURATION_BUCKET, by='le')})"
    for percent in (50, 99)
}
SLOWEST = _worst(f"{_rate(q.DURATION_SUM)}\n/ ({_rate(q.DURATION_COUNT)} > 0)")
SHADOW_REJECTIONS = _worst(_rate(q.SHADOW_REJECTIONS))

FALLBACKS = _rate(
    q.FALLBACKS, by="circuit_breaker_fallback_handler, circuit_breaker_fallback_outcome"
)
# Workers that share a queue each report all of it, so a sum would multiply it.
_QUEUE = "job, circuit_breaker_queue_name"
QUEUE_DEPTH = _worst(f"max by ({_QUEUE}, circuit_breaker_queue_state) ({_process(q.QUEUE_DEPTH)})")
QUEUE_AGE = _worst(f"max by ({_QUEUE}) ({_process(q.QUEUE_AGE)})")

# The variables' choices.

JOBS = f"label_values({q.CONDITION}, job)"
INSTANCES = f"label_values({q.Scope(_process.matchers[:1])(q.CONDITION)}, instance)"
BREAKERS = f"label_values({_process(q.CONDITION)}, {q.NAME})"

# Loki and Tempo.

STATE_CHANGE_LOGS = (
    '{service_name=~"$job"} |= "circuit_breaker.state_change" or "circuit_breaker.throttle" '
    f"| {_BREAKER_MATCHER} "
    '| line_format "{{.circuit_breaker_name}}: '
    "{{with .circuit_breaker_previous_state}}{{.}} to {{end}}"
    '{{.circuit_breaker_state}} ({{.circuit_breaker_reason}}) {{.circuit_breaker_mode}}"'
)
# Raw strings, because Grafana's regex format adds backslashes that TraceQL would reject.
TRIP_TRACES = (
    "{ resource.service.name =~ `${job:regex}` && span.circuit_breaker.name =~ `${breaker:regex}` "
    '&& ((span.circuit_breaker.previous_state = "closed" && span.circuit_breaker.state = "open") '
    '|| name =~ "circuit_breaker.throttle .+") } '
    "| select(span.circuit_breaker.reason, span.circuit_breaker.mode)"
)
