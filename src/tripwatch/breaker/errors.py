"""What a caller gets in place of a result."""

from typing import Any

from tripwatch.core.states import State


class RejectedError(Exception):
    """The call was never made.

    Attributes:
        name: The breaker's name.
        reason: Why, in words.
        retry_after: Seconds until the circuit next lets a call in, or None if that is unknown.
    """

    name: str
    reason: str
    retry_after: float | None = None


class CircuitOpenError(RejectedError):
    """The circuit is open, has all the probes it wants, is throttling, or is still ramping up."""

    def __init__(
        self, name: str, state: State, reason: str, retry_after: float | None = None
    ) -> None:
        self.name, self.state, self.reason, self.retry_after = name, state, reason, retry_after

    def __str__(self) -> str:
        text = f"circuit {self.name!r} is {self.state.replace('_', '-')} ({self.reason})"
        if self.state == State.HALF_OPEN:
            return f"{text}; waiting for probes to finish"
        if self.retry_after is None:
            return text
        then = "ends" if self.reason.startswith("forced") else "next probe"
        return f"{text}; {then} in {max(0.1, self.retry_after):.1f} s"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.name, self.state, self.reason, self.retry_after), vars(self)


class ConcurrencyLimitError(RejectedError):
    """`max_concurrent` calls are under way, or all of the breaker's workers are busy."""

    def __init__(self, name: str, limit: int) -> None:
        self.name, self.limit = name, limit
        self.reason = f"limit of {limit} concurrent call{'s' * (limit > 1)}"

    def __str__(self) -> str:
        return f"circuit {self.name!r} is at its {self.reason}"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.name, self.limit), vars(self)


class CallTimeoutError(TimeoutError):
    """The call passed `timeout`. It may have run, or be running still."""

    def __init__(self, name: str, timeout: float) -> None:
        super().__init__(f"a call through circuit {name!r} timed out after {timeout:g} s")
        self.name, self.timeout = name, timeout

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.name, self.timeout), vars(self)


def recast(
    error: RejectedError,
    is_open: type[CircuitOpenError],
    is_full: type[ConcurrencyLimitError],
) -> RejectedError:
    """The same rejection, as an error that a client's users already catch.

    Args:
        error: What `admit` raised.
        is_open: The class to use for a `CircuitOpenError`. It also derives from the client's error.
        is_full: The same, for a `ConcurrencyLimitError`.
    """
    kind = is_open if isinstance(error, CircuitOpenError) else is_full
    return kind(*error.__reduce__()[1])
