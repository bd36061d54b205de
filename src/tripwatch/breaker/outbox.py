"""State changes are posted under the lock, and delivered in order outside it."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context, copy_context
from functools import partial

from opentelemetry.context import get_current

from tripwatch._gc import is_finalising
from tripwatch.core.phases import Transition
from tripwatch.core.states import StateChange
from tripwatch.core.totals import Totals
from tripwatch.telemetry.faults import FaultLog
from tripwatch.telemetry.reporter import Reporter


class _Patience:
    """Collections wait for listeners a tenth of the time at most, however many breakers ask."""

    MOST = 0.5

    def __init__(self) -> None:
        self._left, self._since = self.MOST, time.monotonic()

    def wait_for(self, courier: threading.Thread) -> None:
        began = time.monotonic()
        left = min(self.MOST, self._left + (began - self._since) / 10)
        courier.join(left)
        self._since = time.monotonic()
        self._left = max(0.0, left - (self._since - began))


_patience = _Patience()


class Outbox:
    __slots__ = (
        "_delivering",
        "faults",
        "listener",
        "pending",
        "reporter",
        "subscribers",
        "totals",
    )

    def __init__(self, totals: Totals, reporter: Reporter | None, faults: FaultLog) -> None:
        self.totals, self.reporter, self.faults = totals, reporter, faults
        self.listener: Callable[[StateChange], object] | None = None
        self.subscribers: tuple[Callable[[Transition], object], ...] = ()
        """A store's ears. They hear each change after its span has started."""
        self.after_fork()

    def after_fork(self) -> None:
        # A list, since an empty deque is a fifth of a breaker's size.
        self.pending: list[Callable[[], None]] = []
        self._delivering = threading.Lock()

    def post(self, change: Transition) -> None:
        event = change.event
        if event.old is not event.new:
            self.totals.count_transition((event.old, event.new, event.mode))
        if event.is_trip:
            self.totals.last_opened = time.time()
        # Another thread may deliver it, with a span and a log context of its own.
        change.trace_context = get_current()
        self.postpone(self._report, change)

    def post_fault(self, fault: Exception) -> None:
        self.postpone(self.faults, "the trip rule's predicate", fault)

    def postpone(self, report: Callable[..., None], *arguments: object) -> None:
        # The collector runs amid some other request, whose log context is not ours.
        context = Context() if is_finalising() else copy_context()
        self.pending.append(partial(context.run, report, *arguments))

    def deliver_from_collection(self) -> None:
        """The SDK holds its lock, which a listener that flushes metrics would wait on for ever."""
        if self.listener is None:
            self.deliver()
        elif self.pending:
            with suppress(RuntimeError):  # No thread can start while the interpreter exits.
                courier = threading.Thread(target=self.deliver, name="tripwatch", daemon=True)
                courier.start()
                _patience.wait_for(courier)

    def deliver(self) -> None:
        if self.pending and is_finalising():
            return  # Left for the breaker's next use.
        # Whoever is delivering takes our changes too, so a listener may use the breaker.
        while self.pending and self._delivering.acquire(blocking=False):
            delivering = self._delivering
            try:
                while self.pending:
                    self.pending.pop(0)()
            finally:
                delivering.release()

    def _report(self, change: Transition) -> None:
        if self.reporter is not None:
            self.reporter.changed(change)
        # The trip outlives the call that caused it.
        change.cause = change.trace_context = None
        for subscriber in self.subscribers:
            self._tell("the store", subscriber, change)
        if self.listener is not None and change.event.old is not change.event.new:
            self._tell("on_state_change", self.listener, change.event)

    def _tell(self, culprit: str, listener: Callable[..., object], news: object) -> None:
        try:
            listener(news)
        except Exception as fault:
            self.faults(culprit, fault)
