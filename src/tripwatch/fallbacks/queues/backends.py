"""The two kinds of queue."""

import os
from pathlib import Path
from typing import Unpack

from tripwatch.core import checks
from tripwatch.fallbacks.queues.options import QueueOptions, QueueSettings
from tripwatch.fallbacks.queues.queue import Queue
from tripwatch.fallbacks.queues.storage import QueueError


class SQLiteQueue(Queue):
    """Keeps deferred calls in a file that the processes of one machine can share.

    Args:
        path: The file. It is made if it is missing, readable by its owner only.
        name: Labels the queue's signals. By default, the file's name without its suffix.
        options: Those of every `Queue`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        name: str | None = None,
        **options: Unpack[QueueOptions],
    ) -> None:
        from tripwatch.fallbacks.queues.sqlite import SQLiteStorage  # Some Pythons lack sqlite3.

        if os.fspath(path) in ("", ":memory:"):
            raise ValueError(f"path={path!r} would not outlive the process; give a file's path")
        file, checked = Path(path).expanduser().resolve(), QueueSettings(options)
        name = checks.name(file.stem if name is None else name)
        storage = SQLiteStorage(file, checked.timeout)
        try:
            storage.measure()  # A bad path should show now, not in the first outage.
        except storage.errors as error:
            raise QueueError(
                f"{file} cannot be opened as a queue ({error}); give a new file or an existing "
                "queue, in a folder that exists and can be written to"
            ) from error
        storage.close()
        super().__init__(name, storage, checked)


class RabbitMQQueue(Queue):
    """Keeps deferred calls in RabbitMQ. It needs `tripwatch[rabbitmq]`, and connects on first use.

    Args:
        url: The broker's address, as in `amqp://user:password@host:5672/%2F`.
        name: Labels the queue's signals, and begins the names of its queues in the broker.
        options: Those of every `Queue`.
    """

    def __init__(
        self, url: str, *, name: str = "tripwatch", **options: Unpack[QueueOptions]
    ) -> None:
        from tripwatch.fallbacks.queues.rabbitmq import RabbitMQStorage  # It needs an extra.

        name, checked = checks.name(name), QueueSettings(options)
        if name.startswith("amq.") or len(name.encode()) > checks.MAX_TEXT:
            raise ValueError(
                f"name={name!r} is not allowed by RabbitMQ; give at most {checks.MAX_TEXT} bytes "
                "that do not begin with 'amq.'"
            )
        self._broker = RabbitMQStorage(url, name, checked.timeout)
        super().__init__(name, self._broker, checked)

    def exists(self) -> bool:
        """Whether the broker has this queue. Any other use makes the queue if it is missing."""
        return self._executor.run(self._broker.exists)
