"""Finding a breaker's spans and records among captured signals."""

from tripwatch.testing import AdapterContract

MARKER = AdapterContract.SECRET


def call_spans(signals, name="test"):
    return [span for span in signals.spans if span.name == f"circuit_breaker.call {name}"]


def change_spans(signals, name="test"):
    return [span for span in signals.spans if span.name == f"circuit_breaker.state_change {name}"]


def call_logs(signals):
    return [record for record in signals.logs if record["event"] == "circuit_breaker.call"]


def change_logs(signals):
    return [record for record in signals.logs if record["event"] == "circuit_breaker.state_change"]


def everything(signals):
    spans = [span.to_json() for span in signals.spans]
    return repr((spans, signals.logs, signals.metrics))
