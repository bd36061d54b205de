"""Answering with a receipt, and keeping the call for later."""

import inspect
import uuid
from dataclasses import dataclass
from typing import Any

from tripwatch.breaker.guarded import Function, GuardedFunction, Invocation
from tripwatch.core import checks
from tripwatch.fallbacks import names
from tripwatch.fallbacks.handler import Handler
from tripwatch.fallbacks.queues import record
from tripwatch.fallbacks.queues.queue import Queue
from tripwatch.fallbacks.results import is_failed_response


@dataclass(frozen=True, slots=True)
class Receipt:
    """Says that the call is stored, and has not run.

    Attributes:
        id: What `deferred_id()` will give the function when it is replayed.
        queue: The queue's name.
    """

    id: str
    queue: str


class Defer(Handler[Receipt]):
    """A fallback handler that stores the call for later, and answers with a `Receipt`.

    It stores only a call that the function's own breaker rejected before the body began. Any
    other call may have had effects, and passes to the next handler.

    Args:
        queue: A `SQLiteQueue` or a `RabbitMQQueue`.
        name: What calls are stored under. By default, the function's module and name.
    """

    def __init__(self, queue: Queue, *, name: str | None = None) -> None:
        if not isinstance(queue, Queue):
            raise TypeError(
                f"Defer takes a queue, not a {type(queue).__name__}; give SQLiteQueue(path) or "
                "RabbitMQQueue(url)"
            )
        self._queue = queue
        self._name = None if name is None else checks.name(name)

    def attach(self, function: GuardedFunction) -> None:
        super().attach(function)
        if not function.breakers:
            raise TypeError(
                f"{function.name} has no breaker of its own, so no call would be rejected before "
                "it began; put @breaker between @fallback and the function"
            )
        if _is_method(function.fn):
            raise TypeError(
                f"{function.name} is a method, and its instance cannot be stored; decorate a bound "
                "method, as in fallback(Defer(queue))(breaker(mailer.send))"
            )
        if self._name is None and function.name.endswith("<lambda>"):
            raise TypeError("a lambda has no name to store its calls under; give Defer a `name`")
        self._queue._register(self._name or function.name, function)

    def before(self, call: Invocation) -> None:
        # Two such calls inside one replayed call must not share its id, as if they were repeats.
        call.deferred_id = None

    def returned(self, call: Invocation, result: object) -> None:
        if is_failed_response(result) and call.succeeded:
            name = self._name or call.function.name
            self._queue._replayer.histories[name].failed_responses += 1

    async def answer(self, call: Invocation, error: Exception, fields: dict[str, Any]) -> Receipt:
        if not call.was_rejected:
            raise error
        function, queue = call.function, self._queue
        name, now = self._name or function.name, queue._options.clock()
        stored = record.new_call(str(uuid.uuid4()), name, call.args, call.kwargs, now)
        fields |= {names.QUEUE_NAME: queue.name, names.CALL_ID: stored.id}
        await queue._put(stored, on_loop=function.is_async)
        return Receipt(stored.id, queue.name)


def _is_method(fn: Function) -> bool:
    try:
        return next(iter(inspect.signature(fn).parameters), None) in ("self", "cls")
    except ValueError:  # Some built-in functions have no signature.
        return False
