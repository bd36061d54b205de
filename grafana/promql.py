"""The PromQL that the dashboard and the alerts share."""

from dataclasses import dataclass

CALLS = "circuit_breaker_calls_total"
DURATION_BUCKET = "circuit_breaker_call_duration_seconds_bucket"
DURATION_COUNT = "circuit_breaker_call_duration_seconds_count"
STATUS = "circuit_breaker_status"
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

NAME = "circuit_breaker_name"
# Two services may each have a breaker called "db", and those are different circuits.
CIRCUIT = f"job, {NAME}"
INSTANCE = f"job, instance, {NAME}"

CLOSED = 'circuit_breaker_state="closed"'
NOT_CLOSED = 'circuit_breaker_state!="closed"'
OPEN = 'circuit_breaker_state="open"'
HALF_OPEN = 'circuit_breaker_state="half_open"'
NORMAL = 'circuit_breaker_mode="normal"'
SHADOW = 'circuit_breaker_mode="shadow"'
FORCED = 'circuit_breaker_mode="forced"'
REJECTED = 'circuit_breaker_outcome="rejected"'
FAILED = 'circuit_breaker_outcome=~"failure|timeout|slow"'
JUDGED = 'circuit_breaker_outcome=~"success|failure|timeout|slow"'
TRIP = f'circuit_breaker_previous_state="closed", {OPEN}, circuit_breaker_mode=""'

# Holds two samples that are taken 60 s apart, even if one scrape fails.
LATELY = "190s"


@dataclass(frozen=True)
class Scope:
    """The label matchers that every selector carries."""

    matchers: tuple[str, ...] = ()

    def __call__(self, metric: str, *matchers: str) -> str:
        labels = ", ".join((*self.matchers, *matchers))
        return f"{metric}{{{labels}}}" if labels else metric

    def in_mode(self, mode: str) -> str:
        # Not the bare series: one failed scrape would remove it, and restart an alert's wait.
        return f"last_over_time({self(MODE_STATUS, mode)}[{LATELY}]) > 0"

    def held_open(self, not_closed: str) -> str:
        """Those of `not_closed` that failures keep from closing.

        Half-open is no proof of that, since an idle circuit rests there for good. It takes a
        recent open sample, a recent opening, or a probe that is still out.
        """
        signs = either(
            f"max_over_time({self(STATUS, OPEN)}[{LATELY}]) > 0",
            f"increase({self(TRANSITIONS, OPEN)}[{LATELY}]) > 0",
            f"min_over_time({self(ACTIVE_CALLS)}[{LATELY}]) > 0",
        )
        return both(not_closed, signs, self.in_mode(NORMAL))


def both(*conditions: str) -> str:
    """The first condition, on the instances where the others hold too."""
    return f" and on ({INSTANCE}) ".join(f"({condition})" for condition in conditions)


def either(*conditions: str) -> str:
    """For each instance, the first condition that holds."""
    return f" or on ({INSTANCE}) ".join(f"({condition})" for condition in conditions)


def unless(condition: str, exception: str) -> str:
    return f"({condition}) unless on ({INSTANCE}) ({exception})"


def each_instance(condition: str) -> str:
    """1 for each instance where the condition holds."""
    return f"group by ({INSTANCE}) ({condition})"


def count_instances(condition: str) -> str:
    return f"count by ({CIRCUIT}) ({each_instance(condition)})"
