#!/bin/sh
# Runs app.py with three workers, against stubs.py. Any variable that is already set is kept.
set -a
cd "$(dirname "$0")" || exit

: "${STOCK_TARGET:=127.0.0.1:8101}" "${PAYMENTS_URL:=http://127.0.0.1:8102}"
: "${RECEIPTS_URL:=http://127.0.0.1:8103}" "${ASSISTANT_URL:=http://127.0.0.1:8104}"
AWS_ACCESS_KEY_ID=stub AWS_SECRET_ACCESS_KEY=stub AWS_EC2_METADATA_DISABLED=true OPENAI_API_KEY=stub
OTEL_TRACES_EXPORTER=none OTEL_METRICS_EXPORTER=none OTEL_LOGS_EXPORTER=none

# These are all that tripwatch needs.
: "${OTEL_SERVICE_NAME:=checkout}" "${TRIPWATCH_AUTO:=shadow}"
: "${TRIPWATCH_CONFIG:=breakers.toml}" "${TRIPWATCH_PROMETHEUS_PORT:=9464}"

exec opentelemetry-instrument gunicorn app:app --bind "127.0.0.1:${PORT:-8100}" --workers 3 \
  --no-control-socket "$@"
