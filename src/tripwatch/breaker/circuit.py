"""The public face of a breaker."""

import time
import weakref
from collections.abc import Awaitable, Callable
from typing import Any, ParamSpec, TypeVar, Unpack, cast

from tripwatch.breaker.classify import ErrorFilter, is_failure_by_default
from tripwatch.breaker.engine import Engine
from tripwatch.breaker.functions import arun, decorate, run
from tripwatch.breaker.permit import Guard, Permit
from tripwatch.breaker.settings import (
    DEFAULT_OPEN_FOR,
    DEFAULT_TELEMETRY,
    DEFAULT_TRIP,
    Changeable,
    Store,
    check_fixtures,
    check_settings,
)
from tripwatch.breaker.timeouts import refuse_timeout
from tripwatch.core import checks
from tripwatch.core.backoff import Backoff
from tripwatch.core.checks import Duration
from tripwatch.core.rules import TripRule
from tripwatch.core.states import Snapshot, State, StateChange
from tripwatch.telemetry.config import Telemetry
from tripwatch.telemetry.limiter import SeriesLimiter

P = ParamSpec("P")
R = TypeVar("R")
Fn = TypeVar("Fn", bound=Callable[..., Any])

# A plain dict, because a copy of it is atomic while other threads make breakers.
_live: dict["weakref.ref[CircuitBreaker]", None] = {}
_forget = _live.pop


class CircuitBreaker:
    """Stops calling a dependency that is failing, and tries again when it may have recovered.

    Durations are seconds or `timedelta`. One instance serves threads and tasks alike.
    """

    _limiter: SeriesLimiter | None = None

    def __init__(
        self,
        name: str,
        *,
        trip: TripRule = DEFAULT_TRIP,
        open_for: Backoff | Duration = DEFAULT_OPEN_FOR,
        probes: int = 2,
        probe_timeout: Duration = 30,
        failure_on: ErrorFilter = is_failure_by_default,
        ignore: ErrorFilter = (),
        failure_if: Callable[[Any], object] | None = None,
        slow_after: Duration | None = None,
        timeout: Duration | None = None,
        max_concurrent: int | None = None,
        ramp_up: Duration | None = None,
        shadow: bool = False,
        on_state_change: Callable[[StateChange], object] | None = None,
        telemetry: Telemetry | None = DEFAULT_TELEMETRY,
        store: Store | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        name = checks.name(name)
        options = Changeable(
            trip=trip,
            open_for=open_for,
            probes=probes,
            probe_timeout=probe_timeout,
            failure_on=failure_on,
            ignore=ignore,
            failure_if=failure_if,
            slow_after=slow_after,
            timeout=timeout,
            max_concurrent=max_concurrent,
            ramp_up=ramp_up,
            shadow=shadow,
            on_state_change=on_state_change,
        )
        settings = check_settings(None, options)
        check_fixtures(telemetry, store, clock)
        self._engine = Engine(name, settings, telemetry, clock, self._limiter)
        _live[weakref.ref(self, _forget)] = None
        if store is not None:
            store.attach(self._engine)

    def __call__(self, fn: Fn, /) -> Fn:
        """Guard a function, method, coroutine function or generator function of either kind."""
        if isinstance(fn, classmethod | staticmethod):
            return cast(Fn, type(fn)(self(fn.__func__)))
        if not callable(fn):
            raise _not_a_function(fn)
        guarded: Any = decorate(self._engine, fn)
        guarded.circuit_breaker = self
        return cast(Fn, guarded)

    def call(self, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        if not callable(fn):
            raise _not_a_function(fn)
        result: R = run(self._engine, fn, args, kwargs)
        return result

    async def acall(self, fn: Callable[P, Awaitable[R]], /, *args: P.args, **kwargs: P.kwargs) -> R:
        if not callable(fn):
            raise _not_a_function(fn)
        result: R = await arun(self._engine, fn, args, kwargs)
        return result

    def guard(self) -> Guard:
        """Guard one `with` or `async with` block."""
        return Guard(self._engine)

    def admit(self) -> Permit:
        """Ask to make one call, and say later how it went."""
        refuse_timeout(self._engine, "admit()", "breaker.call() or breaker.acall()")
        return Permit(self._engine.admit())

    @property
    def name(self) -> str:
        return self._engine.name

    @property
    def state(self) -> State:
        with self._engine.up_to_date():
            return self._engine.machine.phase.state

    def snapshot(self) -> Snapshot:
        return self._engine.snapshot()

    def force_open(self, duration: Duration | None = None, reason: str = "") -> None:
        """Reject every call, until `duration` has passed or `reset` is called."""
        self._force(State.OPEN, duration, reason)

    def force_closed(self, duration: Duration | None = None, reason: str = "") -> None:
        """Never trip, until `duration` has passed or `reset` is called."""
        self._force(State.CLOSED, duration, reason)

    def _force(self, state: State, duration: Duration | None, reason: str) -> None:
        length = None if duration is None else checks.seconds("duration", duration)
        reason = checks.printable(str(reason))
        with self._engine.up_to_date() as now:
            self._engine.machine.force(now, state, length, reason)

    def reset(self) -> None:
        """Close the circuit with empty counts, and end any forced state. Totals are kept."""
        with self._engine.up_to_date() as now:
            self._engine.machine.close(now, "reset")

    def reconfigure(self, **options: Unpack[Changeable]) -> None:
        """Change options, keeping state and totals. If one is bad, nothing changes."""
        engine = self._engine
        with engine.up_to_date() as now:
            engine.settings = check_settings(engine.settings, options)
            engine.outbox.listener = engine.settings.on_state_change
            engine.machine.reconfigure(now, engine.settings, engine.in_flight.copy())

    def __repr__(self) -> str:
        return f"<CircuitBreaker {self.name!r} {self._engine.machine.phase.state}>"


def _not_a_function(value: object) -> TypeError:
    return TypeError(
        f"a breaker takes a function, not a {type(value).__name__}; leave the call to it"
    )


def breakers() -> list[CircuitBreaker]:
    """The live breakers, oldest first."""
    return [breaker for ref in _live.copy() if (breaker := ref())]
