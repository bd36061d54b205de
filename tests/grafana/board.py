"""Reads the committed dashboard and rules, and fills in variables as Grafana would."""

import json
import re
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "grafana"
RULES_FILE = FOLDER / "prometheus-rules.yaml"
DASHBOARD = json.loads((FOLDER / "dashboard.json").read_text())
RULES = yaml.safe_load(RULES_FILE.read_text())["groups"][0]["rules"]
PANELS = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]
VARIABLES = {variable["name"]: variable for variable in DASHBOARD["templating"]["list"]}
ANNOTATION = DASHBOARD["annotations"]["list"][0]["expr"]
PROMQL = {
    (panel["title"], target["refId"]): target
    for panel in PANELS
    for target in panel["targets"]
    if target["datasource"]["type"] == "prometheus"
}


def fill(expr, *, span, step, rate_window=None, **chosen):
    """Times are in seconds. A variable that is not chosen stands at All."""
    values = {
        **{name: variable.get("allValue") for name, variable in VARIABLES.items()},
        "__range": f"{span}s",
        "__range_s": span,
        "__interval": f"{step}s",
        "__interval_ms": step * 1000,
        "__rate_interval": f"{rate_window or 4 * step}s",
        **chosen,
    }
    return re.sub(r"\$(\w+)", lambda match: str(values[match[1]]), expr)
