# `docker compose up`, then open the dashboard at the pace of the demo:
# http://127.0.0.1:3000/d/tripwatch?from=now-5m&to=now&refresh=5s&var-resolution=5s
# Anyone who reaches this Grafana is its admin, so every port is published on loopback only.
services:
  lgtm:
    image: grafana/otel-lgtm:0.30.2@sha256:069e79be4fcc648b13f22ded28146f0b2d94f7f48681a55aa4995566a0bbdd02
    ports:
      - 127.0.0.1:3000:3000 # Grafana
      - 127.0.0.1:4317:4317 # OTLP over gRPC
      - 127.0.0.1:4318:4318 # OTLP over HTTP
      - 127.0.0.1:9090:9090 # Prometheus
    environment:
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /otel-lgtm/grafana/conf/provisioning/dashboards/custom/tripwatch.json
    # Single files, because mounting the whole folder would hide the image's datasources.
    volumes:
      - ./grafana/provisioning/dashboards.yaml:/otel-lgtm/grafana/conf/provisioning/dashboards/custom.yaml:ro
      - ./grafana/dashboard.json:/otel-lgtm/grafana/conf/provisioning/dashboards/custom/tripwatch.json:ro
      - ./grafana/provisioning/alerting.yaml:/otel-lgtm/grafana/conf/provisioning/alerting/tripwatch.yaml:ro
    # The image's own check passes before the collector listens.
    healthcheck:
      test: [CMD, cat, /tmp/ready]
      interval: 3s
      retries: 100

  demo:
    build: .
    # Slow enough that each outage outlasts the dashboard's rate window.
    command: [demo, --loop, --duration, "240"]
    init: true
    restart: on-failure
    environment:
      OTEL_EXPORTER_OTLP_ENDPOINT: http://lgtm:4318
      OTEL_METRIC_EXPORT_INTERVAL: "2000"
      OTEL_BSP_SCHEDULE_DELAY: "1000"
    depends_on:
      lgtm:
        condition: service_healthy
