"""The metrics' names, and the PromQL that the dashboard and the alerts share."""

from dataclasses import dataclass

CALLS = "circuit_breaker_calls_total"
DURATION_BUCKET = "circuit_breaker_call_duration_seconds_bucket"
DURATION_COUNT = "circuit_breaker_call_duration_seconds_count"
DURATION_SUM = "circuit_breaker_call_duration_seconds_sum"
CONDITION = "circuit_breaker_condition"
INCIDENT_START = "circuit_breaker_incident_start_seconds"
MODE_STATUS = "circuit_breaker_mode_status"
TRANSITIONS = "circuit_breaker_transitions_total"
LAST_OPENED = "circuit_breaker_last_opened_seconds"
PRESSURE = "circuit_breaker_pressure_ratio"
ACTIVE_CALLS = "circuit_breaker_active_calls"
ADMITTED = "circuit_breaker_admitted_ratio"
SHADOW_REJECTIONS = "circuit_breaker_shadow_rejections_total"
FALLBACKS = "circuit_breaker_fallbacks_total"
QUEUE_DEPTH = "circuit_breaker_queue_depth"
QUEUE_AGE = "circuit_breaker_queue_age_seconds"
WORKER_UP = "tripwatch_worker_up"

NAME = "circuit_breaker_name"
CAUSE = "circuit_breaker_cause"
WORKER = "worker_slot"
# Two services may each have a breaker called "db", and those are different circuits.
CIRCUIT = f"job, {NAME}"
# Workers that share a Prometheus port are one instance, but each has its own breakers.
PROCESS = f"job, instance, {WORKER}"
BREAKER = f"{PROCESS}, {NAME}"

SHADOW = 'circuit_breaker_mode="shadow"'
FORCED = 'circuit_breaker_mode="forced"'
REJECTED = 'circuit_breaker_outcome="rejected"'
FAILED = 'circuit_breaker_outcome=~"failure|timeout|slow"'
JUDGED = 'circuit_breaker_outcome=~"success|failure|timeout|slow"'
TRIP = (
    'circuit_breaker_previous_state="closed", circuit_breaker_state="open", circuit_breaker_mode=""'
)

# Holds two samples that are taken 60 s apart, even if one scrape fails.
LATELY = "190s"


@dataclass(frozen=True)
class Scope:
    """Makes selectors that all carry the same label matchers."""

    matchers: tuple[str, ...] = ()

    def __call__(self, metric: str, *matchers: str) -> str:
        labels = ", ".join((*self.matchers, *matchers))
        return f"{metric}{{{labels}}}" if labels else metric
