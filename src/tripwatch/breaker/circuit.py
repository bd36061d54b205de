"""`CircuitBreaker`, which users hold. The work is done by its `Engine`."""

import copyreg
import inspect
import time
import weakref
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, ParamSpec, TypeVar, Unpack, overload

from tripwatch.breaker.call import admit
from tripwatch.breaker.classify import ErrorFilter, is_failure_by_default
from tripwatch.breaker.engine import Engine
from tripwatch.breaker.functions import arun, decorate, run
from tripwatch.breaker.metrics import INSTRUMENTS
from tripwatch.breaker.permit import Guard, Permit
from tripwatch.breaker.pickling import Picklable, live
from tripwatch.breaker.settings import CHECKS, DEFAULT_TRIP, Changeable, Settings, check_settings
from tripwatch.breaker.sharing import SharedCircuit, Store, on_new_circuit
from tripwatch.breaker.signatures import Guarded, Method
from tripwatch.breaker.timeouts import refuse_timeout
from tripwatch.core import checks
from tripwatch.core.backoff import Backoff
from tripwatch.core.checks import Duration
from tripwatch.core.rules import TripRule
from tripwatch.core.states import Snapshot, State, StateChange
from tripwatch.telemetry import names
from tripwatch.telemetry.config import Fields, Telemetry
from tripwatch.telemetry.emitter import Emitter

P = ParamSpec("P")
R = TypeVar("R")

DEFAULT_TELEMETRY = Telemetry()

# A decorated function holds only the engine, which is pickled by way of its breaker.
_decorators: weakref.WeakKeyDictionary[Engine, bytes] = weakref.WeakKeyDictionary()
copyreg.pickle(Engine, lambda engine: (getattr, (live[_decorators[engine]], "_engine")))


class Options(Changeable, total=False):
    """Every option of a breaker."""

    telemetry: Telemetry | None
    store: Store | None
    clock: Callable[[], float]


class CircuitBreaker(Picklable):
    """Stops calling a dependency that is failing, and tries again when it may have recovered.

    Use it as a decorator, or through `call`, `acall`, `guard` or `admit`. One instance serves
    threads and tasks alike. Durations are seconds or `timedelta`. A copy of a breaker is the same
    breaker, and all its pickles become one breaker in each process that loads them.

    Args:
        name: What it is called in errors and signals: one line of at most 200 characters.
        trip: The rule that says when a closed circuit opens. `Adaptive` also throttles.
        open_for: How long an open circuit waits before it probes: a `Backoff` or a fixed time.
            By default the wait follows the traffic, and grows from 0.1 s to 5 s.
        probes: How many trial calls a half-open circuit lets in, and how many must pass.
            By default two, which are sent one at a time unless `open_for` is given.
        probe_timeout: How long an unanswered probe keeps other probes out.
        failure_on: Which errors are failures: a class, a tuple of classes or a predicate. Other
            errors are successes. By default, all are failures but a healthy "no", such as a 404.
        ignore: Which errors count as neither, in the same forms. It is checked first.
        failure_if: A predicate that marks a result as a failure. The result is still returned.
        slow_after: A call that takes longer counts as a failure, but is not interrupted.
        timeout: How long a caller waits before it gets `CallTimeoutError`. A coroutine is
            cancelled. A sync function runs on another thread, and cannot be stopped.
        max_concurrent: Calls past this many at once get `ConcurrencyLimitError`.
        ramp_up: After an outage, the share of calls let in grows from 5% to all over this time.
        shadow: Decide and report everything, but reject nothing.
        on_state_change: Called with each `StateChange`, in order and outside the lock.
        telemetry: Where signals go. None turns them off.
        store: A `tripwatch.fleet.RedisStore`, to share the state with other processes.
        clock: Gives the time in seconds. Tests can use `tripwatch.testing.FakeClock`.
    """

    def __init__(
        self,
        name: str,
        *,
        trip: TripRule = DEFAULT_TRIP,
        open_for: Backoff | Duration | None = None,
        probes: int | None = None,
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
        settings = check_settings({key: value for key, value in locals().items() if key in CHECKS})
        name = checks.name(name)
        _check_fixed_options(telemetry, store, clock)
        self._engine = engine = Engine(name, settings, self._make_emitter(name, telemetry), clock)
        engine.emitter.observe(engine, INSTRUMENTS, engine.totals)
        self._store = store
        self._register()
        if store is not None:
            store.attach(SharedCircuit(engine))
        for announce in on_new_circuit:
            announce(SharedCircuit(engine))

    def _make_emitter(self, name: str, telemetry: Telemetry | None) -> Emitter:
        return Emitter(telemetry, {names.NAME: name})

    @overload
    def __call__(self, fn: Method, /) -> Method: ...
    @overload
    def __call__(self, fn: Callable[P, R], /) -> Guarded["CircuitBreaker", P, R]: ...
    def __call__(self, fn: Any, /) -> Any:
        """Guard a function, method, coroutine function or generator function of either kind."""
        if isinstance(fn, classmethod | staticmethod):
            return type(fn)(self(fn.__func__))
        if not callable(fn):
            raise _not_a_function(fn)
        guarded: Any = decorate(self._engine, fn)
        guarded.circuit_breaker = self
        _decorators[self._engine] = self._token
        return guarded

    def call(self, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Call `fn(*args, **kwargs)` through the breaker, or raise a `RejectedError`."""
        if not callable(fn):
            raise _not_a_function(fn)
        result: R = run(self._engine, fn, args, kwargs)
        return result

    async def acall(self, fn: Callable[P, Awaitable[R]], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Await `fn(*args, **kwargs)` through the breaker, or raise a `RejectedError`."""
        if not callable(fn):
            raise _not_a_function(fn)
        result: R = await arun(self._engine, fn, args, kwargs)
        return result

    def guard(self) -> Guard:
        """Guard one `with` or `async with` block. `as` gives its `Permit`."""
        return Guard(self._engine)

    def admit(self, attributes: Fields | None = None, *, handles_timeout: bool = False) -> Permit:
        """Ask to make one call, and tell the `Permit` how it went. Raises a `RejectedError`.

        Args:
            attributes: Describe the call on its span and log record.
            handles_timeout: Promise to apply `permit.timeout`. Without this promise, a breaker
                that has a `timeout` raises `TypeError`.
        """
        if not handles_timeout:
            refuse_timeout(self._engine, "admit()", "breaker.call() or breaker.acall()")
        if type(attributes) is not dict and not isinstance(attributes, Mapping | None):
            raise TypeError(f"attributes is a {type(attributes).__name__}; give a dict")
        return Permit(admit(self._engine, attributes))

    @property
    def name(self) -> str:
        """What it is called in errors and signals."""
        return self._engine.name

    @property
    def state(self) -> State:
        """Closed, open or half-open, at this moment."""
        with self._engine.lock_and_advance():
            return self._engine.machine.phase.state

    def snapshot(self) -> Snapshot:
        """The state, the reason for it and the totals, at this moment."""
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
        with self._engine.lock_and_advance() as now:
            self._engine.machine.force(now, state, length, reason)

    def reset(self) -> None:
        """Close the circuit with empty counts, and end any forced state. Totals are kept."""
        with self._engine.lock_and_advance() as now:
            self._engine.machine.close(now, "reset")

    def reconfigure(self, **options: Unpack[Changeable]) -> None:
        """Change options, keeping state and totals. If one is bad, nothing changes."""
        self._engine.reconfigure(partial(check_settings, options))
        self._revision += 1

    def _pickle_state(self) -> tuple[type[Picklable], dict[str, Any], Any]:
        engine = self._engine
        fixed = {"telemetry": engine.emitter.config, "store": self._store, "clock": engine.clock}
        settings = {option: getattr(engine.settings, option) for option in CHECKS}
        return CircuitBreaker, {"name": self.name, **fixed}, settings

    def _apply_settings(self, settings: Any) -> None:
        self.reconfigure(**settings)

    def __repr__(self) -> str:
        return f"<CircuitBreaker {self.name!r} {self._engine.machine.phase.state}>"


DEFAULTS = {
    option: parameter.default
    for option, parameter in inspect.signature(CircuitBreaker).parameters.items()
    if option != "name"
}


def check_options(options: Mapping[str, Any]) -> Settings:
    """Raise what the constructor would, without making a breaker."""
    checks.known_options(options, DEFAULTS)
    every = {**DEFAULTS, **options}
    _check_fixed_options(every.pop("telemetry"), every.pop("store"), every.pop("clock"))
    return check_settings(every)


def changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """What `reconfigure` needs, to take a breaker from one set of options to another."""
    old, new = {**DEFAULTS, **old}, {**DEFAULTS, **new}
    return {option: new[option] for option in CHECKS if new[option] != old[option]}


def _check_fixed_options(telemetry: object, store: object, clock: Callable[[], float]) -> None:
    if not isinstance(telemetry, Telemetry | None):
        raise TypeError(f"telemetry={telemetry!r} is not a Telemetry; give one, or None for none")
    if store is not None and not isinstance(store, Store):
        # Only the type is shown, since a URL given by mistake may hold a password.
        raise TypeError(f"store is a {type(store).__name__}; give a tripwatch.fleet.RedisStore")
    checks.sync_function("clock", clock)
    checks.number("clock()", clock(), "a clock that returns seconds, as time.monotonic does")


def _not_a_function(value: object) -> TypeError:
    return TypeError(
        f"a breaker takes a function, not a {type(value).__name__}; leave the call to it"
    )


def breakers() -> list[CircuitBreaker]:
    """The live breakers, oldest first."""
    # Unlike iterating, `valuerefs` is safe while other threads make breakers.
    return [each for ref in live.valuerefs() if isinstance(each := ref(), CircuitBreaker)]


def live_circuits() -> list[SharedCircuit]:
    return [SharedCircuit(breaker._engine) for breaker in breakers()]
