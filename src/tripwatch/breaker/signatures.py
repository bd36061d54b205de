"""What type checkers are told of a decorated function."""

from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypeVar

P = ParamSpec("P")
R_co = TypeVar("R_co", covariant=True)
Breaker = TypeVar("Breaker")


class Guarded(Protocol[Breaker, P, R_co]):
    """The same function, with its breaker as `circuit_breaker`."""

    circuit_breaker: Breaker
    __name__: str
    __qualname__: str

    @property
    def __wrapped__(self) -> Callable[P, R_co]: ...

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...


class _InstanceMethod(Protocol):
    def __call__(_, /, self: Any, *args: Any, **kwargs: Any) -> Any: ...


class _ClassMethod(Protocol):
    def __call__(_, /, cls: Any, *args: Any, **kwargs: Any) -> Any: ...


Method = TypeVar("Method", bound=_InstanceMethod | _ClassMethod)
"""A method keeps its own type, since a `Guarded` would not be bound to its instance."""
