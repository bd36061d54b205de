"""The public way in for code that is not one function, adapters above all."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import copy_context
from types import TracebackType
from typing import Any

from tripwatch.breaker.call import Call, admit
from tripwatch.breaker.engine import Engine
from tripwatch.breaker.timeouts import Deadline, refuse_timeout
from tripwatch.core.states import FAILURE, HALF_OPEN, IGNORED, SUCCESS, TIMEOUT
from tripwatch.telemetry.config import Fields
from tripwatch.telemetry.fields import error_type_of


class _NullContext:
    """`nullcontext` made of built-in functions, since its two Python calls cost a request 1%."""

    # Both do nothing, and return a false value.
    __enter__, __exit__ = type(None), "".format


_NOTHING_TO_ACTIVATE: Any = _NullContext()


class Permit:
    """Permission to make one call, from `breaker.admit()`. Tell it how the call ended.

    The first verdict wins, and a permit that is dropped without one counts as ignored. Any thread
    may use it: its records carry the log context of the code that asked for it.

    Two arguments recur. `error_type` replaces the error's class in signals, with a status such as
    "503". `retry_after` is the number of seconds that the dependency asked to be left alone.

    Attributes:
        timeout: The breaker's `timeout`, which an adapter that said `handles_timeout` must apply.
        is_plain: True for most calls: those with no span and no `timeout` or `failure_if`, which
            are not probes. An adapter may then leave out `active`, and call `succeed` at once.
    """

    __slots__ = ("_call", "_context", "is_plain", "timeout")

    def __init__(self, call: Call) -> None:
        self._call = call
        self._context = copy_context()
        settings = call.engine.settings
        self.timeout = settings.timeout
        self.is_plain = settings.is_plain and call.span is None and call.state is not HALF_OPEN

    @property
    def judges_results(self) -> bool:
        """Whether the breaker has `failure_if`. If not, `record_result` never looks at a result."""
        return self._call.engine.settings.failure_if is not None

    @property
    def settled(self) -> bool:
        """Whether it has had its verdict."""
        return self._call not in self._call.engine.in_flight

    # While the call runs

    def active(self) -> AbstractContextManager[None]:
        """A `with` block in which the call's span is current. Send the request inside it."""
        return _NOTHING_TO_ACTIVATE if self.is_plain else _Active(self._call)

    def set_attributes(self, attributes: Fields) -> None:
        """Add to the call's span and log record, such as the status of its response."""
        if self._call.outcome is None:
            self._call.add_attributes(attributes)

    def pause(self) -> None:
        """Say that the call is waiting on the caller's side, such as for a pooled connection.

        Until `resume`, it is neither slow nor hung.
        """
        self._call.pause()

    def resume(self, *, may_be_silent: bool = False) -> None:
        """Say that the call is waiting for the dependency. That wait is timed from now.

        Give `may_be_silent` for a call such as a subscription, which a healthy dependency may
        leave unanswered. The default rule then takes its wait for no sign of a hang.
        """
        self._call.resume(may_be_silent)

    def first_item(self) -> None:
        """Say that a stream has begun to deliver. However long it then lasts, it is not slow."""
        self._context.copy().run(self._call.first_item)

    # Verdicts that the caller has made

    def succeed(self, attributes: Fields | None = None) -> None:
        """Count a success, or a slow call if it took longer than `slow_after`.

        `attributes` are as for `set_attributes`.
        """
        if (call := self._call).outcome is None:
            if call.attributes is None:
                call.attributes = attributes
            elif attributes:
                call.add_attributes(attributes)
            self._context.copy().run(call.settle, SUCCESS)

    def fail(
        self,
        error: BaseException | None = None,
        retry_after: float | None = None,
        *,
        error_type: str | None = None,
    ) -> None:
        """Count a failure, whatever `failure_on` and `ignore` would say of `error`."""
        error_type = error_type or _type_of(error) or "failure"
        self._run(self._call.settle, FAILURE, error_type, error, retry_after or 0.0)

    def ignore(self, error: BaseException | None = None, *, error_type: str | None = None) -> None:
        """Count neither a success nor a failure, as for a fault of the client's own."""
        self._run(self._call.settle, IGNORED, error_type or _type_of(error), error)

    def timed_out(
        self,
        error: BaseException | None = None,
        *,
        error_type: str | None = None,
        retry_after: float | None = None,
        callers_timeout: float | None = None,
    ) -> None:
        """Count a timeout, unless `ignore` selects `error`.

        If the limit that ran out was the caller's own, give it as `callers_timeout`. One that is
        too short for even a usual good call is not the dependency's fault, and is ignored.
        """
        call = self._call
        if callers_timeout is not None and call.engine.latency.is_too_short(callers_timeout):
            self.ignore(error, error_type=error_type)
        elif error is None:
            self._run(call.settle, TIMEOUT, error_type or "timeout", None, retry_after or 0.0)
        else:
            self._run(call.raised, error, TIMEOUT, error_type, retry_after)

    # Verdicts that the breaker makes

    def cancelled(self, *, error_type: str = "cancelled") -> None:
        """Say that the caller gave up. That is a timeout if the call had hung, and else ignored.

        After `first_item`, the trip rule takes it for a success, since the stream did its job.
        """
        self._call.was_left = True
        self._run(self._call.settle, self._call.judge_cancellation(), error_type)

    def record_result(
        self, result: object, *, retry_after: float | None = None, final: bool = True
    ) -> None:
        """Judge a result by `failure_if`.

        With `final=False` a good result is taken for a stream's first item, as the head of an HTTP
        response is, and the permit still needs a verdict.
        """
        if not self.settled:
            self._run(self._call.returned, result, final, retry_after or 0.0)

    def record_error(
        self,
        error: BaseException,
        *,
        error_type: str | None = None,
        retry_after: float | None = None,
        is_failure: bool | None = None,
    ) -> None:
        """Judge an error or a cancellation by `ignore`, and then by `failure_on`.

        An adapter that knows better than `failure_on` says so with `is_failure`.
        """
        if not self.settled:
            outcome = None if is_failure is None else FAILURE if is_failure else SUCCESS
            self._run(self._call.raised, error, outcome, error_type, retry_after)

    def report_fault(self, culprit: str, fault: BaseException) -> None:
        """Log that the adapter's own work, named by `culprit`, raised. It settles nothing."""
        self._call.engine.emitter.fault(culprit, fault)

    def _run(self, action: Callable[..., None], *args: object) -> None:
        # The context is copied, since two threads cannot be in one context at once. The methods
        # that every good call uses have this line written out, which is quicker.
        self._context.copy().run(action, *args)

    def __del__(self) -> None:
        if self._call.outcome is None:
            self.ignore()


def _type_of(error: BaseException | None) -> str | None:
    return None if error is None else error_type_of(error)


class _Active:
    __slots__ = ("_call", "_scope")

    def __init__(self, call: Call) -> None:
        self._call = call

    def __enter__(self) -> None:
        self._scope = self._call.enter()

    def __exit__(self, *exception: object) -> None:
        if self._scope is not None:
            self._call.leave(self._scope)


class Guard:
    """One `with` or `async with` block, from `breaker.guard()`."""

    __slots__ = ("_deadline", "_engine", "_permit")

    _deadline: Deadline | None

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._permit: Permit | None = None

    def _begin(self) -> Permit:
        if self._permit is not None:
            raise RuntimeError("this guard is in use; call breaker.guard() for each block")
        self._permit = Permit(admit(self._engine).__enter__())
        return self._permit

    def __enter__(self) -> Permit:
        refuse_timeout(self._engine, "a sync `with` block", "breaker.call() or `async with`")
        return self._begin()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        permit, self._permit = self._permit, None
        if permit is not None:
            permit._call.__exit__(kind, error, traceback)
            permit._call.settle(SUCCESS)

    async def __aenter__(self) -> Permit:
        permit = self._begin()
        self._deadline = None if permit.timeout is None else Deadline(permit._call, permit.timeout)
        try:
            if self._deadline is not None:
                await self._deadline.__aenter__()
        except BaseException as error:
            self.__exit__(type(error), error, None)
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
            self.__exit__(kind, error, traceback)
