"""Keeping calls in two durable RabbitMQ queues: one for those waiting, one for those set aside."""

import time
from collections.abc import Callable, Collection
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any
from urllib.parse import urlsplit
from weakref import WeakSet

from tripwatch._extras import needs_extra
from tripwatch._fork import reset_after_fork
from tripwatch.fallbacks.names import SET_ASIDE, WAITING
from tripwatch.fallbacks.queues.record import DeferredCall, decode
from tripwatch.fallbacks.queues.storage import Entry, QueueError

with needs_extra("rabbitmq"):
    import pika
    from pika.adapters.utils.connection_workflow import AMQPConnectorException
    from pika.exceptions import AMQPError

# A message can be passed over only by fetching it, so a replay looks no further than this.
LOOK_AHEAD = 1000

_PROPERTIES = pika.BasicProperties("application/json", delivery_mode=pika.DeliveryMode.Persistent)
# A quorum queue drops a message that has been looked at and put back too often.
_ARGUMENTS = {"x-queue-type": "classic"}


class Line:
    """A channel on which each publication waits for the broker to confirm it."""

    def __init__(self, connection: Any, queues: dict[str, str], timeout: float) -> None:
        self._connection, self._queues, self._timeout = connection, queues, timeout
        self._replies: SimpleQueue[object] = SimpleQueue()
        self.channel = self._ask(connection.channel)
        replies = self._replies
        self.channel.add_on_return_callback(lambda _, method, *message: replies.put(method))
        self._ask(self.channel.confirm_delivery, lambda frame: replies.put(frame.method))

    def _ask(self, request: Callable[..., Any], *args: object, **options: object) -> Any:
        try:
            return request(*args, **options, timeout=self._timeout)
        except TimeoutError:
            self._connection.abort(1)  # A late reply would be taken for the next request's.
            raise

    def declare(self, state: str) -> int:
        """Make sure that the queue exists, and count the messages that nobody has fetched."""
        queue = self._queues[state]
        reply = self._ask(self.channel.queue_declare, queue, durable=True, arguments=_ARGUMENTS)
        return int(reply.method.message_count)

    def fetch(self, state: str) -> tuple[int, DeferredCall] | None:
        method, _, payload = self._ask(self.channel.basic_get, self._queues[state])
        return None if method is None else (method.delivery_tag, decode(payload))

    def publish(self, state: str, entry: Entry) -> None:
        queue = self._queues[state]
        self.channel.basic_publish("", queue, entry.payload, _PROPERTIES, mandatory=True)
        if not isinstance(self._ask(self._next_reply), pika.spec.Basic.Ack):
            self.close()  # A returned message is acknowledged next, which would mislead.
            raise QueueError(
                f"RabbitMQ refused a call for queue {queue!r}, so it was not stored; look for a "
                "length limit in the broker's policies"
            )

    def _next_reply(self, timeout: float) -> object:
        deadline = time.monotonic() + timeout
        while self.channel.is_open and time.monotonic() < deadline:
            with suppress(Empty):
                return self._replies.get(timeout=0.05)
        raise TimeoutError("RabbitMQ did not confirm the call, which may or may not be stored")

    def close(self) -> None:
        if self.channel.is_open:
            self._ask(self.channel.close)


class RabbitMQStorage:
    errors: tuple[type[Exception], ...] = (AMQPError, AMQPConnectorException, OSError)

    def __init__(self, url: str, name: str, timeout: float) -> None:
        self._parameters, self._timeout = _parse(url), timeout
        self._parameters.blocked_connection_timeout = timeout
        self._queues = {WAITING: name, SET_ASIDE: f"{name}.set-aside"}
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        """The parent's connection is left alone."""
        self._connection: Any = None
        self._line: Line | None = None
        self.cursors: WeakSet[RabbitMQCursor] = WeakSet()

    def open_line(self) -> Line:
        if self._connection is None or not self._connection.is_open:
            self._connection = pika.Connection(self._parameters, timeout=self._timeout)
        return Line(self._connection, self._queues, self._timeout)

    def _own_line(self) -> Line:
        if self._line is None or not self._line.channel.is_open:
            self._line = self.open_line()
        return self._line

    def _held(self, state: str) -> list[float]:
        return [at for each in self.cursors if each.state == state for at in each.held.values()]

    def _count(self, state: str) -> int:
        return self._own_line().declare(state) + len(self._held(state))

    def put(self, entry: Entry, max_size: int) -> bool:
        if self._count(WAITING) + self._count(SET_ASIDE) >= max_size:
            return False
        self._own_line().publish(WAITING, entry)
        return True

    def measure(self) -> tuple[int, int, float | None]:
        waiting, set_aside = self._count(WAITING), self._count(SET_ASIDE)
        line, times = self._own_line(), self._held(WAITING)
        if waiting and not times and (first := line.fetch(WAITING)):
            line.channel.basic_reject(first[0], requeue=True)  # It keeps its place.
            line.declare(WAITING)  # Answered only once it is back there.
            times.append(first[1].stored_at)
        return waiting, set_aside, min(filter(None, times), default=None)

    def cursor(self, state: str) -> "RabbitMQCursor":
        return RabbitMQCursor(self, state)

    def close(self) -> None:
        if self._connection is not None:
            self._connection.abort(self._timeout)


class RabbitMQCursor:
    """Has a channel of its own. When that closes, the broker puts back what it had fetched."""

    def __init__(self, storage: RabbitMQStorage, state: str) -> None:
        self._storage, self.state = storage, state
        self._left: int | None = None
        self._tag = 0
        self.held: dict[int, float] = {}
        """When each message that it has fetched and not yet settled was stored."""

    def next(self, skipping: Collection[str]) -> DeferredCall | None:
        if self._left is None:
            self._line = self._storage.open_line()
            self._storage.cursors.add(self)
            # Or a call that is moved to the back would come round again.
            self._left = self._line.declare(self.state)
        while self._left and (self.state == SET_ASIDE or len(self.held) < LOOK_AHEAD):
            self._left -= 1
            if (fetched := self._line.fetch(self.state)) is None:
                break
            self._tag, call = fetched
            self.held[self._tag] = call.stored_at
            if call.function not in skipping:
                return call
        return None

    def remove(self) -> None:
        self._line.channel.basic_ack(self._tag)
        del self.held[self._tag]

    def move(self, state: str, entry: Entry) -> None:
        # The copy comes first: a crash in between leaves two, never none.
        self._line.declare(state)
        self._line.publish(state, entry)
        self.remove()

    def close(self) -> None:
        if self in self._storage.cursors:
            self._storage.cursors.remove(self)
            self._line.close()


def _parse(url: str) -> Any:
    with suppress(ValueError, TypeError, AttributeError, SyntaxError):
        parts = urlsplit(url)
        # An unescaped / or # in a password would make parts of it the address, which errors show.
        is_whole = "@" in parts.netloc or "@" not in url
        if parts.scheme in ("amqp", "amqps") and parts.hostname and is_whole:
            return pika.URLParameters(url)
    # Neither the URL nor the parser's error is shown, since they can hold the password.
    raise ValueError(
        "url is not an AMQP address; give one like amqp://user:password@host:5672/%2F, "
        "with the password percent-encoded"
    )
