"""The two kinds of queue."""

import os
from pathlib import Path
from typing import Unpack

from tripwatch.core import checks
from tripwatch.fallbacks.queues.options import Options, QueueOptions
from tripwatch.fallbacks.queues.queue import Queue
from tripwatch.fallbacks.queues.storage import QueueError


class SQLiteQueue(Queue):
    """Keeps calls in a file on this machine. `name`, by default the file's, labels its signals."""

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
        file, checked = Path(path).expanduser().resolve(), Options.check(options)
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
    """Keeps calls in the durable queues `name` and `name.set-aside`. It connects on first use."""

    def __init__(
        self, url: str, *, name: str = "tripwatch", **options: Unpack[QueueOptions]
    ) -> None:
        from tripwatch.fallbacks.queues.rabbitmq import RabbitMQStorage  # It needs an extra.

        name, checked = checks.name(name), Options.check(options)
        if name.startswith("amq.") or len(name.encode()) > checks.MAX_TEXT:
            raise ValueError(
                f"name={name!r} is not allowed by RabbitMQ; give at most {checks.MAX_TEXT} bytes "
                "that do not begin with 'amq.'"
            )
        super().__init__(name, RabbitMQStorage(url, name, checked.timeout), checked)
