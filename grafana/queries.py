"""What each panel of the dashboard asks."""

from enum import IntEnum

from grafana import promql as q

TOP = 10
QUEUE = "job, circuit_breaker_queue_name"
_process = q.Scope(('job=~"$job"', 'instance=~"$instance"'))
_chosen = q.Scope((*_process.matchers, f'{q.NAME}=~"$breaker"'))


class Shown(IntEnum):
    """A circuit's colour on the timeline. Where its instances differ, the highest wins."""

    CLOSED = 0
    FORCED_CLOSED = 1
    SHADOW_OPEN = 2
    HALF_OPEN = 3
    FORCED_OPEN = 4
    OPEN = 5


def _rate(metric: str, *matchers: str, by: str = q.CIRCUIT) -> str:
    return f"sum by ({by}) (rate({_chosen(metric, *matchers)}[$__rate_interval]))"


def _top(expr: str, rank: str = "topk", extreme: str = "max") -> str:
    """The same few lines across the whole range; a bare topk picks anew at every step."""
    peak = f"{extreme}_over_time(({expr})[$__range:$__interval] @ end())"
    return f"({expr}) and {rank}({TOP}, {peak})"


def _or_zero(expr: str) -> str:
    """0 while breakers report. With no telemetry at all, a green 0 would be a lie."""
    return f"{expr} or 0 * count({_chosen(q.STATUS, q.CLOSED)})"


def _is(state: str) -> str:
    return f"{_chosen(q.STATUS, state)} > 0"


def _latency(quantile: float, by: str = "le") -> str:
    return f"histogram_quantile({quantile}, {_rate(q.DURATION_BUCKET, by=by)})"


_last_opened = _chosen(q.LAST_OPENED)
_shadow = f"{_chosen(q.MODE_STATUS, q.SHADOW)} > 0"
_forced = f"{_chosen(q.MODE_STATUS, q.FORCED)} > 0"
_open_now = _chosen.held_open(_is(q.NOT_CLOSED))

# A trip between two samples leaves no mark on the status, but it moves last_opened. The time
# limit keeps an old trip from showing again after a gap in the samples.
_just_tripped = (
    f"({_last_opened} > 0 > time() - $__interval_ms / 1000 - 150) "
    f"unless ({_last_opened} == {_last_opened} offset $__interval)"
)

OPEN_NOW = _or_zero(f"count({q.count_instances(_open_now)})")
FORCED_NOW = _or_zero(f"count({q.count_instances(_forced)})")

_counted_trips = f"round(increase({_chosen(q.TRANSITIONS, q.TRIP)}[$__range])) > 0"
# increase() misses a trip that came before a process's first sample.
_early_trip = q.unless(
    q.each_instance(f"max_over_time({_last_opened}[$__range]) > 0 > time() - $__range_s"),
    f"max_over_time({_chosen(q.MODE_STATUS, q.SHADOW)}[$__range]) > 0",
)
TRIPS = _or_zero(f"sum({q.either(_counted_trips, _early_trip)})")

REJECTED_SHARE = (
    f"sum(increase({_chosen(q.CALLS, q.REJECTED)}[$__range])) "
    f"/ (sum(increase({_chosen(q.CALLS)}[$__range])) > 0)"
)


def _if_open(expr: str) -> str:
    return f"({expr}) and on ({q.CIRCUIT}) ({_open_now})"


def _commonest_failure(window: str) -> str:
    failures = _chosen(q.DURATION_COUNT, q.FAILED)
    # The histogram has no series for an error until it first occurs, and increase() misses that.
    recent = f"({failures} unless {failures} offset {window}) or increase({failures}[{window}]) > 0"
    by_kind = f"sum by ({q.CIRCUIT}, circuit_breaker_outcome, error_type) ({recent})"
    return f"round(topk by ({q.CIRCUIT}) (1, {by_kind}))"


OPEN_SINCE = f"1000 * min by ({q.CIRCUIT}) ({q.both(f'{_last_opened} > 0', _open_now)})"
OPEN_INSTANCES = q.count_instances(_open_now)
ALL_INSTANCES = _if_open(q.count_instances(_chosen(q.STATUS, q.CLOSED)))
OPEN_REJECTIONS = _if_open(_rate(q.CALLS, q.REJECTED))
# Nothing fails during a long wait, or while a probe hangs.
OPEN_CAUSE = _if_open(
    f"{_commonest_failure('5m')} or on ({q.CIRCUIT}) {_commonest_failure('$__range')}"
)

_FIRST_THAT_HOLDS = {
    Shown.FORCED_OPEN: q.both(_forced, _is(q.OPEN)),
    Shown.FORCED_CLOSED: _forced,
    Shown.SHADOW_OPEN: q.both(_shadow, q.either(_is(q.NOT_CLOSED), _just_tripped)),
    Shown.OPEN: q.either(_is(q.OPEN), _just_tripped),
    Shown.HALF_OPEN: _is(q.HALF_OPEN),
    Shown.CLOSED: _is(q.CLOSED),
}
_shown = q.either(*(f"{k.value} * {q.each_instance(v)}" for k, v in _FIRST_THAT_HOLDS.items()))
_troubled = (
    f"max_over_time({_chosen(q.STATUS, q.NOT_CLOSED)}[$__range] @ end()) > 0 "
    f"or changes({_last_opened}[$__range] @ end()) > 0"
)
# Two queries, so that the circuits worth a look fill the timeline's first page.
TIMELINE_TROUBLED = f"max by ({q.CIRCUIT}) ({_shown}) and on ({q.CIRCUIT}) ({_troubled})"
TIMELINE_QUIET = f"max by ({q.CIRCUIT}) ({_shown}) unless on ({q.CIRCUIT}) ({_troubled})"
TRIP_TIMES = f"1000 * topk({TOP}, min by ({q.CIRCUIT}) ({q.unless(_just_tripped, _shadow)}))"

CALLS_BY_OUTCOME = _rate(q.CALLS, by="circuit_breaker_outcome")
FAILURE_SHARE = _top(f"{_rate(q.CALLS, q.FAILED)} / ({_rate(q.CALLS, q.JUDGED)} > 0)")
PRESSURE = _top(f"max by ({q.CIRCUIT}) ({_chosen(q.PRESSURE)})")
LATENCY = {f"p{percent}": _latency(percent / 100) for percent in (50, 95, 99)}
SLOWEST = _top(f"{_latency(0.95, by=f'{q.CIRCUIT}, le')} >= 0")
ACTIVE_CALLS = _top(f"sum by ({q.CIRCUIT}) ({_chosen(q.ACTIVE_CALLS)})")
INSTANCES_NOT_CLOSED = _top(
    f"sum by ({q.CIRCUIT}) (max by ({q.INSTANCE}) ({_chosen(q.STATUS, q.NOT_CLOSED)} > bool 0))"
)
INSTANCES_REPORTING = f"count(group by (job, instance) ({_chosen(q.STATUS, q.CLOSED)}))"
ADMITTED = _top(f"avg by ({q.CIRCUIT}) ({_chosen(q.ADMITTED)})", "bottomk", "min")
SHADOW_REJECTIONS = _top(_rate(q.SHADOW_REJECTIONS))

FALLBACKS = _rate(
    q.FALLBACKS, by="circuit_breaker_fallback_handler, circuit_breaker_fallback_outcome"
)
# Workers that share a queue each report all of it, so a sum would multiply it.
QUEUE_DEPTH = _top(f"max by ({QUEUE}, circuit_breaker_queue_state) ({_process(q.QUEUE_DEPTH)})")
QUEUE_AGE = _top(f"max by ({QUEUE}) ({_process(q.QUEUE_AGE)})")

JOBS = f"label_values({q.STATUS}, job)"
INSTANCES = f"label_values({q.Scope(_process.matchers[:1])(q.STATUS)}, instance)"
BREAKERS = f"label_values({_process(q.STATUS)}, {q.NAME})"

STATE_CHANGE_LOGS = (
    '{service_name=~"$job"} |= "circuit_breaker.state_change" '
    f'| {q.NAME}=~"$breaker" '
    '| line_format "{{.circuit_breaker_name}}: {{.circuit_breaker_previous_state}} to '
    '{{.circuit_breaker_state}} ({{.circuit_breaker_reason}}) {{.circuit_breaker_mode}}"'
)
# Raw strings, because Grafana's regex format adds backslashes that TraceQL would reject.
TRIP_TRACES = (
    "{ resource.service.name =~ `${job:regex}` && span.circuit_breaker.name =~ `${breaker:regex}` "
    '&& span.circuit_breaker.previous_state = "closed" && span.circuit_breaker.state = "open" } '
    "| select(span.circuit_breaker.reason, span.circuit_breaker.mode)"
)
