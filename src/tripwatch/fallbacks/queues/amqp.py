"""Talking to RabbitMQ through pika: every request has a timeout, and every write is confirmed."""

import logging
import queue
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from tripwatch._extras import needs_extra
from tripwatch.fallbacks.queues.storage import QueueError

with needs_extra("rabbitmq"):
    import pika
    from pika.adapters.utils.connection_workflow import AMQPConnectorException
    from pika.exceptions import AMQPError, ChannelClosedByBroker

ERRORS = (AMQPError, AMQPConnectorException, OSError)
NOT_FOUND = 404

# The broker takes back a message that is held for 30 minutes, and its call would then run twice.
# From RabbitMQ 3.12, a queue can set that time itself. This is 49 days, in milliseconds.
LONG_HOLDS = {"x-consumer-timeout": 2**32 - 1}
# A quorum queue confirms a message only once it is on disk. Its delivery limit is set out of
# reach: RabbitMQ 4 has a limit of 20 unless told otherwise, and 3.10 takes -1 to mean "drop".
QUORUM = {"x-queue-type": "quorum", "x-delivery-limit": 2**62, **LONG_HOLDS}


class BlockedError(QueueError):
    """The broker is short of disk or memory, and accepts no messages."""


class Message(NamedTuple):
    tag: int
    redelivered: bool
    body: bytes
    behind: int
    """How many more messages the queue has."""


class Connection:
    """Connects on first use, and again after the connection is lost."""

    def __init__(self, url: str, timeout: float) -> None:
        self._parameters, self.timeout = _parse(url), timeout
        self._connection: Any = None
        self._channel: Channel | None = None
        self.spare_channels: list[Channel] = []
        """Channels are used again, since pika takes 50 ms to close one."""
        self.is_blocked = False

    def open_channel(self) -> "Channel":
        while self.spare_channels:
            if (channel := self.spare_channels.pop()).is_open:
                return channel
        if self._connection is None or not self._connection.is_open:
            self._connection = pika.Connection(self._parameters, timeout=self.timeout)
            self._connection.add_on_connection_blocked_callback(self._note_alarm)
            self._connection.add_on_connection_unblocked_callback(self._note_alarm)
            self.is_blocked = False
        self.check_unblocked()
        return Channel(self, self.ask(self._connection.channel))

    @property
    def channel(self) -> "Channel":
        """One that stays open between uses."""
        if self._channel is None or not self._channel.is_open:
            self._channel = self.open_channel()
        return self._channel

    def _note_alarm(self, connection: object, frame: Any) -> None:
        self.is_blocked = isinstance(frame.method, pika.spec.Connection.Blocked)

    def check_unblocked(self) -> None:
        if self.is_blocked:
            raise BlockedError(
                "RabbitMQ has a disk or memory alarm and accepts no calls; the last one that it "
                "was given may be stored when the alarm ends"
            )

    def ask(self, request: Callable[..., Any], *args: object, **options: object) -> Any:
        try:
            return request(*args, **options, timeout=self.timeout)
        except TimeoutError:
            self._connection.abort(1)  # A late reply would be taken for the next request's.
            raise

    def declare(self, name: str, arguments: dict[str, Any] = QUORUM) -> int:
        """Make sure that a durable queue exists, and count the messages that nobody holds."""
        return self.channel.declare(name, durable=True, arguments=arguments)

    def count(self, name: str) -> int | None:
        """None if there is no such queue. That is no trouble, so pika's warning is left out."""
        logger = logging.getLogger("pika.channel")
        logger.addFilter(quiet := lambda record: f"no queue '{name}'" not in record.getMessage())
        try:
            return self.channel.declare(name, passive=True)
        except ChannelClosedByBroker as error:
            if error.reply_code != NOT_FOUND:
                raise
            return None
        finally:
            logger.removeFilter(quiet)

    def close(self) -> None:
        if self._connection is not None:
            # A blocked broker reads nothing, so it would not answer.
            self._connection.abort(0.1 if self.is_blocked else self.timeout)


class Channel:
    """When a channel closes, the broker puts back the messages that it holds unacknowledged."""

    def __init__(self, connection: Connection, channel: Any) -> None:
        self._connection, self._ask, self._channel = connection, connection.ask, channel
        self._replies: queue.SimpleQueue[object] | None = None
        self._is_unconfirmed = False

    @property
    def is_open(self) -> bool:
        """False also after an alarm, whose late confirmation would pass for the next one."""
        return bool(self._channel.is_open) and not self._is_unconfirmed

    def declare(self, name: str, **options: object) -> int:
        return int(self._ask(self._channel.queue_declare, name, **options).method.message_count)

    def get(self, name: str) -> Message | None:
        method, _, body = self._ask(self._channel.basic_get, name)
        if method is None:
            return None
        return Message(method.delivery_tag, method.redelivered, body, method.message_count)

    def ack(self, tag: int) -> None:
        self._channel.basic_ack(tag)

    def put_back(self, tag: int) -> None:
        self._channel.basic_reject(tag, requeue=True)

    def put_back_all(self) -> None:
        """Returns once the broker has acted on all that this channel has sent."""
        self._channel.basic_nack(0, multiple=True, requeue=True)
        self._ask(self._channel.basic_qos)  # It changes nothing, but it is answered in turn.

    def publish(self, name: str, body: bytes, *, persistent: bool = True) -> None:
        """Returns once the broker has confirmed the message."""
        if self._replies is None:
            self._replies = queue.SimpleQueue()
            replies = self._replies
            self._channel.add_on_return_callback(lambda _, method, *rest: replies.put(method))
            self._ask(self._channel.confirm_delivery, lambda frame: replies.put(frame.method))
        properties = pika.BasicProperties("application/json", delivery_mode=2 if persistent else 1)
        self._channel.basic_publish("", name, body, properties, mandatory=True)
        self._is_unconfirmed = True
        if not isinstance(self._ask(self._next_reply, self._replies), pika.spec.Basic.Ack):
            self.close()  # A returned message is acknowledged next, which would mislead.
            raise QueueError(
                f"RabbitMQ refused a call for queue {name!r}, so it was not stored; look for a "
                "length limit in the broker's policies"
            )
        self._is_unconfirmed = False

    def _next_reply(self, replies: "queue.SimpleQueue[object]", timeout: float) -> object:
        deadline = time.monotonic() + timeout
        while self._channel.is_open and time.monotonic() < deadline:
            with suppress(queue.Empty):
                return replies.get(timeout=0.05)
            self._connection.check_unblocked()
        raise TimeoutError("RabbitMQ did not confirm the call, which may or may not be stored")

    def close(self) -> None:
        if self._channel.is_open:
            self._ask(self._channel.close)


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
