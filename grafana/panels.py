"""The look of each kind of panel, in Grafana's foundation SDK."""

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

from grafana import promql

METRICS = kinds.DataSourceRef("prometheus", "${datasource}")
LOGS = kinds.DataSourceRef("loki", "${logs}")
TRACES = kinds.DataSourceRef("tempo", "${traces}")
CIRCUIT_LEGEND = "{{circuit_breaker_name}} ({{job}})"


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


def number(title: str, description: str, expr: str, unit: str, alarm: float, colour: str) -> Any:
    """One figure, green until it reaches `alarm`."""
    steps = [models.Threshold(None, "green"), models.Threshold(alarm, colour)]
    return (
        _panel(stat, title, description, METRICS, _promql(expr).instant())
        .unit(unit)
        .mappings([_grey_when_absent()])
        .thresholds(dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(steps))
        .color_mode(kinds.BigValueColorMode.BACKGROUND)
        .graph_mode(kinds.BigValueGraphMode.NONE)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .span(6)
        .height(4)
    )


def _grey_when_absent() -> models.SpecialValueMap:
    result = models.ValueMappingResult("No data", "gray")
    return models.SpecialValueMap(
        models.DashboardSpecialValueMapOptions(models.SpecialValueMatch.NULL, result)
    )


def lines(
    title: str,
    description: str,
    unit: str,
    *targets: prometheus.Dataquery,
    colours: dict[str, str] | None = None,
) -> Any:
    panel = (
        _panel(timeseries, title, description, METRICS, *targets)
        .unit(unit)
        .min(0)
        .fill_opacity(10)
        .legend(_legend())
        .tooltip(_tooltip(kinds.TooltipDisplayMode.MULTI))
        .span(8)
        .height(8)
    )
    for series, colour in (colours or {}).items():
        panel.override_by_name(series, [_setting("color", {"mode": "fixed", "fixedColor": colour})])
    return panel


def timeline(
    title: str, description: str, states: dict[Any, tuple[str, str]], *targets: prometheus.Dataquery
) -> Any:
    texts = {
        str(int(value)): models.ValueMappingResult(text, colour, index=int(value))
        for value, (text, colour) in states.items()
    }
    return (
        _panel(statetimeline, title, description, METRICS, *targets)
        .unit("none")
        # With the default of thresholds, Grafana would merge states that share a threshold.
        .color_scheme(dashboard.FieldColor().mode(models.FieldColorModeId.FIXED))
        .mappings([models.ValueMap(texts)])
        .merge_values(True)
        .show_value(kinds.VisibilityMode.NEVER)
        .per_page(12)
        .max_data_points(500)
        .legend(_legend())
        .tooltip(_tooltip(kinds.TooltipDisplayMode.SINGLE))
        .span(24)
        .height(10)
    )


def circuit_table(
    title: str, description: str, columns: dict[str, tuple[str, str]], labels: dict[str, str]
) -> Any:
    """A row for each circuit. `columns` maps a heading to its query and unit."""
    targets = [
        _promql(expr).instant().format(PromQueryFormat.TABLE) for expr, _ in columns.values()
    ]
    headings = {
        promql.NAME: "Circuit",
        "job": "Job",
        **{f"Value #{ref}": name for ref, name in zip(ascii_uppercase, columns, strict=False)},
        **labels,
    }
    layout = {
        "excludeByName": {"Time": True},
        "renameByName": headings,
        "indexByName": {field: index for index, field in enumerate(headings)},
    }
    narrow_down = {
        "title": "Show only this circuit",
        "url": "/d/${__dashboard.uid}?${__url_time_range}&${datasource:queryparam}"
        "&${resolution:queryparam}&${logs:queryparam}&${traces:queryparam}"
        "&var-job=${__data.fields.Job:percentencode}&var-breaker=${__value.text:percentencode}",
    }
    panel = (
        _panel(table, title, description, METRICS, *targets)
        .unit("none")
        .no_value("None")
        .with_transformation(models.DataTransformerConfig("merge", options={}))
        .with_transformation(models.DataTransformerConfig("organize", options=layout))
        .override_by_name("Circuit", [_setting("links", [narrow_down])])
        .span(24)
        .height(6)
    )
    for heading, (_, unit) in columns.items():
        panel.override_by_name(heading, [_setting("unit", unit)])
    return panel


def log_lines(title: str, description: str, expr: str) -> Any:
    return (
        _panel(logs, title, description, LOGS, loki.Dataquery().expr(expr).max_lines(500))
        .show_time(True)
        .enable_log_details(True)
        .wrap_log_message(True)
        .sort_order(kinds.LogsSortOrder.DESCENDING)
        .span(12)
        .height(12)
    )


def spans(title: str, description: str, traceql: str) -> Any:
    target = tempo.Dataquery().query_type("traceql").query(traceql).limit(50)
    return (
        _panel(table, title, description, TRACES, target.table_type(SearchTableType.SPANS))
        .span(12)
        .height(12)
    )
