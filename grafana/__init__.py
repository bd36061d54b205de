"""Generates the dashboard and the alert rules: `python -m grafana`."""
