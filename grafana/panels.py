"""The look of each kind of panel, in Grafana's foundation SDK."""

from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from grafana_foundation_sdk.builders import (
    common,
    dashboard,
    logs,
    loki,
    prometheus,
    stat,
    statetimeline,
    table,
    tempo,
    timeseries,
)
from grafana_foundation_sdk.models import common as kinds
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.prometheus import PromQueryFormat
from grafana_foundation_sdk.models.tempo import SearchTableType

from tripwatch.breaker.metrics import Condition

METRICS = kinds.DataSourceRef("prometheus", "${datasource}")
LOGS = kinds.DataSourceRef("loki", "${logs}")
TRACES = kinds.DataSourceRef("tempo", "${traces}")
CIRCUIT_LEGEND = "{{circuit_breaker_name}} ({{job}})"
NO_DATA = "No data: no breaker is reporting"

CONDITIONS = {
    Condition.CLOSED: ("Closed", "green"),
    Condition.IDLE: ("Half-open, no calls", "#8e8e8e"),
    Condition.FORCED_CLOSED: ("Forced closed", "super-light-purple"),
    Condition.SHADOW_THROTTLED: ("Shadow: would throttle", "super-light-blue"),
    Condition.SHADOW_OPEN: ("Shadow: would be open", "blue"),
    Condition.RAMPING_UP: ("Ramping up", "yellow"),
    Condition.THROTTLED: ("Throttled", "orange"),
    Condition.FORCED_OPEN: ("Forced open", "dark-purple"),
    Condition.OPEN: ("Open", "red"),
}


@dataclass(frozen=True)
class Column:
    """A table's column. It shows the values of `expr`, or else a `field` of some query's result."""

    heading: str
    expr: str | None = None
    field: str | None = None
    unit: str = "string"
    """As anything else, a circuit named 007 would show as 7."""
    width: int | None = None
    decimals: int | None = None
    wrap: bool | None = None


def query(expr: str, legend: str = CIRCUIT_LEGEND) -> prometheus.Dataquery:
    return _promql(expr).legend_format(legend).range()


def _promql(expr: str) -> prometheus.Dataquery:
    # A query's own interval replaces the sample interval that the datasource assumes.
    return prometheus.Dataquery().expr(expr).interval("$resolution")


def _panel(
    kind: Any, title: str, description: str, source: kinds.DataSourceRef, *targets: Any
) -> Any:
    panel = kind.Panel().title(title).description(description).datasource(source)
    for ref_id, target in zip(ascii_uppercase, targets, strict=False):
        panel.with_target(target.ref_id(ref_id).datasource(source))
    return panel


def _legend() -> common.VizLegendOptions:
    return (
        common.VizLegendOptions()
        .show_legend(True)
        .display_mode(kinds.LegendDisplayMode.LIST)
        .placement(kinds.LegendPlacement.BOTTOM)
    )


def _tooltip(mode: kinds.TooltipDisplayMode) -> common.VizTooltipOptions:
    return common.VizTooltipOptions().mode(mode).sort(kinds.SortOrder.DESCENDING)


def _setting(name: str, value: object) -> models.DynamicConfigValue:
    return models.DynamicConfigValue(name, value)


def _fixed(colour: str) -> dict[str, str]:
    return {"mode": "fixed", "fixedColor": colour}


def _condition_names() -> models.ValueMap:
    return models.ValueMap(
        {
            str(condition.value): models.ValueMappingResult(text, colour, index=condition.value)
            for condition, (text, colour) in CONDITIONS.items()
        }
    )


def when_absent(text: str, colour: str) -> models.SpecialValueMap:
    result = models.ValueMappingResult(text, colour)
    return models.SpecialValueMap(
        models.DashboardSpecialValueMapOptions(models.SpecialValueMatch.NULL, result)
    )


def number(title: str, description: str, expr: str, colour: str, unit: str = "none") -> Any:
    """One figure, which takes its colour when it is above 0."""
    steps = [models.Threshold(None, "transparent"), models.Threshold(1e-9, colour)]
    return (
        _panel(stat, title, description, METRICS, _promql(expr).instant())
        .unit(unit)
        .mappings([when_absent("No data", "dark-yellow")])
        .thresholds(dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(steps))
        .color_mode(kinds.BigValueColorMode.BACKGROUND_SOLID)
        .graph_mode(kinds.BigValueGraphMode.NONE)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .span(3)
        .height(3)
    )


def lines(
    title: str,
    description: str,
    unit: str,
    *targets: prometheus.Dataquery,
    colours: dict[str, str] | None = None,
) -> Any:
    # Grafana's usual palette begins with green, which would make a failing circuit look well.
    shades = dashboard.FieldColor().mode(models.FieldColorModeId.SHADES).fixed_color("blue")
    legend = (
        _legend()
        .display_mode(kinds.LegendDisplayMode.TABLE)
        .placement(kinds.LegendPlacement.RIGHT)
        .calcs(["last"])
        .sort_by("Last")
        .sort_desc(True)
    )
    panel = (
        _panel(timeseries, title, description, METRICS, *targets)
        .unit(unit)
        .min(0)
        .color_scheme(shades)
        .line_width(2)
        .legend(legend)
        .tooltip(_tooltip(kinds.TooltipDisplayMode.MULTI))
        .span(12)
        .height(8)
    )
    for series, colour in (colours or {}).items():
        panel.override_by_name(series, [_setting("color", _fixed(colour))])
    return panel


def shares(title: str, description: str, expr: str) -> Any:
    """Lines from 0 to 100%, each coloured by its last value: from blue, through yellow, to red."""
    by_value = dashboard.FieldColor().mode(models.FieldColorModeId.CONTINUOUS_BL_YL_RD)
    return lines(title, description, "percentunit", query(expr)).max(1).color_scheme(by_value)


def timeline(title: str, description: str, expr: str) -> Any:
    return (
        _panel(statetimeline, title, description, METRICS, query(expr))
        .unit("none")
        .no_value(NO_DATA)
        # With the default of thresholds, Grafana would merge states that share a threshold.
        .color_scheme(dashboard.FieldColor().mode(models.FieldColorModeId.FIXED))
        .mappings([_condition_names()])
        .merge_values(True)
        .show_value(kinds.VisibilityMode.NEVER)
        .per_page(10)
        .max_data_points(300)
        .legend(_legend())
        .tooltip(_tooltip(kinds.TooltipDisplayMode.SINGLE))
        .span(24)
        .height(8)
    )


def _transformation(name: str, **options: object) -> models.DataTransformerConfig:
    return models.DataTransformerConfig(name, options=options)


def _show_only(headings: dict[str, str]) -> list[models.DataTransformerConfig]:
    """Keep these fields, in this order, and give them these headings."""
    order = {field: index for index, field in enumerate(headings)}
    return [
        _transformation("filterFieldsByName", include={"names": list(headings)}),
        _transformation("organize", indexByName=order, renameByName=headings),
    ]


# The link keeps Job as it is, because logs and traces may know the service by another name.
_SHOW_THIS_CIRCUIT = {
    "title": "Show only this circuit",
    "url": "/d/${__dashboard.uid}?${__url_time_range}&var-breaker=${__value.raw:percentencode}"
    + "".join(
        f"&${{{name}:queryparam}}"
        for name in ("datasource", "job", "instance", "resolution", "logs", "traces")
    ),
}


def condition_table(title: str, description: str, columns: list[Column], then_by: str) -> Any:
    """The queries' results side by side, sorted by Condition and then by another column."""
    targets, headings = [], {}
    for column in columns:
        if column.expr:
            headings[f"Value #{ascii_uppercase[len(targets)]}"] = column.heading
            targets.append(_promql(column.expr).instant().format(PromQueryFormat.TABLE))
        else:
            headings[column.field] = column.heading
    # Grafana sorts by one field at a time, and keeps the order of equal rows.
    sorts = [
        _transformation("sortBy", sort=[{"field": heading, "desc": True}])
        for heading in (then_by, "Condition")
    ]
    coloured = _setting("custom.cellOptions", {"type": "color-background", "mode": "basic"})
    panel = (
        _panel(table, title, description, METRICS, *targets)
        .unit("none")
        .transformations([_transformation("merge"), *_show_only(headings), *sorts])
        .override_by_name("Condition", [_setting("mappings", [_condition_names()]), coloured])
        .override_by_name("Circuit", [_setting("links", [_SHOW_THIS_CIRCUIT])])
        .align(kinds.FieldTextAlignment.LEFT)
        .span(24)
    )
    for column in columns:
        settings = {
            "unit": column.unit,
            "decimals": column.decimals,
            "custom.width": column.width,
            "custom.wrapText": column.wrap,
            # Otherwise an empty cell would show the message that is meant for an empty table.
            "noValue": "-",
        }
        given = [_setting(name, value) for name, value in settings.items() if value is not None]
        panel.override_by_name(column.heading, given)
    return panel


def log_lines(title: str, description: str, expr: str) -> Any:
    return (
        _panel(logs, title, description, LOGS, loki.Dataquery().expr(expr).max_lines(500))
        .show_time(True)
        .enable_log_details(True)
        .wrap_log_message(True)
        .sort_order(kinds.LogsSortOrder.DESCENDING)
        .span(24)
        .height(9)
    )


def spans(title: str, description: str, traceql: str, headings: dict[str, str]) -> Any:
    target = tempo.Dataquery().query_type("traceql").query(traceql).limit(50)
    return (
        _panel(table, title, description, TRACES, target.table_type(SearchTableType.SPANS))
        # The link on a span's id reads the hidden field.
        .transformations(_show_only({**headings, "traceIdHidden": ""}))
        .span(24)
        .height(9)
    )
