"""Random settings as the naive breaker takes them, and their real counterparts."""

import os

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from tests.core.proofs.naive import Growing
from tripwatch import Backoff, ConsecutiveFailures, FailureCount, FailureRate, NetFailures, When


def seeded(examples):
    """The same examples every time. PROOFS_EFFORT=20 tries twenty times as many."""
    return settings(
        max_examples=examples * int(os.environ.get("PROOFS_EFFORT", "1")),
        derandomize=True,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=[HealthCheck.too_slow],
    )


# Quarters of a second add up exactly, so deadlines are often met on the dot. They are also more
# than a hundredth of any window here, which makes a time window exact.
durations = st.sampled_from([0.25, 0.5, 1, 2, 4])
sizes = st.integers(1, 4)
ratios = st.sampled_from([0.25, 1 / 3, 0.5, 0.75, 1])
PREDICATES = [
    lambda counts: counts.calls >= 3 and counts.failures > counts.successes,
    lambda counts: counts.consecutive_failures > 1 + counts.consecutive_successes,
    lambda counts: counts.slow > 0,
]

SIMPLE_RULES = {
    "net": st.tuples(sizes),
    "consecutive": st.tuples(sizes),
    "count": st.tuples(sizes, durations),
    "rate of last": st.tuples(ratios, st.integers(4, 6), sizes),
    "rate within": st.tuples(ratios, durations, sizes),
    "when": st.tuples(st.sampled_from(PREDICATES), st.none() | durations),
}


def rules_of(kind):
    if kind in SIMPLE_RULES:
        return SIMPLE_RULES[kind].map(lambda arguments: (kind, *arguments))
    return st.tuples(st.just(kind), simple_rules, simple_rules)


simple_rules = st.one_of(*map(rules_of, SIMPLE_RULES))
RULE_KINDS = [*SIMPLE_RULES, "|", "&"]

OPTIONS = {
    "trip": st.one_of(*map(rules_of, RULE_KINDS)),
    "open_for": durations | st.builds(Growing, st.just(0.25), st.just(2), durations),
    "probes": st.integers(1, 3),
    "probe_timeout": durations,
    "slow_after": st.none() | durations,
    "max_concurrent": st.sampled_from([None, None, None, 2, 5]),
    "ramp_up": st.sampled_from([None, None, 1, 4]),
    "shadow": st.sampled_from([False, False, False, True]),
}


def real_rule(rule):
    kind, *arguments = rule
    return {
        "|": lambda left, right: real_rule(left) | real_rule(right),
        "&": lambda left, right: real_rule(left) & real_rule(right),
        "net": NetFailures,
        "consecutive": ConsecutiveFailures,
        "count": FailureCount,
        "rate of last": lambda ratio, n, least: FailureRate(ratio, last=n, min_calls=least),
        "rate within": lambda ratio, t, least: FailureRate(ratio, within=t, min_calls=least),
        "when": When,
    }[kind](*arguments)


def real_options(options):
    real = dict(options)
    if "trip" in real:
        real["trip"] = real_rule(real["trip"])
    if isinstance(real.get("open_for"), Growing):
        real["open_for"] = Backoff(*real["open_for"], jitter=0)
    return real
