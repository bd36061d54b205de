apiVersion: 1
providers:
  - name: tripwatch
    type: file
    options:
      path: /otel-lgtm/grafana/conf/provisioning/dashboards/custom
