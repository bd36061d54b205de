"""Receiving what the script publishes, on a thread that does nothing else."""

import os
import time
from collections.abc import Callable
from contextlib import suppress

from tripwatch._threads import start_thread
from tripwatch.fleet.client import TIMEOUT, FleetClient
from tripwatch.fleet.records import Update, read_update


class Subscriber:
    """Subscribed once it is made. It ends at the first error; its owner makes another."""

    def __init__(self, client: FleetClient, on_update: Callable[[Update], None]) -> None:
        self._on_update = on_update
        self.is_listening = True
        self._subscription = client.redis.pubsub()
        try:
            self._subscription.subscribe(client.channel)
            if self._subscription.get_message(timeout=TIMEOUT) is None:
                raise TimeoutError
        except BaseException:
            self._subscription.close()
            raise
        start_thread(self._listen, os.getpid())

    def _listen(self, pid: int) -> None:
        # Reporting is left to the next heartbeat, which meets the same error if it lasts.
        with suppress(Exception), self._subscription:
            while self.is_listening and os.getpid() == pid:
                message = self._subscription.get_message(timeout=1.0)
                if message and message["type"] == "message":
                    with suppress(ValueError):
                        self._on_update(read_update(message["data"], time.monotonic()))
        self.is_listening = False
