"""Guarding code that is not one function: `admit` and `guard`."""

from types import TracebackType

from tripwatch.breaker.call import Call, Scope
from tripwatch.breaker.engine import Engine
from tripwatch.breaker.timeouts import Deadline, refuse_timeout
from tripwatch.core.states import FAILURE, IGNORED, SUCCESS
from tripwatch.telemetry.fields import error_type_of


class Permit:
    """Leave to make one call. The first verdict wins; a permit dropped without one is ignored."""

    __slots__ = ("_call",)

    def __init__(self, call: Call) -> None:
        self._call = call

    def succeed(self) -> None:
        self._call.settle(SUCCESS)

    def fail(self, error: BaseException | None = None) -> None:
        """Count a failure, whatever `failure_on` and `ignore` would say of `error`."""
        self._call.settle(FAILURE, "failure" if error is None else error_type_of(error), error)

    def ignore(self) -> None:
        self._call.settle(IGNORED)

    def __del__(self) -> None:
        if self._call in self._call.engine.in_flight:
            self.ignore()


class Guard:
    """One `with` or `async with` block."""

    __slots__ = ("_call", "_deadline", "_engine", "_permit", "_scope")

    _call: Call
    _scope: Scope | None
    _deadline: Deadline | None

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._permit: Permit | None = None

    def _begin(self) -> Permit:
        if self._permit is not None:
            raise RuntimeError("this guard is in use; call breaker.guard() for each block")
        self._call = self._engine.admit()
        self._permit = Permit(self._call)
        self._scope = self._call.enter()
        return self._permit

    def _end(self, error: BaseException | None) -> None:
        if self._scope is not None:
            self._call.leave(self._scope)
        if error is None:
            self._call.settle(SUCCESS)
        else:
            self._call.raised(error)
        self._permit = None

    def __enter__(self) -> Permit:
        refuse_timeout(self._engine, "a sync `with` block", "breaker.call() or `async with`")
        return self._begin()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._end(error)

    async def __aenter__(self) -> Permit:
        permit = self._begin()
        timeout = self._engine.settings.timeout
        self._deadline = None if timeout is None else Deadline(self._call, timeout)
        try:
            if self._deadline is not None:
                await self._deadline.__aenter__()
        except BaseException as error:
            self._end(error)
            raise
        return permit

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            if self._deadline is not None:
                await self._deadline.__aexit__(kind, error, traceback)
        finally:
            self._end(error)
