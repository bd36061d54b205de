"""Answers for when a call is rejected: a default, the last good answer, or a queue."""

from tripwatch.breaker.guarded import deferred_id
from tripwatch.fallbacks.decorator import fallback
from tripwatch.fallbacks.default import Default
from tripwatch.fallbacks.defer import Defer, Receipt
from tripwatch.fallbacks.last_good import LastGood
from tripwatch.fallbacks.queues.backends import RabbitMQQueue, SQLiteQueue
from tripwatch.fallbacks.queues.queue import Queue
from tripwatch.fallbacks.queues.record import DeferredCall
from tripwatch.fallbacks.queues.replay import Replayed
from tripwatch.fallbacks.queues.storage import Depth, QueueError, QueueFullError
from tripwatch.fallbacks.queues.worker import Worker

__all__ = [
    "Default",
    "Defer",
    "DeferredCall",
    "Depth",
    "LastGood",
    "Queue",
    "QueueError",
    "QueueFullError",
    "RabbitMQQueue",
    "Receipt",
    "Replayed",
    "SQLiteQueue",
    "Worker",
    "deferred_id",
    "fallback",
]
