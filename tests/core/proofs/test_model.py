"""The public breaker against a naive one, through random stories."""

import asyncio
from collections import Counter
from contextlib import suppress
from contextvars import copy_context

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.core.proofs.naive import NaiveBreaker
from tests.core.proofs.strategies import (
    OPTIONS,
    RULE_KINDS,
    durations,
    real_options,
    rules_of,
    seeded,
)
from tripwatch import CircuitBreaker, CircuitOpenError, RejectedError
from tripwatch.testing import FakeClock

# A pass takes seconds, but shrinking a failure can take minutes.
pytestmark = pytest.mark.timeout(900)

ERRORS = {
    ConnectionError: "failure",
    KeyError: "success",  # Outside `failure_on`, so the dependency answered.
    PermissionError: "ignored",  # In both `ignore` and `failure_on`.
    KeyboardInterrupt: "ignored",
    asyncio.CancelledError: "cancelled",
}
RESULTS = {"good": "success", "bad": "failure"}


def act_out(ending):
    if ending in ERRORS:
        raise ending
    return ending


class Pair:
    """Does everything to both breakers, and compares what they say."""

    def __init__(self, options):
        self.clock, self.changes, self.under_way = FakeClock(100), [], []
        self.naive = NaiveBreaker(self.clock, **options)
        self.real = CircuitBreaker(
            "model",
            failure_on=OSError,
            ignore=PermissionError,
            failure_if=lambda result: result == "bad",
            on_state_change=self.changes.append,
            telemetry=None,
            clock=self.clock,
            **real_options(options),
        )

    def take(self, step, *arguments):
        getattr(self, step)(*arguments)
        # Reading the state would let time act, so between readings only the changes are compared.
        assert [(each.old, each.new, each.wait) for each in self.changes] == self.naive.changes

    def attempt(self, begin, within=None):
        """`begin` starts a real call, and asks for the naive one if it is let in."""
        expected = self.naive.refusal(within)
        # Which calls a ramp turns away is not specified, so there the real breaker decides.
        may_be_either = expected is None and self.naive.is_ramping()

        def admitted():
            assert expected is None or self.naive.options.shadow
            return self.naive.admit(expected, within)

        try:
            begin(admitted)
        except RejectedError as error:
            assert type(error).__name__ == ("CircuitOpenError" if may_be_either else expected)
            assert self.naive.admit(refused=True) is None
            if isinstance(error, CircuitOpenError):
                assert error.state == self.naive.state
                assert error.retry_after == self.naive.retry_after()

    def finish(self, call, ending):
        outcome = (ERRORS | RESULTS)[ending]
        if outcome == "cancelled":
            # The engine's totals, since a snapshot would let time act.
            timed_out = self.real._engine.totals.calls["timeout"] > self.naive.totals["timeout"]
            outcome = "timeout" if timed_out else "ignored"
            assert outcome in self.naive.meanings_of_cancelling(call)
        self.naive.end(call, outcome)

    # Whole calls

    def call(self, ending, took=0, inner=None, within=None):
        def begin(admitted):
            calls = []

            def function():
                calls.append(admitted())
                self.wait(took)
                if inner is not None:
                    self.call(inner, within=calls[0])
                return act_out(ending)

            with suppress(*ERRORS):
                assert self.real.call(function) == ending
            self.finish(calls[0], ending)

        self.attempt(begin, within)

    def burst(self, ending, calls):
        for _ in range(calls):
            self.take("call", ending)

    # Calls that stay under way. Each leaves a function that takes it a step further.

    def admit(self):
        def begin(admitted):
            permit, call = self.real.admit(), admitted()

            def settle(ending):
                outcome = (ERRORS | RESULTS)[ending].replace("cancelled", "ignored")
                {"success": permit.succeed, "failure": permit.fail}.get(outcome, permit.ignore)()
                permit.fail()  # Only the first verdict counts.
                self.naive.end(call, outcome)

            self.under_way.append(settle)

        self.attempt(begin)

    def task(self, form):
        async def function():
            return act_out(await Pause())

        async def block():
            async with self.real.guard() as permit:
                if await function() == "bad":
                    permit.fail()

        def begin(admitted):
            coroutine = self.real.acall(function) if form == "acall" else block()
            context = copy_context()
            context.run(coroutine.send, None)
            call = admitted()

            def resume(ending):
                with suppress(StopIteration, *ERRORS):
                    context.run(coroutine.send, ending)
                self.finish(call, ending)

            self.under_way.append(resume)

        self.attempt(begin)

    def stream(self, first_item_after):
        def begin(admitted):
            calls = []

            @self.real
            def items():
                calls.append(admitted())
                self.wait(first_item_after)
                act_out((yield))

            next(generator := items())
            self.naive.deliver(calls[0])

            def resume(ending):
                if ending == "bad":
                    generator.close()
                    return self.naive.end(calls[0], "ignored", is_closed=True)
                with suppress(StopIteration, *ERRORS):
                    generator.send(ending)
                return self.finish(calls[0], ending)

            self.under_way.append(resume)

        self.attempt(begin)

    def end(self, which, ending):
        if self.under_way:
            self.under_way.pop(which % len(self.under_way))(ending)

    # Everything else

    def wait(self, seconds):
        self.clock.advance(seconds)

    def read(self):
        naive, snapshot = self.naive, self.real.snapshot()
        naive.look()
        assert self.real.state == snapshot.state == naive.state
        assert (snapshot.mode == "forced") == naive.forced
        assert Counter(snapshot.calls) == naive.totals
        assert (snapshot.active, snapshot.retry_after) == (len(naive.active), naive.retry_after())

    def force(self, state, duration):
        getattr(self.real, f"force_{state}")(duration)
        self.naive.force(state, duration)

    def reset(self):
        self.real.reset()
        self.naive.reset()

    def reconfigure(self, option):
        options = dict([option])
        if is_modelled(vars(self.naive.options) | options):
            self.real.reconfigure(**real_options(options))
            self.naive.reconfigure(**options)


class Pause:
    def __await__(self):
        return (yield)


def is_modelled(options):
    # A shadow breaker would hide which calls its ramp turned away.
    return not (options["shadow"] and options["ramp_up"])


def step(name, *arguments):
    return st.tuples(st.just(name), *arguments)


endings = st.sampled_from(["good", "good", "good", "bad", ConnectionError, *ERRORS])
pauses = st.just(0) | durations
options = st.one_of(*(st.tuples(st.just(name), values) for name, values in OPTIONS.items()))
WEIGHTED_STEPS = [
    (4, step("burst", st.sampled_from(["bad", "bad", "good"]), st.integers(1, 5))),
    (3, step("call", endings, pauses, st.none() | endings)),
    (3, step("admit")),
    (3, step("task", st.sampled_from(["acall", "guard"]))),
    (2, step("stream", pauses)),
    (5, step("end", st.integers(0, 5), endings)),
    (7, step("wait", st.sampled_from([0.25, 0.5, 1, 2, 4, 4, 40, 300]))),
    (2, step("read")),
    (2, step("reconfigure", options)),
    (1, step("force", st.sampled_from(["open", "closed"]), st.sampled_from([0.5, 2, 4, None]))),
    (1, step("reset")),
]
steps = st.sampled_from([each for n, each in WEIGHTED_STEPS for _ in range(n)]).flatmap(lambda s: s)


def play(options, story):
    pair = Pair(options)
    for each in story:
        pair.take(*each)
    while pair.under_way:
        pair.take("end", 0, "good")
    pair.take("read")


@seeded(300)
@given(st.fixed_dictionaries(OPTIONS).filter(is_modelled), st.lists(steps, min_size=50))
def test_the_breaker_agrees_with_a_naive_one_at_every_step(options, story):
    play(options, story)


# Without these options a closed breaker takes short cuts, which the stories above seldom reach.
PLAIN = dict.fromkeys(["slow_after", "max_concurrent", "ramp_up"]) | {"shadow": False}
results = st.sampled_from(list(RESULTS))
plain_steps = st.one_of(
    step("call", results, pauses), step("admit"), step("end", st.just(0), results)
)


@pytest.mark.parametrize("rule_kind", RULE_KINDS)
@seeded(30)
@given(data=st.data(), story=st.lists(plain_steps, min_size=40))
def test_it_also_agrees_on_its_quickest_path(rule_kind, data, story):
    trip = data.draw(rules_of(rule_kind))
    play(PLAIN | {"trip": trip, "open_for": 0.25, "probes": 1, "probe_timeout": 1}, story)
