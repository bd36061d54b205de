"""All that fallbacks and queues may know of a breaker: what it says about their own function."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from tripwatch._gc import collecting, is_finalising
from tripwatch.breaker.circuit import CircuitBreaker, breakers
from tripwatch.breaker.classify import find_rejection, judge_error, recognise
from tripwatch.breaker.engine import replaying
from tripwatch.breaker.functions import Function, Run, ThreadedRun, is_kind, watching
from tripwatch.breaker.streams import first_step
from tripwatch.core.states import CLOSED, IGNORED, OPEN, SLOW, SUCCESS
from tripwatch.telemetry.config import Telemetry
from tripwatch.telemetry.emitter import Emitter
from tripwatch.telemetry.fields import function_name

__all__ = [
    "Function",
    "GuardedFunction",
    "Invocation",
    "ThreadedRun",
    "as_replay",
    "deferred_id",
    "first_step",
    "global_emitter",
]

_SUCCESSES = SUCCESS, SLOW


class GuardedFunction:
    """A function, with its own breakers: those among its decorators. It may have none."""

    def __init__(self, fn: Function) -> None:
        self.fn, self.name = fn, function_name(fn)
        is_async_generator = is_kind(fn, inspect.isasyncgenfunction)
        self.is_async = is_async_generator or is_kind(fn, inspect.iscoroutinefunction)
        self.is_generator = is_async_generator or is_kind(fn, inspect.isgeneratorfunction)
        self.breakers: list[CircuitBreaker] = []
        layers = [fn]
        # `functools.wraps` copies `circuit_breaker` outwards, so the body is the first without it.
        while isinstance(breaker := getattr(fn, "circuit_breaker", None), CircuitBreaker):
            if not hasattr(fn, "__wrapped__"):
                break
            if breaker not in self.breakers:
                self.breakers.append(breaker)
            layers.append(fn := fn.__wrapped__)
        self.body = fn
        """What the innermost breaker guards."""
        self.layer_ids = frozenset(map(id, layers))
        """The ids of the function, the body and each wrapper between them."""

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
        if find_rejection(error):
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


class Invocation:
    """One call of a function. As a `with` block, it learns what the function's own breakers did.

    Other guarded calls that the function makes are not seen. Under a retry decorator the body
    can run several times, and the last run is the one that is judged.
    """

    runs: list[Run]
    watched_ids: frozenset[int]
    abandoned: list[ThreadedRun] | None = None
    """During a replay, the sync calls that timed out and were left running on their threads."""
    deferred_id: str | None = None

    def __init__(
        self,
        function: GuardedFunction,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        wrapper: Function | None = None,
    ) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self.runs, self.watched_ids = [], function.layer_ids
        self.handler_state: dict[object, Any] = {}
        """What each handler wants to remember from before the call."""
        outer: Any = watching.get()
        if outer is not None:
            self.deferred_id, self.abandoned = outer.deferred_id, outer.abandoned
            # When fallbacks are stacked on one function, they all watch the same runs.
            if id(wrapper) in outer.watched_ids:
                self.runs, self.watched_ids = outer.runs, outer.watched_ids

    def __enter__(self) -> None:
        self._token = watching.set(self)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if not (collecting and is_finalising()):
            try:
                watching.reset(self._token)
            except ValueError:
                return  # Another task or thread is finalising it, whose context never changed.

    def _last_run(self, fn: Function) -> Run | None:
        return next((run for run in reversed(self.runs) if run.fn is fn), None)

    @property
    def began(self) -> bool:
        """Whether a breaker of its own let the body run."""
        return any(run.fn is self.function.body and run.call is not None for run in self.runs)

    @property
    def was_rejected(self) -> bool:
        """Whether a breaker of its own rejected the call, and the body never began."""
        return not self.began and any(run.call is None for run in self.runs)

    @property
    def succeeded(self) -> bool:
        """False if the result failed `failure_if`, or is another decorator's stand-in."""
        for run in self.runs:
            if not (run.returned and _is_success(run)) and run is self._last_run(run.fn):
                return False
        return True

    def succeeded_late(self, run: ThreadedRun) -> bool:
        """Whether an abandoned run, which has now ended, did the whole call successfully."""
        if run.cancelled() or run.exception() is not None:
            return False
        if run.fn is self.function.fn:
            return self.succeeded
        tests = [breaker._engine.settings.failure_if for breaker in self.function.breakers]
        is_body = run.fn is self.function.body
        try:
            return is_body and not any(test(run.result()) for test in tests if test is not None)
        except Exception as fault:
            self.function.emitter().fault("failure_if", fault)
            return False

    def is_ignored_or_healthy(self, error: Exception) -> bool:
        """Whether its own breaker ignores the body's error, or takes it for an answer."""
        run = self._last_run(self.function.body)
        is_answer = run is not None and not run.returned and _is_success(run)
        return is_answer or self.function.ignores(error)

    def is_healthy_no(self, error: Exception) -> bool:
        """Whether the dependency works, and refused this call: a 403, a 404 or the like."""
        known = recognise(error)
        return self.is_ignored_or_healthy(error) if known is None else known.outcome is SUCCESS


def _is_success(run: Run) -> bool:
    return run.call is not None and run.call.outcome in _SUCCESSES


def deferred_id() -> str | None:
    """While a deferred call is being replayed, the id on its receipt. Otherwise None.

    It is the same on every replay of a call, so it can serve as an idempotency key.
    """
    current = watching.get()
    return current.deferred_id if isinstance(current, Invocation) else None


@contextmanager
def as_replay() -> Iterator[None]:
    """In this block, the successes of guarded calls count but their failures move no circuit."""
    token = replaying.set(is_running := ["replay"])
    try:
        yield
    finally:
        is_running.clear()  # A task that was started in the block may outlive it.
        if not (collecting and is_finalising()):
            with suppress(ValueError):  # Another task or thread may be finalising the block.
                replaying.reset(token)
