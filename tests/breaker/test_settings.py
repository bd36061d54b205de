import math
from datetime import timedelta

import pytest

from tests.support import counts, fail
from tripwatch import BreakerGroup, CircuitBreaker, ConsecutiveFailures, Telemetry


async def coroutine(_): ...


BAD = [
    ({"trip": 5}, TypeError, "trip=5 .* NetFailures"),
    ({"open_for": -1}, ValueError, "open_for=-1"),
    ({"open_for": "10s"}, TypeError, "open_for='10s' .* seconds"),
    ({"probes": 0}, ValueError, "probes=0 .* 1 or more"),
    ({"probes": True}, TypeError, "probes=True"),
    ({"probe_timeout": math.nan}, ValueError, "probe_timeout=nan"),
    ({"failure_on": int}, TypeError, "failure_on=.* exception classes"),
    ({"ignore": KeyError()}, TypeError, "ignore=KeyError.* exception class"),
    ({"failure_if": coroutine}, TypeError, "failure_if=.* never be awaited"),
    ({"slow_after": timedelta(0)}, ValueError, "slow_after=.* above 0"),
    ({"timeout": math.inf}, ValueError, "timeout=inf"),
    ({"slow_after": 5, "timeout": 2}, ValueError, "slow_after=5 is not below timeout=2"),
    ({"max_concurrent": 1.5}, TypeError, "max_concurrent=1.5"),
    ({"ramp_up": 0}, ValueError, "ramp_up=0"),
    ({"shadow": "false"}, TypeError, "shadow='false'"),
    ({"on_state_change": coroutine}, TypeError, "on_state_change=.* never be awaited"),
]
BAD_FIXTURES = [
    ({"telemetry": False}, TypeError, "telemetry=False"),
    ({"store": "redis://user:password@host"}, TypeError, "^store is a str; give a [^:]*$"),
    ({"clock": lambda: "now"}, TypeError, r"clock\(\)='now'"),
]


@pytest.mark.parametrize("make", [CircuitBreaker, BreakerGroup])
@pytest.mark.parametrize(("options", "kind", "message"), BAD + BAD_FIXTURES)
def test_a_bad_setting_is_refused_at_construction(make, options, kind, message):
    with pytest.raises(kind, match=message):
        make("b", **options)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        *BAD,
        ({"slow_aftr": 1}, TypeError, "did you mean slow_after"),
        ({"clock": float}, TypeError, "fixed at construction"),
    ],
)
def test_a_bad_reconfigure_changes_nothing(make_breaker, options, kind, message):
    breaker = make_breaker()
    with pytest.raises(kind, match=message):
        breaker.reconfigure(**{"trip": ConsecutiveFailures(1), **options})
    fail(breaker, 2)
    assert breaker.state == "closed"


def test_reconfigure_keeps_state_counts_and_totals(make_breaker, clock):
    breaker, changes = make_breaker(), []
    fail(breaker, 2)
    breaker.reconfigure(open_for=timedelta(minutes=1), on_state_change=changes.append)
    fail(breaker)
    breaker.reconfigure(probes=2, trip=ConsecutiveFailures(9))
    assert (breaker.snapshot().retry_after, counts(breaker), len(changes)) == (
        60,
        {"failure": 3},
        1,
    )


def test_reconfigure_reaches_functions_that_are_already_decorated(make_breaker, clock):
    breaker = make_breaker()
    wait = breaker(clock.advance)
    wait(5)
    breaker.reconfigure(slow_after=1, trip=ConsecutiveFailures(1))
    wait(5)
    assert (breaker.state, counts(breaker)) == ("open", {"success": 1, "slow": 1})


def test_switching_slow_after_on_catches_calls_that_already_hang(make_breaker, clock):
    breaker = make_breaker()
    hung = [breaker.admit() for _ in range(3)]
    clock.advance(100)
    breaker.reconfigure(slow_after=1)
    assert (breaker.state, breaker.snapshot().active) == ("open", len(hung))


@pytest.mark.parametrize("name", ["", " ", "a\nb", "\x1b[31mred", "a\u202eb", "\ud800", "x" * 201])
def test_a_name_that_could_steer_a_log_or_terminal_is_refused(name):
    with pytest.raises(ValueError, match="name=") as refusal:
        CircuitBreaker(name)
    assert str(refusal.value).isprintable()


@pytest.mark.parametrize("name", ['a"b', "[bold]x[/]", "{0} %s", "zahlungen/ü 支付"])
def test_other_odd_names_stay_text(make_breaker, signals, name):
    breaker = make_breaker(name)
    fail(breaker, 3)
    assert {record["circuit_breaker.name"] for record in signals.logs} == {name}
    assert signals.value("calls", name=name) == 3


def test_an_operators_reason_stays_on_one_line(make_breaker):
    breaker = make_breaker()
    breaker.force_open(reason="a\nb\x1b[2J" + "x" * 10_000)
    assert breaker.snapshot().reason.startswith(r"forced open: a\nb\x1b[2J")
    assert len(breaker.snapshot().reason) < 250


@pytest.mark.parametrize(
    "options",
    [
        {"spans": 1},
        {"tracer_provider": "jaeger"},
        {"attributes": ["a"]},
        {"attributes": {"a": object()}},
        {"attributes": {"circuit_breaker.name": "other"}},
    ],
)
def test_bad_telemetry_is_refused(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Telemetry(**options)
