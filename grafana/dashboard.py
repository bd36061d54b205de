"""The dashboard: its variables, its panels and their order."""

import warnings
from typing import Any

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.models import dashboard as models

from grafana import panels, queries
from grafana import promql as q
from grafana.panels import Column, lines, number, query
from grafana.queries import TOP

_OUTCOMES = {
    "success": "green",
    "slow": "yellow",
    "failure": "red",
    "timeout": "orange",
    "ignored": "gray",
    "rejected": "purple",
}
_RESOLUTIONS = ("5s", "15s", "30s", "1m")
_WORST = f"The worst {TOP} circuits."

_CIRCUIT = Column("Circuit", field=q.NAME)
_JOB = Column("Job", field="job", width=130)
_TIME_OF_DAY = "dateTimeAsLocalNoDateIfToday"


def _figures() -> list[Any]:
    return [
        number(
            "Open",
            "Circuits that failures keep open, or probing, in at least one process.",
            queries.OPEN,
            "red",
        ).span(2),
        number(
            "Throttled",
            "Circuits that let only some calls through, in at least one process.",
            queries.THROTTLED,
            "orange",
        ),
        number(
            "Forced",
            "Circuits that an operator holds open or closed, in at least one process.",
            queries.FORCED,
            "dark-purple",
        ).span(2),
        number(
            "Shadow",
            "Circuits in shadow mode that would be rejecting calls. They reject none.",
            queries.SHADOW,
            "blue",
        ).span(2),
        number(
            "Rejected now",
            "Calls a second that were never made, between the last two samples.",
            queries.REJECTED,
            "red",
            unit="reqps",
        ),
        number(
            "Share rejected",
            "The share of all calls that were rejected, between the last two samples.",
            queries.REJECTED_SHARE,
            "red",
            unit="percentunit",
        ),
        number(
            "Trips in range",
            "Changes from closed to open, added over processes and estimated from samples. "
            "Failed probes, forcing and shadow trips do not count.",
            queries.TRIPS,
            "transparent",
        ),
        number(
            "Processes",
            "Instances and workers that report breakers now. One that has stopped reporting is "
            "missing from every figure here.",
            queries.PROCESSES,
            "transparent",
        ),
        number(
            "Hung workers",
            "Workers that are alive but did not answer the last scrape. What is shown of them is "
            "old. Only setup_telemetry's Prometheus port reports this.",
            queries.HUNG_WORKERS,
            "orange",
        ).mappings([panels.when_absent("n/a", "transparent")]),
    ]


def _overview() -> list[Any]:
    circuits = panels.condition_table(
        "Circuits now, worst first",
        "Each circuit's worst condition in any process, and how many of its processes are in it. "
        "Since and Cause come from the process that was first. Click a circuit to see only it.",
        [
            Column("Condition", queries.CIRCUIT_CONDITION, unit="none", width=190),
            _CIRCUIT,
            _JOB,
            Column("Cause", field=q.CAUSE, width=210),
            Column("Since", queries.CIRCUIT_SINCE, unit=_TIME_OF_DAY, width=100, wrap=True),
            Column("For", queries.CIRCUIT_DURATION, unit="s", decimals=1, width=90),
            Column("Processes", queries.CIRCUIT_PROCESSES_AT_WORST, unit="none", width=95),
            Column("Out of", queries.CIRCUIT_PROCESSES, unit="none", width=70),
            Column("First on", field="instance", wrap=True),
            Column("Rejected", queries.CIRCUIT_REJECTED, unit="reqps", width=105),
            Column("Share", queries.CIRCUIT_REJECTED_SHARE, unit="percentunit", width=75),
        ],
        then_by="Rejected",
    )
    processes = panels.condition_table(
        "Where",
        "Every process in which a circuit is anything but closed. When all of a circuit's "
        "processes are here, look at the dependency; when few are, look at those.",
        [
            Column("Condition", queries.PROCESS_CONDITION, unit="none", width=190),
            _CIRCUIT,
            _JOB,
            Column("Cause", field=q.CAUSE),
            Column("Since", queries.PROCESS_SINCE, unit=_TIME_OF_DAY, width=170),
            Column("Instance", field="instance"),
            Column("Worker", field=q.WORKER, width=90),
        ],
        then_by="Since",
    )
    return [
        *_figures(),
        circuits.no_value(panels.NO_DATA).height(11),
        panels.timeline(
            "State",
            "Each circuit's worst condition in any process during each step. Those in trouble "
            "now come first. A trip between two samples shows as open for one step.",
            queries.TIMELINE,
        ),
        processes.no_value("No process reports trouble").height(7),
    ]


def _calls() -> list[Any]:
    return [
        lines(
            "Calls by outcome",
            "Calls a second through the chosen circuits. The average shows a change late.",
            "reqps",
            query(queries.CALLS_BY_OUTCOME, "{{circuit_breaker_outcome}}"),
            colours=_OUTCOMES,
        ),
        panels.shares(
            "Failure share",
            "Failed, slow and timed-out calls among those made and not ignored. "
            f"The {TOP} circuits under most pressure.",
            queries.FAILURE_SHARE,
        ),
        panels.shares(
            "Pressure",
            f"How near the worst process is to tripping or throttling, at 100%. {_WORST}",
            queries.PRESSURE,
        ),
        panels.shares(
            "Share held back",
            "The share of calls that a circuit rejects, or would in shadow: some while throttled "
            f"or ramping up, and all while open. The mean of its processes. {_WORST}",
            queries.HELD_BACK,
        ),
        lines(
            "Active calls",
            f"Calls in flight. They pile up when a dependency hangs. {_WORST}",
            "short",
            query(queries.ACTIVE_CALLS),
        ).span(24),
    ]


def _latency() -> list[Any]:
    return [
        lines(
            "Latency",
            "Percentiles of the calls that ended. Each dot is an exemplar that opens a trace.",
            "s",
            *(query(expr, name).exemplar(name == "p99") for name, expr in queries.LATENCY.items()),
            colours={"p50": "blue", "p99": "orange"},
        ),
        lines(
            "Slowest circuits",
            f"The mean duration of the calls that ended. {_WORST}",
            "s",
            query(queries.SLOWEST),
        ),
    ]


def _shadow() -> list[Any]:
    return [
        lines(
            "Shadow rejections",
            f"Calls that a shadow breaker let through but would have rejected. {_WORST}",
            "reqps",
            query(queries.SHADOW_REJECTIONS),
        )
        .span(24)
        .no_value("No shadow breaker is reporting"),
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
        )
        .span(24)
        .no_value("No fallback is reporting"),
        lines(
            "Queue depth",
            f"Deferred calls, as the process that sees most reports them. The deepest {TOP}.",
            "short",
            query(queries.QUEUE_DEPTH, queue + " {{circuit_breaker_queue_state}}"),
        ).no_value("No queue is reporting"),
        lines(
            "Queue age",
            f"How long the oldest deferred call has waited. The oldest {TOP}.",
            "s",
            query(queries.QUEUE_AGE, queue),
        ).no_value("No queue is reporting"),
    ]


def _logs() -> list[Any]:
    return [
        panels.log_lines(
            "State changes",
            "Every change of state or of throttling, with its reason, on all instances. "
            "Open a line to reach its trace.",
            queries.STATE_CHANGE_LOGS,
        )
    ]


def _traces() -> list[Any]:
    return [
        panels.spans(
            "Traces of trips",
            "Each opening of a closed circuit, and each start and end of throttling, on all "
            "instances, in the trace that caused it.",
            queries.TRIP_TRACES,
            {
                "Start time": "Time",
                "circuit_breaker.name": "Circuit",
                "circuit_breaker.reason": "Reason",
                "circuit_breaker.mode": "Mode",
                "service.name": "Service",
                "Span ID": "Span",
            },
        )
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


def _resolution() -> dashboard.CustomVariable:
    current = _RESOLUTIONS[-1]
    return (
        dashboard.CustomVariable("resolution")
        .label("Samples")
        .description("How often metrics are scraped or exported. Too low a value empties graphs.")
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


def build() -> object:
    with warnings.catch_warnings():
        # The SDK prefers its second schema, which older Grafanas cannot read.
        warnings.simplefilter("ignore", DeprecationWarning)
        board = dashboard.Dashboard("Circuit breakers")
    in_menu = models.VariableHide.IN_CONTROLS_MENU
    (
        board.uid("tripwatch")
        .description("Which circuits are open, since when, why, where, and at what cost.")
        .tags(["tripwatch"])
        .time("now-1h", "now")
        .refresh("30s")
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .annotation(_trips())
        .with_variable(_datasource("datasource", "Metrics", "prometheus"))
        .with_variable(_labels("job", queries.JOBS))
        .with_variable(_labels("instance", queries.INSTANCES))
        .with_variable(_labels("breaker", queries.BREAKERS))
        .with_variable(_resolution())
        .with_variable(_datasource("logs", "Logs", "loki").hide(in_menu))
        .with_variable(_datasource("traces", "Traces", "tempo").hide(in_menu))
    )
    for panel in _overview():
        board.with_panel(panel)
    board.with_row(dashboard.Row("Calls over time (rates are averaged over four samples)"))
    for panel in _calls():
        board.with_panel(panel)
    # A collapsed row runs no query, so it costs nothing and shows no error to those who lack it.
    collapsed = {
        "Latency": _latency(),
        "Shadow mode": _shadow(),
        "Fallbacks and queues": _fallbacks(),
        "Logs (needs Loki)": _logs(),
        "Traces (needs Tempo)": _traces(),
    }
    for title, members in collapsed.items():
        row = dashboard.Row(title)
        for panel in members:
            row.with_panel(panel)
        board.with_row(row)
    return _finish(board.build())


def _finish(board: Any) -> object:
    """Number the panels, and remove the SDK's defaults that Grafana's own schema lacks."""
    every = [each for panel in board.panels for each in (panel, *getattr(panel, "panels", ()))]
    for panel_id, panel in enumerate(every, start=1):
        panel.id_val = panel_id
        if panel.type_val == "table" and panel.options:
            panel.options.footer = None
    for variable in board.templating.list_val:
        variable.auto = variable.auto_min = variable.auto_count = None
    return board
