"""The alerts, written once and laid out both for Prometheus and for Grafana."""

from dataclasses import dataclass
from typing import Any

from grafana import promql as q
from grafana.promql import BREAKER, CIRCUIT, LATELY
from tripwatch.breaker.metrics import Condition

GROUP = "tripwatch"
_every = q.Scope()
_THE_CIRCUIT = "Circuit {{ $labels.circuit_breaker_name }} of {{ $labels.job }}"


@dataclass(frozen=True)
class Alert:
    name: str
    expr: str  # Grafana fires on a value above 0, Prometheus on any value at all.
    pending_for: str
    severity: str
    summary: str
    description: str
    names_cause_of: Condition | None = None
    """The cause goes in the summary. As a label, a new cause would restart the alert's wait."""

    def annotations(self, runbook_url: str, cause_template: str) -> dict[str, str]:
        return {
            "summary": f"{self.summary}{cause_template}.",
            "description": self.description,
            "runbook_url": f"{runbook_url}#{self.name.lower()}",
        }


def _mostly(condition: Condition, scope: q.Scope = _every) -> str:
    """The live breakers that were in this condition for most of the last 5 minutes.

    It is the median and not the latest sample, so that a brief close does not reset an alert.
    A new process counts only after 2 minutes, or its first sample alone would be the median.
    """
    series = scope(q.CONDITION)
    median = f"quantile_over_time(0.5, {series}[5m])"
    reporting = f"present_over_time({series}[{LATELY}])"
    not_new = f"present_over_time({series}[{LATELY}] offset 2m)"
    return f"{median} == {condition} and {reporting} and {not_new}"


def _cause(condition: Condition, scope: q.Scope = _every) -> str:
    """For each circuit, a series with the cause that its first such breaker gives."""
    began = f"max_over_time({scope(q.INCIDENT_START)}[5m]) > 0"
    return f"bottomk by ({CIRCUIT}) (1, {began} and on ({BREAKER}) ({_mostly(condition, scope)}))"


# Not the bare series: one failed scrape would remove it, and restart an alert's wait.
_FORCED = f"last_over_time({_every(q.MODE_STATUS, q.FORCED)}[{LATELY}]) > 0"


def _unforced_calls(*matchers: str) -> str:
    rates = f"rate({_every(q.CALLS, *matchers)}[5m])"
    return f"sum by ({CIRCUIT}) ({rates} unless on ({BREAKER}) {_FORCED})"


ALERTS = (
    Alert(
        "CircuitBreakerOpen",
        f"count by ({CIRCUIT}) ({_mostly(Condition.OPEN)})",
        # Longer than LATELY, so that a process that trips and then exits never pages.
        pending_for="4m",
        severity="critical",
        summary=f"{_THE_CIRCUIT} is open",
        description="In at least one process it has been open or probing for most of the "
        "last 5 minutes, and the dependency has not recovered.",
        names_cause_of=Condition.OPEN,
    ),
    Alert(
        "CircuitBreakerThrottling",
        f"count by ({CIRCUIT}) ({_mostly(Condition.THROTTLED)})",
        pending_for="10m",
        severity="warning",
        summary=f"{_THE_CIRCUIT} is throttling calls",
        description="For over 10 minutes its dependency has served only part of the calls, and "
        "at least one process has been rejecting the rest.",
        names_cause_of=Condition.THROTTLED,
    ),
    Alert(
        "CircuitBreakerFlapping",
        # The worst process, not the sum: one outage trips every process once.
        f"max by ({CIRCUIT}) (round(increase({_every(q.TRANSITIONS, q.TRIP)}[15m]))) >= 5",
        pending_for="1m",
        severity="warning",
        summary=f"{_THE_CIRCUIT} is flapping",
        description="One process tripped 5 times or more in 15 minutes.",
    ),
    Alert(
        "CircuitBreakerRejectingCalls",
        f"({_unforced_calls(q.REJECTED)} > 0.1) / {_unforced_calls()} > 0.1",
        pending_for="10m",
        severity="warning",
        summary=f"{_THE_CIRCUIT} is rejecting many calls",
        description="For 10 minutes it has rejected more than 10% of its calls, and more than "
        "6 calls a minute.",
    ),
    Alert(
        "CircuitBreakerLeftForced",
        f"count by ({CIRCUIT}) ({_FORCED})",
        pending_for="1h",
        severity="warning",
        summary=f"{_THE_CIRCUIT} is still forced",
        description="It has been forced open or closed for an hour, and follows its dependency "
        "again only after reset().",
    ),
    Alert(
        "CircuitBreakerWorkerHung",
        f"count by (job, instance) ({q.WORKER_UP} == 0)",
        pending_for="5m",
        severity="warning",
        summary="A worker of {{ $labels.job }} on {{ $labels.instance }} does not answer",
        description="For 5 minutes a live worker has missed every scrape, so the other alerts "
        "and the dashboard see only its old values.",
    ),
)


def _prometheus_rule(alert: Alert, runbook_url: str) -> dict[str, Any]:
    cause = ""
    if alert.names_cause_of:
        # %q quotes the names, so that they stay text in the query.
        query = _cause(alert.names_cause_of, q.Scope(("job=%[1]q", f"{q.NAME}=%[2]q")))
        series = f"printf `{query}` $labels.job $labels.{q.NAME} | query"
        cause = "{{ range " + series + " }}: {{ .Labels." + q.CAUSE + " }}{{ end }}"
    return {
        "alert": alert.name,
        "expr": alert.expr,
        "for": alert.pending_for,
        "labels": {"severity": alert.severity},
        "annotations": alert.annotations(runbook_url, cause),
    }


def for_prometheus(runbook_url: str) -> dict[str, Any]:
    rules = [_prometheus_rule(alert, runbook_url) for alert in ALERTS]
    return {"groups": [{"name": GROUP, "rules": rules}]}


def _grafana_rule(alert: Alert, runbook_url: str, datasource_uid: str) -> dict[str, Any]:
    def query(ref_id: str, expr: str) -> dict[str, Any]:
        return {
            "refId": ref_id,
            "datasourceUid": datasource_uid,
            "relativeTimeRange": {"from": 900, "to": 0},
            "model": {"refId": ref_id, "expr": expr, "instant": True},
        }

    above_zero = {
        "refId": "B",
        "type": "threshold",
        "expression": "A",
        "conditions": [{"evaluator": {"type": "gt", "params": [0]}}],
    }
    data = [
        query("A", alert.expr),
        {"refId": "B", "datasourceUid": "__expr__", "model": above_zero},
    ]
    cause = ""
    if alert.names_cause_of:
        # Grafana's templates cannot run a query, but they see the rule's other results. One
        # empty result would silence the whole rule, so this one falls back on the alert's own.
        data.append(query("C", f"{_cause(alert.names_cause_of)} or on ({CIRCUIT}) {alert.expr}"))
        cause = "{{ with $values.C.Labels." + q.CAUSE + " }}: {{ . }}{{ end }}"
    return {
        "uid": alert.name,
        "title": alert.name,
        "condition": "B",
        "for": alert.pending_for,
        "noDataState": "OK",
        "execErrState": "Error",
        "labels": {"severity": alert.severity},
        "annotations": alert.annotations(runbook_url, cause),
        "data": data,
    }


def for_grafana(runbook_url: str, datasource_uid: str) -> dict[str, Any]:
    """The provisioning file's layout, which differs from that of the SDK's alert builders."""
    rules = [_grafana_rule(alert, runbook_url, datasource_uid) for alert in ALERTS]
    group = {"orgId": 1, "name": GROUP, "folder": GROUP, "interval": "30s", "rules": rules}
    return {"apiVersion": 1, "groups": [group]}
