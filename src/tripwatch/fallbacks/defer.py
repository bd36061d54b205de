"""Answering with a receipt, and keeping the call for later."""

import inspect
import uuid
from dataclasses import dataclass
from typing import Any

from tripwatch.breaker.functions import Function
from tripwatch.core import checks
from tripwatch.fallbacks import names
from tripwatch.fallbacks.attempt import Attempt
from tripwatch.fallbacks.handler import Handler
from tripwatch.fallbacks.queues import record
from tripwatch.fallbacks.queues.queue import Queue
from tripwatch.fallbacks.target import Target


@dataclass(frozen=True, slots=True)
class Receipt:
    """The call is stored, and has not run."""

    id: str
    """What `deferred_id()` will give the function when it is replayed."""
    queue: str


class Defer(Handler[Receipt]):
    """Stores a call that was rejected before the function's body began. Others pass on.

    `name` is what the call is stored under: by default, the function's module and name.
    """

    def __init__(self, queue: Queue, *, name: str | None = None) -> None:
        if not isinstance(queue, Queue):
            raise TypeError(
                f"Defer takes a queue, not a {type(queue).__name__}; give SQLiteQueue(path) or "
                "RabbitMQQueue(url)"
            )
        self._queue = queue
        self._name = None if name is None else checks.name(name)

    def attach(self, target: Target) -> None:
        if not target.guarded:
            raise TypeError(
                f"{target.name} has no breaker of its own, so no call would be rejected before it "
                "began; put @breaker between @fallback and the function"
            )
        if _is_method(target.fn):
            raise TypeError(
                f"{target.name} is a method, and its instance cannot be stored; decorate a bound "
                "method, as in fallback(Defer(queue))(breaker(mailer.send))"
            )
        if self._name is None and target.name.endswith("<lambda>"):
            raise TypeError("a lambda has no name to store its calls under; give Defer a `name`")
        self._queue._register(self._name or target.name, target)

    def before(self, attempt: Attempt) -> None:
        attempt.id = ""  # Or two calls made by one replayed call would look like repeats of it.

    async def answer(self, attempt: Attempt, error: Exception, notes: dict[str, Any]) -> Receipt:
        if not attempt.never_began:
            raise error
        target, queue = attempt.target, self._queue
        call = record.new_call(
            str(uuid.uuid4()), self._name or target.name, attempt.args, attempt.kwargs, queue._now()
        )
        notes |= {names.QUEUE_NAME: queue.name, names.CALL_ID: call.id}
        await queue._put(call, on_loop=target.is_async)
        return Receipt(call.id, queue.name)


def _is_method(fn: Function) -> bool:
    try:
        return next(iter(inspect.signature(fn).parameters), None) in ("self", "cls")
    except ValueError:  # Some built-in functions have no signature.
        return False
