"""What the tests of every library need."""

import django
import pytest
from django.conf import settings

from tests.support import counts
from tripwatch import CircuitBreaker, ConsecutiveFailures, find_rejection
from tripwatch.testing import FakeClock, capture_telemetry

SHORTEST_WAIT = 0.001


def judged(action, *args):
    """What a breaker with the default `failure_on` makes of the error that `action` raises.

    That is the outcome, the `error.type`, and the wait that the dependency asked for.
    """
    with capture_telemetry() as signals:
        breaker = CircuitBreaker(
            "judge", trip=ConsecutiveFailures(1), open_for=SHORTEST_WAIT, clock=FakeClock()
        )
        with pytest.raises(Exception) as caught:
            breaker.call(action, *args)
        [span] = [each for each in signals.spans if _is_call_of(each, breaker)]
    # A mistake in a test is a failure too, and must not pass for the dependency's.
    if isinstance(caught.value, AssertionError | AttributeError | NameError | TypeError):
        raise caught.value
    [outcome] = counts(breaker)
    if rejection := find_rejection(caught.value):
        assert (outcome, rejection.name) == ("ignored", "inner")
        return "rejection", None, 0
    wait = breaker.snapshot().retry_after or 0
    return outcome, span.attributes.get("error.type"), wait if wait > SHORTEST_WAIT else 0


def _is_call_of(span, breaker):
    attributes = span.attributes
    return (
        attributes.get("circuit_breaker.name") == breaker.name
        and "circuit_breaker.outcome" in attributes
    )


ANSWERED = ("success", None, 0)
REJECTION = ("rejection", None, 0)


def set_up_django():
    """Django's settings can be made only once in a process."""
    if not settings.configured:
        settings.configure(
            ALLOWED_HOSTS=["*"],
            DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}},
            LOGGING_CONFIG=None,
            TIME_ZONE=None,
            USE_TZ=False,
        )
        django.setup()
