"""The dashboard: its variables, its panels and their order."""

import warnings
from typing import Any

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.models import dashboard as models

from grafana import panels, queries
from grafana.panels import lines, number, query
from grafana.queries import TOP, Shown

_STATES = {
    Shown.CLOSED: ("Closed", "green"),
    Shown.FORCED_CLOSED: ("Forced closed", "blue"),
    Shown.SHADOW_OPEN: ("Would be open (shadow)", "gray"),
    Shown.HALF_OPEN: ("Half-open", "yellow"),
    Shown.FORCED_OPEN: ("Forced open", "purple"),
    Shown.OPEN: ("Open", "red"),
}
_OUTCOMES = {
    "success": "green",
    "slow": "yellow",
    "failure": "red",
    "timeout": "orange",
    "ignored": "gray",
    "rejected": "purple",
}
_RESOLUTIONS = ("5s", "15s", "30s", "1m")


def _overview() -> list[Any]:
    return [
        number(
            "Circuits open now",
            "Open, or probing without success, on at least one instance. Forced and shadow "
            "circuits do not count, nor half-open ones that have been idle for 3 minutes.",
            queries.OPEN_NOW,
            "none",
            alarm=1,
            colour="red",
        ),
        number(
            "Trips",
            "Changes from closed to open in the time range, added over instances and estimated "
            "from samples. Failed probes, forcing and shadow trips do not count.",
            queries.TRIPS,
            "none",
            alarm=1,
            colour="orange",
        ),
        number(
            "Calls rejected",
            "The share of calls in the time range that were never made.",
            queries.REJECTED_SHARE,
            "percentunit",
            alarm=0.01,
            colour="orange",
        ),
        number(
            "Circuits forced",
            "Held open or closed by an operator on at least one instance.",
            queries.FORCED_NOW,
            "none",
            alarm=1,
            colour="purple",
        ),
        panels.circuit_table(
            "Open circuits",
            "Since when, what it costs, and the commonest failure of the last 5 minutes, or "
            "else of the time range. Click a circuit to narrow every panel to it.",
            {
                "Tripped": (queries.OPEN_SINCE, "dateTimeFromNow"),
                "Instances open": (queries.OPEN_INSTANCES, "none"),
                "Instances": (queries.ALL_INSTANCES, "none"),
                "Rejected": (queries.OPEN_REJECTIONS, "reqps"),
                "Failures": (queries.OPEN_CAUSE, "locale"),
            },
            {"circuit_breaker_outcome": "Outcome", "error_type": "Error"},
        ),
        panels.timeline(
            "State",
            "Each circuit's worst state on any instance; those that stayed closed come last. "
            "A trip between two samples shows as open for one step.",
            _STATES,
            query(queries.TIMELINE_TROUBLED),
            query(queries.TIMELINE_QUIET),
        ),
    ]


def _calls() -> list[Any]:
    return [
        lines(
            "Calls by outcome",
            "Calls a second through the chosen circuits.",
            "reqps",
            query(queries.CALLS_BY_OUTCOME, "{{circuit_breaker_outcome}}"),
            colours=_OUTCOMES,
        ),
        lines(
            "Failure share",
            f"Failed, slow and timed-out calls among those made and not ignored. The worst {TOP}.",
            "percentunit",
            query(queries.FAILURE_SHARE),
        ).max(1),
        lines(
            "Pressure",
            f"How near the worst instance is to tripping, which it does at 100%. The worst {TOP}.",
            "percentunit",
            query(queries.PRESSURE),
        ).max(1),
        lines(
            "Latency",
            "Percentiles of the calls that were made. Each dot is an exemplar that opens a trace.",
            "s",
            *(query(expr, name).exemplar(name == "p99") for name, expr in queries.LATENCY.items()),
        ),
        lines(
            "Slowest circuits",
            f"The 95th percentile of each circuit's calls. The worst {TOP}.",
            "s",
            query(queries.SLOWEST),
        ),
        lines(
            "Active calls",
            f"Calls in flight. They pile up when a dependency hangs. The busiest {TOP}.",
            "short",
            query(queries.ACTIVE_CALLS),
        ),
        lines(
            "Instances not closed",
            "When all agree, look at the dependency; when few do, look at those instances. "
            f"The worst {TOP}.",
            "short",
            query(queries.INSTANCES_NOT_CLOSED),
            query(queries.INSTANCES_REPORTING, "all instances"),
            colours={"all instances": "gray"},
        ).decimals(0),
        lines(
            "Share admitted",
            f"The share of calls that a circuit with ramp_up lets in. The lowest {TOP}.",
            "percentunit",
            query(queries.ADMITTED),
        )
        .max(1)
        .no_value("No breaker has ramp_up"),
        lines(
            "Shadow rejections",
            f"Calls that a shadow breaker let through but would have rejected. The worst {TOP}.",
            "reqps",
            query(queries.SHADOW_REJECTIONS),
        ).no_value("No breaker is in shadow"),
    ]


def _fallbacks() -> list[Any]:
    queue = "{{circuit_breaker_queue_name}} ({{job}})"
    return [
        lines(
            "Fallbacks",
            "Calls a second that each handler answered, passed on or failed at.",
            "reqps",
            query(
                queries.FALLBACKS,
                "{{circuit_breaker_fallback_handler}} {{circuit_breaker_fallback_outcome}}",
            ),
        ).no_value("No fallback has run"),
        lines(
            "Queue depth",
            f"Deferred calls, as the instance that sees most reports them. The deepest {TOP}.",
            "short",
            query(queries.QUEUE_DEPTH, queue + " {{circuit_breaker_queue_state}}"),
        ).no_value("No queue"),
        lines(
            "Queue age",
            f"How long the oldest deferred call has waited. The oldest {TOP}.",
            "s",
            query(queries.QUEUE_AGE, queue),
        ).no_value("No queue"),
    ]


def _causes() -> list[Any]:
    return [
        panels.log_lines(
            "State changes",
            "Every change with its reason, on all instances. Open a line to reach its trace.",
            queries.STATE_CHANGE_LOGS,
        ),
        panels.spans(
            "Traces of trips",
            "Each opening of a closed circuit, on all instances, in the trace that caused it.",
            queries.TRIP_TRACES,
        ),
    ]


def _option(text: str, value: str | None = None, selected: bool = True) -> models.VariableOption:
    return models.VariableOption(selected=selected, text=text, value=value or text)


def _datasource(name: str, label: str, kind: str) -> dashboard.DatasourceVariable:
    # In the compose stack a datasource's uid is its type. Elsewhere Grafana picks the first.
    current = _option(kind.capitalize(), kind)
    return dashboard.DatasourceVariable(name).label(label).type(kind).current(current)


def _labels(name: str, values: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(name)
        .label(name.capitalize())
        .datasource(panels.METRICS)
        .query(values)
        .refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(models.VariableSort.ALPHABETICAL_ASC)
        .multi(True)
        .include_all(True)
        .all_value(".+")
        .current(_option("All", "$__all"))
    )


def _resolution(current: str) -> dashboard.CustomVariable:
    return (
        dashboard.CustomVariable("resolution")
        .label("Sample interval")
        .description("How often metrics are scraped or exported. Too low a value empties rates.")
        .values(",".join(_RESOLUTIONS))
        .options([_option(choice, selected=choice == current) for choice in _RESOLUTIONS])
        .current(_option(current))
    )


def _trips() -> dashboard.AnnotationQuery:
    return (
        dashboard.AnnotationQuery()
        .name("Trips")
        .datasource(panels.METRICS)
        .icon_color("red")
        .expr(queries.TRIP_TIMES)
        .step("$resolution")
        .use_value_for_time(True)
        .title_format("{{circuit_breaker_name}} tripped")
        .tag_keys("job")
    )


def build(resolution: str, time_range: str, refresh: str) -> object:
    with warnings.catch_warnings():
        # The SDK prefers its second schema, which older Grafanas cannot read.
        warnings.simplefilter("ignore", DeprecationWarning)
        board = dashboard.Dashboard("Circuit breakers")
    (
        board.uid("tripwatch")
        .description("Which circuits are open, since when, why, and what it costs.")
        .tags(["tripwatch"])
        .time(f"now-{time_range}", "now")
        .refresh(refresh)
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .annotation(_trips())
        .with_variable(_datasource("datasource", "Metrics", "prometheus"))
        .with_variable(_labels("job", queries.JOBS))
        .with_variable(_labels("instance", queries.INSTANCES))
        .with_variable(_labels("breaker", queries.BREAKERS))
        .with_variable(_resolution(resolution))
        .with_variable(_datasource("logs", "Logs", "loki"))
        .with_variable(_datasource("traces", "Traces", "tempo"))
    )
    rows = {
        "": _overview(),
        "Calls": _calls(),
        "Fallbacks": _fallbacks(),
        "Logs and traces (need Loki and Tempo)": _causes(),
    }
    for title, members in rows.items():
        if title:
            board.with_row(dashboard.Row(title))
        for panel in members:
            board.with_panel(panel)
    built: Any = board.build()
    for panel_id, panel in enumerate(built.panels, start=1):
        panel.id_val = panel_id
        # Here and below, the SDK writes defaults that Grafana's own schema does not have.
        if panel.type_val == "table":
            panel.options.footer = None
    for variable in built.templating.list_val:
        variable.auto = variable.auto_min = variable.auto_count = None
    return built
