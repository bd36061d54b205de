"""The alerts, written once and laid out both for Prometheus and for Grafana."""

from dataclasses import dataclass
from typing import Any

from grafana import promql as q

GROUP = "tripwatch"
_every = q.Scope()
_CIRCUIT = "Circuit {{ $labels.circuit_breaker_name }} of {{ $labels.job }}"


@dataclass(frozen=True)
class Alert:
    name: str
    expr: str  # Grafana fires on a value above 0, Prometheus on any value at all.
    pending_for: str
    severity: str
    summary: str
    description: str

    def annotations(self, runbook_url: str) -> dict[str, str]:
        return {
            "summary": f"{_CIRCUIT} {self.summary}.",
            "description": self.description,
            "runbook_url": f"{runbook_url}#{self.name.lower()}",
        }


def _unforced_calls(*matchers: str) -> str:
    rates = f"rate({_every(q.CALLS, *matchers)}[5m])"
    return f"sum by ({q.CIRCUIT}) ({q.unless(rates, _every.in_mode(q.FORCED))})"


# A share of the time rather than the state now, so that a brief close does not reset the alert.
_MOSTLY_NOT_CLOSED = (
    f"sum by ({q.INSTANCE}) (avg_over_time({_every(q.STATUS, q.NOT_CLOSED)}[5m])) > 0.5"
)

ALERTS = (
    Alert(
        "CircuitBreakerOpen",
        q.count_instances(_every.held_open(_MOSTLY_NOT_CLOSED)),
        # Longer than q.LATELY, so that one trip followed by silence never pages.
        pending_for="4m",
        severity="critical",
        summary="is open",
        description="On at least one instance it has been open or probing for most of the "
        "last 5 minutes, and the dependency has not recovered.",
    ),
    Alert(
        "CircuitBreakerFlapping",
        # The worst instance, not the sum: one outage trips every instance once.
        f"max by ({q.CIRCUIT}) (round(increase({_every(q.TRANSITIONS, q.TRIP)}[15m]))) >= 5",
        pending_for="1m",
        severity="warning",
        summary="is flapping",
        description="One instance tripped 5 times or more in 15 minutes.",
    ),
    Alert(
        "CircuitBreakerRejectingCalls",
        f"({_unforced_calls(q.REJECTED)} > 0.1) / {_unforced_calls()} > 0.1",
        pending_for="10m",
        severity="warning",
        summary="is rejecting many calls",
        description="For 10 minutes it has rejected more than 10% of its calls, and more than "
        "6 calls a minute.",
    ),
    Alert(
        "CircuitBreakerLeftForced",
        q.count_instances(_every.in_mode(q.FORCED)),
        pending_for="1h",
        severity="warning",
        summary="is still forced",
        description="It has been forced open or closed for an hour, and follows its dependency "
        "again only after reset().",
    ),
)


def for_prometheus(runbook_url: str) -> dict[str, Any]:
    rules = [
        {
            "alert": alert.name,
            "expr": alert.expr,
            "for": alert.pending_for,
            "labels": {"severity": alert.severity},
            "annotations": alert.annotations(runbook_url),
        }
        for alert in ALERTS
    ]
    return {"groups": [{"name": GROUP, "rules": rules}]}


def for_grafana(runbook_url: str, datasource_uid: str) -> dict[str, Any]:
    """The provisioning file's layout, which differs from that of the SDK's alert builders."""
    above_zero = {
        "refId": "B",
        "type": "threshold",
        "expression": "A",
        "conditions": [{"evaluator": {"type": "gt", "params": [0]}}],
    }
    rules = [
        {
            "uid": alert.name,
            "title": alert.name,
            "condition": "B",
            "for": alert.pending_for,
            "noDataState": "OK",
            "execErrState": "Error",
            "labels": {"severity": alert.severity},
            "annotations": alert.annotations(runbook_url),
            "data": [
                {
                    "refId": "A",
                    "datasourceUid": datasource_uid,
                    "relativeTimeRange": {"from": 900, "to": 0},
                    "model": {"refId": "A", "expr": alert.expr, "instant": True},
                },
                {"refId": "B", "datasourceUid": "__expr__", "model": above_zero},
            ],
        }
        for alert in ALERTS
    ]
    group = {"orgId": 1, "name": GROUP, "folder": GROUP, "interval": "30s", "rules": rules}
    return {"apiVersion": 1, "groups": [group]}
