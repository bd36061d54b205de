"""All that fallbacks and queues may know of a breaker: what it says about their own function."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar, Token
from functools import cache
from typing import Any

from tripwatch._gc import skipped_in_gc
from tripwatch.breaker.circuit import CircuitBreaker, breakers
from tripwatch.breaker.classify import find_rejection, is_rejection, judge_error, recognise
from tripwatch.breaker.engine import replaying
from tripwatch.breaker.functions import (
    Function,
    Run,
    ThreadedRun,
    abandoned_runs,
    is_kind,
    watching,
)
from tripwatch.breaker.streams import first_step
from tripwatch.core.states import CLOSED, IGNORED, OPEN, SLOW, SUCCESS
from tripwatch.telemetry.config import Telemetry
from tripwatch.telemetry.emitter import Emitter
from tripwatch.telemetry.fields import function_name

__all__ = [
    "Function",
    "GuardedFunction",
    "ThreadedRun",
    "Watch",
    "as_replay",
    "first_step",
    "global_emitter",
]


class GuardedFunction:
    """A function, with its own breakers: those among its decorators. It may have none."""

    def __init__(self, fn: Function) -> None:
        self.fn, self.name = fn, function_name(fn)
        is_async_generator = is_kind(fn, inspect.isasyncgenfunction)
        self.is_async = is_async_generator or is_kind(fn, inspect.iscoroutinefunction)
        self.is_generator = is_async_generator or is_kind(fn, inspect.isgeneratorfunction)
        self.breakers: list[CircuitBreaker] = []
        self.layers: list[Function] = []
        """What each decorator wraps, down to the body that the innermost breaker guards."""
        # `functools.wraps` copies `circuit_breaker` outwards, so the body is the first without it.
        while isinstance(breaker := getattr(fn, "circuit_breaker", None), CircuitBreaker):
            if not hasattr(fn, "__wrapped__"):
                break
            if breaker not in self.breakers:
                self.breakers.append(breaker)
            self.layers.append(fn := fn.__wrapped__)

    def is_closed(self) -> bool:
        return all(breaker.state is CLOSED for breaker in self.breakers)

    def is_open(self) -> bool:
        """Whether a call would surely be rejected. Asking does not count as a rejection."""
        return any(
            breaker.state is OPEN and not breaker._engine.settings.shadow
            for breaker in self.breakers
        )

    def count_successes(self) -> int:
        """Those of every call through the innermost breaker."""
        calls = self.breakers[-1]._engine.totals.calls
        return calls[SUCCESS] + calls[SLOW]

    def ignores(self, error: Exception) -> bool:
        """Whether one of its breakers is told to `ignore` this error."""
        if is_rejection(error):
            return False
        for engine in (breaker._engine for breaker in self.breakers):
            said = judge_error(error, engine.settings.ignore, bool, engine.emitter.fault, SUCCESS)
            if said is not None and said.outcome is IGNORED:
                return True
        return False

    def emitter(self, error: BaseException | None = None) -> Emitter:
        """That of the breaker whose rejection this is, or else of the function's own."""
        breaker = self.breakers[0] if self.breakers else None
        if error is not None and (rejection := find_rejection(error)) is not None:
            name = getattr(rejection, "name", None)
            if breaker is None or breaker.name != name:
                known = (*self.breakers, *reversed(breakers()))
                breaker = next((each for each in known if each.name == name), breaker)
        return global_emitter() if breaker is None else breaker._engine.emitter


@cache
def global_emitter() -> Emitter:
    return Emitter(Telemetry(), {})


class Watch:
    """A `with` block around one call of a function, which learns what its own breakers did.

    Other guarded calls that the function makes are not seen. Under a retry decorator the body
    can run several times, and the last run is the one that is judged.
    """

    __slots__ = ("_token", "function", "runs")

    runs: dict[int, list[Run]]

    def __init__(self, function: GuardedFunction, wrapper: Function | None = None) -> None:
        self.function = function
        # When fallbacks are stacked on one function, they all watch the same runs.
        if (outer := watching.get()) is not None and id(wrapper) in outer.runs:
            self.runs = outer.runs
        else:
            self.runs = {id(layer): [] for layer in (function.fn, *function.layers)}

    @staticmethod
    def current() -> object:
        return watching.get()

    def __enter__(self) -> None:
        self._token = watching.set(self)

    def __exit__(self, *exception: object) -> None:
        _reset(watching, self._token)

    def _body_runs(self) -> list[Run]:
        return self.runs[id(self.function.layers[-1])] if self.function.layers else []

    @property
    def began(self) -> bool:
        """Whether a breaker of its own let the body run."""
        return any(run.call is not None for run in self._body_runs())

    @property
    def was_rejected(self) -> bool:
        """Whether a breaker of its own rejected the call, and the body never began."""
        return not self.began and any(runs[-1].call is None for runs in self.runs.values() if runs)

    @property
    def succeeded(self) -> bool:
        """False if the result failed `failure_if`, or is another decorator's stand-in."""
        for runs in self.runs.values():
            if runs and not (runs[-1].returned and _is_success(runs[-1])):
                return False
        return True

    def succeeded_late(self, run: ThreadedRun) -> bool:
        """Whether an abandoned run, which has now ended, did the whole call successfully."""
        if run.cancelled() or run.exception() is not None:
            return False
        if run.fn is self.function.fn:
            return self.succeeded
        tests = [breaker._engine.settings.failure_if for breaker in self.function.breakers]
        is_body = run.fn is self.function.layers[-1]
        try:
            return is_body and not any(test(run.result()) for test in tests if test is not None)
        except Exception as fault:
            self.function.emitter().fault("failure_if", fault)
            return False

    def is_ignored_or_healthy(self, error: Exception) -> bool:
        """Whether its own breaker ignores the body's error, or takes it for an answer."""
        is_answer = any(not run.returned and _is_success(run) for run in self._body_runs()[-1:])
        return is_answer or self.function.ignores(error)

    def is_healthy_no(self, error: Exception) -> bool:
        """Whether the dependency works, and refused this call: a 403, a 404 or the like."""
        known = recognise(error)
        return self.is_ignored_or_healthy(error) if known is None else known.outcome is SUCCESS


def _is_success(run: Run) -> bool:
    return run.call is not None and run.call.outcome in (SUCCESS, SLOW)


@contextmanager
def as_replay(abandoned: list[ThreadedRun]) -> Iterator[None]:
    """In this block, the successes of guarded calls count but their failures move no circuit.

    Sync calls that time out, and so are left running on their threads, are added to `abandoned`.
    """
    token, collecting = replaying.set(is_running := ["replay"]), abandoned_runs.set(abandoned)
    try:
        yield
    finally:
        is_running.clear()  # A task that was started in the block may outlive it.
        _reset(replaying, token)
        _reset(abandoned_runs, collecting)


@skipped_in_gc
def _reset(variable: ContextVar[Any], token: Token[Any]) -> None:
    try:
        variable.reset(token)
    except ValueError:
        return  # Another task or thread is finalising the block, and its context never changed.
