"""Reads the committed dashboard and rules, and fills in variables as Grafana would."""

import json
import math
import re
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "grafana"
RULES_FILE = FOLDER / "prometheus-rules.yaml"
DASHBOARD = json.loads((FOLDER / "dashboard.json").read_text())
RULES = yaml.safe_load(RULES_FILE.read_text())["groups"][0]["rules"]


def panels_of(dashboard):
    """Every panel but the rows, with those inside collapsed rows."""
    return [each for panel in dashboard["panels"] for each in panel.get("panels", [panel])]


PANELS = panels_of(DASHBOARD)
VARIABLES = {variable["name"]: variable for variable in DASHBOARD["templating"]["list"]}
ANNOTATION = DASHBOARD["annotations"]["list"][0]["expr"]
PROMQL = {
    (panel["title"], target["refId"]): target
    for panel in PANELS
    for target in panel["targets"]
    if target["datasource"]["type"] == "prometheus"
}
TABLE = "Circuits now, worst first"


def column(title, heading):
    """The query behind a table's column."""
    [panel] = (each for each in PANELS if each["title"] == title)
    [organize] = (each for each in panel["transformations"] if each["id"] == "organize")
    [field] = (old for old, new in organize["options"]["renameByName"].items() if new == heading)
    return PROMQL[title, field.removeprefix("Value #")]["expr"]


def fill(expr, *, end, span, step, rate_window=None, **chosen):
    """Times are in seconds. A variable that is not chosen stands at All."""
    values = {
        **{name: variable.get("allValue") for name, variable in VARIABLES.items()},
        "__from": int(end - span),
        "__to": math.ceil(end),
        "__range": f"{span}s",
        "__interval": f"{step}s",
        "__rate_interval": f"{rate_window or 4 * step}s",
        **chosen,
    }
    return re.sub(r"\$\{?(\w+)(:[a-z:]+})?", lambda match: str(values[match[1]]), expr)
