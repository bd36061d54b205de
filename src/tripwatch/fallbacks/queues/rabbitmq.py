"""Keeping calls in two durable RabbitMQ queues: one for those waiting, one for those set aside."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit
from weakref import WeakSet

from tripwatch._extras import needs_extra
from tripwatch._fork import tell_of_forks
from tripwatch.fallbacks.names import SET_ASIDE, WAITING
from tripwatch.fallbacks.queues.record import DeferredCall, decode
from tripwatch.fallbacks.queues.storage import Entry

with needs_extra("rabbitmq"):
    import pika
    from pika.adapters.utils.connection_workflow import AMQPConnectorException
    from pika.exceptions import AMQPError

# A message can be passed over only by fetching it, so a replay looks no further than this.
LOOK_AHEAD = 1000

_PROPERTIES = pika.BasicProperties("application/json", delivery_mode=pika.DeliveryMode.Persistent)
# A quorum queue drops a message that has been looked at and put back too often.
_ARGUMENTS = {"x-queue-type": "classic"}


class RabbitMQStorage:
    errors: tuple[type[Exception], ...] = (AMQPError, AMQPConnectorException, OSError)

    def __init__(self, url: str, name: str, timeout: float) -> None:
        self._parameters = _parse(url)
        self._parameters.blocked_connection_timeout = self._parameters.stack_timeout = timeout
        self.queues = {WAITING: name, SET_ASIDE: f"{name}.set-aside"}
        self._connection: Any = None
        self._channel: Any = None
        self.cursors: WeakSet[RabbitMQCursor] = WeakSet()
        tell_of_forks(self)

    def after_fork(self) -> None:
        """The parent's connection is left alone."""
        self._connection = None
        self.cursors.clear()

    def open_channel(self) -> Any:
        self.idle()
        if self._connection is None:
            self._connection, self._channel = pika.BlockingConnection(self._parameters), None
        channel = self._connection.channel()
        channel.confirm_delivery()
        return channel

    def _own_channel(self) -> Any:
        self.idle()
        if self._connection is None or self._channel is None or not self._channel.is_open:
            self._channel = self.open_channel()
        return self._channel

    def idle(self) -> None:
        """Keep up the heartbeat, and notice a lost connection before it fails a call."""
        if self._connection is not None:
            with suppress(*self.errors):
                if self._connection.is_open:
                    self._connection.process_data_events(0)
            if not self._connection.is_open:
                self._connection = None

    def declare(self, channel: Any, state: str) -> int:
        """Make sure that the queue exists, and count the messages that nobody has fetched."""
        reply = channel.queue_declare(self.queues[state], durable=True, arguments=_ARGUMENTS)
        return int(reply.method.message_count)

    def publish(self, channel: Any, state: str, entry: Entry) -> None:
        """Returns once the broker has confirmed it. Raises if no queue took it."""
        channel.basic_publish("", self.queues[state], entry.payload, _PROPERTIES, mandatory=True)

    def _held(self, state: str) -> list[float]:
        return [at for each in self.cursors if each.state == state for at in each.held.values()]

    def _count(self, channel: Any, state: str) -> int:
        return self.declare(channel, state) + len(self._held(state))

    def put(self, entry: Entry, max_size: int) -> bool:
        channel = self._own_channel()
        if self._count(channel, WAITING) + self._count(channel, SET_ASIDE) >= max_size:
            return False
        self.publish(channel, WAITING, entry)
        return True

    def measure(self) -> tuple[int, int, float | None]:
        channel = self._own_channel()
        waiting, set_aside = self._count(channel, WAITING), self._count(channel, SET_ASIDE)
        times = self._held(WAITING)
        if waiting and not times:
            method, _, payload = channel.basic_get(self.queues[WAITING])
            if method is not None:
                channel.basic_reject(method.delivery_tag, requeue=True)  # It keeps its place.
                times.append(decode(payload).stored_at)
        return waiting, set_aside, min(filter(None, times), default=None)

    def cursor(self, state: str) -> "RabbitMQCursor":
        return RabbitMQCursor(self, state)

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None and connection.is_open:
            connection.close()


class RabbitMQCursor:
    """Has a channel of its own. When that closes, the broker puts back what it had fetched."""

    def __init__(self, storage: RabbitMQStorage, state: str) -> None:
        self._storage, self.state = storage, state
        self._channel: Any = None
        self._left = self._tag = 0
        self.held: dict[int, float] = {}
        """When each message that it has fetched and not yet settled was stored."""

    def next(self, skipping: Collection[str]) -> DeferredCall | None:
        if self._channel is None:
            self._channel = self._storage.open_channel()
            self._storage.cursors.add(self)
            # Or a call that is moved to the back would come round again.
            self._left = self._storage.declare(self._channel, self.state)
        while self._left and (self.state == SET_ASIDE or len(self.held) < LOOK_AHEAD):
            self._left -= 1
            method, _, payload = self._channel.basic_get(self._storage.queues[self.state])
            if method is None:
                break
            self._tag, call = method.delivery_tag, decode(payload)
            self.held[self._tag] = call.stored_at
            if call.function not in skipping:
                return call
        return None

    def remove(self) -> None:
        self._channel.basic_ack(self._tag)
        del self.held[self._tag]

    def move(self, state: str, entry: Entry) -> None:
        # The copy comes first: a crash in between leaves two, never none.
        self._storage.declare(self._channel, state)
        self._storage.publish(self._channel, state, entry)
        self.remove()

    def close(self) -> None:
        self.held.clear()
        if self._channel is not None and self._channel.is_open:
            self._channel.close()


def _parse(url: str) -> Any:
    with suppress(ValueError, TypeError, AttributeError, SyntaxError):
        parts = urlsplit(url)
        if parts.scheme in ("amqp", "amqps") and parts.hostname:
            return pika.URLParameters(url)
    # Neither the URL nor the parser's error is shown, since they can hold the password.
    raise ValueError("url is not an AMQP address; give one like amqp://user:password@host:5672/%2F")
