"""What can be known of the dashboard, the alerts and the stack without Grafana or Docker."""

import copy
import json
import re
import subprocess
import sys
from itertools import pairwise

import pytest
import yaml

from tests.grafana.board import (
    ANNOTATION,
    DASHBOARD,
    FOLDER,
    PANELS,
    PROMQL,
    ROOT,
    RULES,
    VARIABLES,
    panels_of,
)
from tests.support import require
from tripwatch.demo.script import ACTS, USUAL_DURATION
from tripwatch.fallbacks import names as fallback_names
from tripwatch.telemetry import names as telemetry_names

COMPOSE = yaml.safe_load((ROOT / "docker-compose.yml").read_text())
PROVISIONING = "/otel-lgtm/grafana/conf/provisioning"


def run(*command):
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def generate(*arguments):
    return run(sys.executable, "-m", "grafana", *arguments)


def test_the_generated_files_are_current():
    result = generate("--check")
    assert result.returncode == 0, result.stderr


def test_options_reach_the_rules_and_a_stale_file_is_named(tmp_path):
    generate("--out", tmp_path, "--runbook-url", "https://wiki.test/r", "--datasource-uid", "mine")
    rules = (tmp_path / "provisioning/alerting.yaml").read_text()
    assert "https://wiki.test/r#circuitbreakeropen" in rules
    assert "datasourceUid: mine" in rules

    result = generate("--out", tmp_path, "--check")
    assert result.returncode == 1
    assert "stale: prometheus-rules.yaml, provisioning/alerting.yaml;" in result.stderr


def npm_check(path):
    require("node")
    # Installed by `npm install --prefix grafana`.
    require(str(FOLDER / "node_modules/.bin/tsc"))
    return run("node", FOLDER / "check.js", path)


def test_the_dashboard_fits_grafanas_schema_and_its_logql_and_traceql_parse():
    result = npm_check(FOLDER / "dashboard.json")
    assert result.returncode == 0, result.stderr


def test_the_schema_and_syntax_checks_catch_mistakes(tmp_path):
    broken = copy.deepcopy(DASHBOARD)
    panels = {panel["title"]: panel for panel in panels_of(broken)}
    panels["Open"]["options"]["colorMode"] = "loud"
    panels["State"]["options"]["mergeValue"] = True
    panels["Latency"]["gridPos"]["w"] = "wide"
    panels["Pressure"]["fieldConfig"]["defaults"]["custom"]["fillOpacity"] = "some"
    panels["State changes"]["targets"][0]["expr"] += " | | json"
    panels["Traces of trips"]["targets"][0]["query"] = "{ span.a = }"
    (tmp_path / "broken.json").write_text(json.dumps(broken))

    result = npm_check(tmp_path / "broken.json")

    assert result.returncode == 1
    blamed = {line.partition(":")[0] for line in result.stderr.splitlines() if line[0] != " "}
    assert blamed == {"Open", "State", "Latency", "Pressure", "State changes", "Traces of trips"}


def test_panels_are_described_numbered_and_do_not_overlap():
    everything = PANELS + [panel for panel in DASHBOARD["panels"] if panel["type"] == "row"]
    assert len({panel["id"] for panel in everything}) == len(everything)
    cells = [
        (x, y)
        for box in (panel["gridPos"] for panel in everything)
        for x in range(box["x"], box["x"] + box["w"])
        for y in range(box["y"], box["y"] + box["h"])
    ]
    assert len(cells) == len(set(cells))
    assert max(x for x, _ in cells) == 23
    for panel in PANELS:
        assert panel["description"]
        if panel["datasource"]["type"] == "prometheus":
            assert panel["fieldConfig"]["defaults"]["unit"]


def test_every_variable_used_is_defined_and_every_one_defined_is_used():
    used = set(re.findall(r"\$\{?([a-z]\w*)", json.dumps(DASHBOARD)))
    assert used == set(VARIABLES)


def test_every_selector_obeys_the_variables():
    for expr in [ANNOTATION, *(target["expr"] for target in PROMQL.values())]:
        selectors = re.findall(r"((?:circuit_breaker|tripwatch)_\w+)\{((?:`.*?`|[^}])*)\}", expr)
        assert selectors
        for metric, matchers in selectors:
            assert 'job=~"$job", instance=~"$instance"' in matchers
            has_no_breaker = "_queue_" in metric or "_worker_" in metric
            assert ("circuit_breaker_name=~`${breaker:regex}`" in matchers) != has_no_breaker


def test_latency_asks_for_exemplars():
    assert PROMQL["Latency", "B"]["exemplar"] is True


def test_promtool_accepts_the_rules():
    require("promtool")
    result = run("promtool", "check", "rules", "--lint-fatal", FOLDER / "prometheus-rules.yaml")
    assert result.returncode == 0, result.stdout + result.stderr


def test_each_alert_links_to_a_section_of_the_runbook():
    for rule in RULES:
        page, anchor = rule["annotations"]["runbook_url"].split("#")
        assert f"\n## {anchor}\n" in (ROOT / page).read_text().lower()


def test_grafanas_alert_file_has_the_provisioning_shape_and_the_same_rules():
    document = yaml.safe_load((FOLDER / "provisioning/alerting.yaml").read_text())
    assert document.keys() == {"apiVersion", "groups"}
    assert document["apiVersion"] == 1
    [group] = document["groups"]
    assert group.keys() == {"orgId", "name", "folder", "interval", "rules"}
    assert re.fullmatch(r"[1-9]\d*0s", group["interval"])
    assert len({rule["uid"] for rule in group["rules"]}) == len(RULES)

    for rule, twin in zip(group["rules"], RULES, strict=True):
        query, threshold, *cause = rule["data"]
        assert re.fullmatch(r"[\w-]{1,40}", rule["uid"])
        assert (rule["noDataState"], rule["execErrState"]) == ("OK", "Error")
        assert "$" not in str(rule["labels"])
        assert query["datasourceUid"] == "prometheus"
        assert query["relativeTimeRange"]["from"] > query["relativeTimeRange"]["to"]
        assert query["model"]["instant"] is True
        assert threshold["datasourceUid"] == "__expr__"
        assert threshold["refId"] == rule["condition"] != query["refId"]
        assert threshold["model"]["type"] == "threshold"
        assert threshold["model"]["expression"] == query["refId"]
        assert threshold["model"]["conditions"] == [{"evaluator": {"type": "gt", "params": [0]}}]
        # The two differ in how their summaries look up the cause.
        summary = rule["annotations"].pop("summary")
        assert ("$values.C." in summary) == ([each["refId"] for each in cause] == ["C"])
        annotations = dict(twin["annotations"])
        assert annotations.pop("summary").split("{{ range")[0] == summary.split("{{ with")[0]
        assert {**twin, "annotations": annotations} == {
            "alert": rule["title"],
            "expr": query["model"]["expr"],
            **{key: rule[key] for key in ("for", "labels", "annotations")},
        }


def test_compose_accepts_the_file():
    require("docker-compose")
    result = run("docker-compose", "config", "-q")
    assert result.returncode == 0, result.stderr


def test_the_mounts_exist_and_make_our_dashboard_the_home_page():
    stack = COMPOSE["services"]["lgtm"]
    mounts = {}
    for volume in stack["volumes"]:
        source, target, mode = volume.split(":")
        assert mode == "ro"
        mounts[target] = yaml.safe_load((ROOT / source).read_text())

    home = stack["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
    [provider] = mounts.pop(f"{PROVISIONING}/dashboards/custom.yaml")["providers"]
    assert home.rpartition("/")[0] == provider["options"]["path"]
    assert mounts.pop(home)["uid"] == DASHBOARD["uid"]
    assert f"./grafana/dashboard.json:{home}:ro" in stack["volumes"]
    assert mounts.pop(f"{PROVISIONING}/alerting/tripwatch.yaml")["groups"]
    assert not mounts


def test_each_outage_and_recovery_of_the_stacks_demo_outlasts_the_rate_window():
    command = COMPOSE["services"]["demo"]["command"]
    stretch = float(command[command.index("--duration") + 1]) / USUAL_DURATION
    [link] = re.findall(r"http://\S+/d/tripwatch\S+", (ROOT / "docker-compose.yml").read_text())
    assert link in (ROOT / "docs/dashboard.md").read_text()
    rate_window = 4 * int(re.search(r"var-resolution=(\d+)s", link)[1])
    for act, following in pairwise(ACTS[1:]):
        assert (following.start - act.start) * stretch >= rate_window


def test_the_stack_is_pinned_local_and_unprivileged():
    dockerfile = (ROOT / "Dockerfile").read_text()
    assert re.search(r":[\d.]+@sha256:[0-9a-f]{64}$", COMPOSE["services"]["lgtm"]["image"])
    assert re.search(r"^FROM python:\d+\.\d+\.\d+-", dockerfile, re.M)
    assert re.search(r"^USER [1-9]\d*$", dockerfile, re.M)
    ports = [port for each in COMPOSE["services"].values() for port in each.get("ports", [])]
    assert {port.split(":")[0] for port in ports} == {"127.0.0.1"}


def test_the_image_copies_only_what_exists_and_is_let_through():
    let_through = (ROOT / ".dockerignore").read_text().split()
    copies = re.findall(r"^COPY (.+) \S+$", (ROOT / "Dockerfile").read_text(), re.M)
    for source in " ".join(copies).split():
        assert (ROOT / source).exists()
        assert f"!{source}" in let_through


@pytest.mark.parametrize("module", [telemetry_names, fallback_names], ids=lambda m: m.__name__)
def test_the_signal_reference_has_every_name(module):
    page = (ROOT / "docs/signals.md").read_text().replace("`.", "`circuit_breaker.")
    names = {value for key, value in vars(module).items() if key.isupper()}
    assert names - set(re.findall(r"`([\w.]+)[` ]", page)) == set()
