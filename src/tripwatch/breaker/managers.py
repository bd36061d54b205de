"""Guarding a returned context manager that does its work when it is entered."""

from typing import Any

from tripwatch.breaker.permit import Permit
from tripwatch.breaker.timeouts import Deadline

# By package, how the names of such classes end. Any other, such as a file, may be a result.
_LAZY = {
    "contextlib": "GeneratorContextManager",
    "anthropic": "StreamManager",
    "openai": "StreamManager",
}


def is_lazy_manager(kind: type) -> bool:
    ending = _LAZY.get(str(kind.__module__).partition(".")[0])
    return ending is not None and kind.__name__.endswith(ending)


class GuardedManager:
    """Entering it settles the call. The block itself is the caller's code, and is not judged."""

    def __init__(self, permit: Permit, manager: Any) -> None:
        self._permit, self._call, self._manager = permit, permit._call, manager
        permit.pause()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_manager"), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """It is used as a decorator, which enters managers of its own."""
        self._permit.ignore()
        return self._manager(*args, **kwargs)

    def __enter__(self) -> Any:
        self._permit.resume()
        with self._call:
            value = self._manager.__enter__()
        self._permit.record_result(value)
        return value

    async def __aenter__(self) -> Any:
        self._permit.resume()
        with self._call:
            if self._permit.timeout is None:
                value = await self._manager.__aenter__()
            else:
                async with Deadline(self._call, self._permit.timeout):
                    value = await self._manager.__aenter__()
        self._permit.record_result(value)
        return value

    def __exit__(self, *error: Any) -> Any:
        return self._manager.__exit__(*error)

    async def __aexit__(self, *error: Any) -> Any:
        return await self._manager.__aexit__(*error)
