"""The open-circuit alert, from a running service to a webhook."""

import json
import re

import yaml

from tests.grafana import live
from tests.grafana.board import RULES
from tests.grafana.receiver import receiving
from tests.support import eventually


def hurried(text):
    """The same rule, with each minute lasting half a second."""
    text = re.sub(r"\b(\d+)s\b", lambda match: f"{int(match[1]) * 500 // 60}ms", text)
    return re.sub(r"\b(\d+)m\b", lambda match: f"{int(match[1]) * 500}ms", text)


def test_the_open_alert_reaches_a_webhook_firing_and_then_resolved(tmp_path):
    [rule] = (rule for rule in RULES if rule["alert"] == "CircuitBreakerOpen")
    rule = json.loads(hurried(json.dumps(rule)))
    rules_file = tmp_path / "rules.yaml"
    rules_file.write_text(yaml.safe_dump({"groups": [{"name": "hurried", "rules": [rule]}]}))

    with receiving() as webhook, live.service(tmp_path, "shop", "b") as (step, target):
        routing = {
            "route": {"receiver": "hook", "group_wait": "100ms", "group_interval": "200ms"},
            "receivers": [{"name": "hook", "webhook_configs": [{"url": webhook.url}]}],
        }
        flags = ["--cluster.listen-address=", f"--storage.path={tmp_path / 'alerts'}"]

        def delivered(status):
            alerts = (alert for post in webhook.posts for alert in json.loads(post.body)["alerts"])
            return next((alert for alert in alerts if alert["status"] == status), None)

        with (
            live.server("prometheus-alertmanager", tmp_path, routing, *flags) as address,
            live.prometheus(
                tmp_path,
                "shop",
                [target],
                rule_files=[str(rules_file)],
                alerting={"alertmanagers": [{"static_configs": [{"targets": [address]}]}]},
            ) as prometheus,
        ):
            step("start")
            # An alert raised before Prometheus has found Alertmanager waits a minute to be resent.
            eventually(lambda: prometheus.get("alertmanagers")["activeAlertmanagers"])
            assert not webhook.posts

            step("warm up")
            firing = eventually(lambda: delivered("firing"), within=60)
            step("recover")
            resolved = eventually(lambda: delivered("resolved"), within=60)

    assert firing["labels"] == resolved["labels"]
    assert firing["labels"] == {
        "alertname": "CircuitBreakerOpen",
        "circuit_breaker_name": "payments",
        "job": "shop",
        "severity": "critical",
    }
    summary = firing["annotations"]["summary"]
    assert summary == "Circuit payments of shop is open: ConnectionRefusedError."
    assert firing["annotations"]["runbook_url"].endswith("#circuitbreakeropen")
