"""Collecting one process's metrics into its slot, and telling a slow collection from a hung one."""

import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from tripwatch._descriptors import with_high_number
from tripwatch._extras import needs_extra
from tripwatch._threads import cpu_time_of, start_thread, unpatched
from tripwatch.control.agent import Agent
from tripwatch.control.process_tree import count_calls
from tripwatch.control.sockets import Message
from tripwatch.export.slots import Slot

with needs_extra("prometheus"):
    from prometheus_client import generate_latest

INTERVAL = 1.0
CPU_SHARE = 0.01
"""Saves between scrapes come less often where they would take more than this of a core."""
HUNG_AFTER = 1.5
"""A save that uses no CPU for this long counts as hung."""
PROGRESS_EVERY = 0.25
LONGEST_SAVE = 7.0
"""So does one that goes on for this long. By default Prometheus gives up on a scrape after 10 s."""


class Saver:
    """A forked child closes its parent's, and makes its own."""

    def __init__(self, agent: Agent, take_slot: Callable[[str], Slot]) -> None:
        self._agent, self._take_slot = agent, take_slot
        self._slot: Slot | None = None
        self._lock = threading.Lock()
        self._saved_calls = -1
        self._last_cpu_time = 0.0
        self._thread_id, self._deadline = 0, 0.0
        """Of the latest save."""

    def save_when_due(self) -> None:
        """A worker that is killed loses only the calls since its last save."""
        time.sleep(max(INTERVAL, self._last_cpu_time / CPU_SHARE))
        if count_calls() != self._saved_calls:
            self.save()

    def save_for_scrape(self, connection: socket.socket) -> Message:
        """Until the reply, it sends spaces while it makes progress, so that the scrape waits."""
        descriptor, is_done = with_high_number(os.dup(connection.fileno())), threading.Event()
        start_thread(self._send_progress, descriptor, is_done, native=True)
        try:
            return {} if self.save() else {"error": "hung"}
        finally:
            is_done.set()

    def save(self) -> bool:
        """False if an earlier save hangs. Waiting for it would leave a thread at each scrape."""
        progress = self._progress()
        while not self._lock.acquire(timeout=HUNG_AFTER):
            if progress == (progress := self._progress()):
                return False
        try:
            self._thread_id = threading.get_native_id()
            self._deadline, began = time.monotonic() + LONGEST_SAVE, time.thread_time()
            slot = self.own_slot()
            self._saved_calls = count_calls()
            exposition = generate_latest().decode()
            slot.save(exposition, self._agent.own_socket(), self._agent.process_tree.is_worker())
            self._last_cpu_time = time.thread_time() - began
        finally:
            self._lock.release()
        return True

    def own_slot(self) -> Slot:
        if self._slot is None or not self._slot.touch():
            handed_over = self._slot.handed_over if self._slot else ""
            self.close()
            self._slot = self._take_slot(handed_over)
        return self._slot

    def close(self) -> None:
        if self._slot is not None:
            self._slot.close()
            self._slot = None

    def _progress(self) -> float | None:
        """It keeps changing for as long as the latest save is at work."""
        return cpu_time_of(self._thread_id) if time.monotonic() < self._deadline else None

    def _send_progress(self, descriptor: int, is_done: threading.Event) -> None:
        sleep, progress = unpatched("time", "sleep"), self._progress()
        with suppress(OSError), open(descriptor, "wb", buffering=0) as connection:
            while not is_done.is_set():
                if progress != (progress := self._progress()):
                    connection.write(b" ")
                sleep(PROGRESS_EVERY)
