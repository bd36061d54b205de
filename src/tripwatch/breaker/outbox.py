"""State changes are posted under the breaker's lock, and delivered in order outside it."""

import math
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from tripwatch._gc import own_context, skipped_in_gc
from tripwatch._threads import start_thread
from tripwatch.core.phases import Transition
from tripwatch.core.states import CLOSED, HALF_OPEN, OPEN, Mode, StateChange
from tripwatch.core.totals import Totals
from tripwatch.telemetry.changes import StateChangeSpan
from tripwatch.telemetry.emitter import Emitter

ROUND_LOGGED_EVERY = 60.0


class Outbox:
    __slots__ = (
        "_delivering",
        "_emitter",
        "_quiet_until",
        "_totals",
        "last_incident",
        "listener",
        "pending",
        "subscribers",
    )

    def __init__(self, totals: Totals, emitter: Emitter) -> None:
        self._totals, self._emitter = totals, emitter
        self.listener: Callable[[StateChange], object] | None = None
        self.subscribers: tuple[Callable[[StateChange], object], ...] = ()
        """A store's callbacks. Unlike the listener, they also hear of a change of mode."""
        self.last_incident: StateChangeSpan | None = None
        """The change that began the latest outage or forced state."""
        self._quiet_until = -math.inf
        self.forget_pending()

    def forget_pending(self) -> None:
        # This is a list, since an empty deque is a fifth of a breaker's size.
        self.pending: list[Callable[[], None]] = []
        self._delivering = threading.Lock()

    def post(self, transition: Transition) -> None:
        change, event = StateChangeSpan(self._emitter, transition), transition.event
        if event.old is not event.new:
            self._totals.count_transition((event.old, event.new, event.mode))
        if event.is_trip:
            self._totals.last_opened = change.unix_time
        if change.outage and not (
            self.last_incident and self.last_incident.outage is change.outage
        ):
            self.last_incident = change
            self._emitter.labels.promote()
        self._postpone(self._report, change, self._is_routine(transition))

    def _is_routine(self, transition: Transition) -> bool:
        """Rounds of probing repeat, so only the first and then one a minute are worth a line."""
        event = transition.event
        if CLOSED in (event.old, event.new) or event.mode is Mode.FORCED:
            self._quiet_until = -math.inf
        elif transition.at < self._quiet_until or (
            event.new is HALF_OPEN and self._quiet_until > -math.inf
        ):
            return True
        elif event.new is OPEN:
            self._quiet_until = transition.at + ROUND_LOGGED_EVERY
        return False

    def post_fault(self, fault: Exception) -> None:
        self._postpone(self._emitter.fault, "the trip rule's predicate", fault)

    def _postpone(self, report: Callable[..., None], *arguments: object) -> None:
        # Another thread may deliver it, and that thread has a log context of its own.
        self.pending.append(partial(own_context().run, report, *arguments))

    def deliver_from_collection(self) -> None:
        """The SDK holds its lock, which a listener that flushes metrics would wait on for ever."""
        if self.pending and self.listener is None:
            self.deliver()
        elif self.pending:
            with suppress(RuntimeError):  # No thread can start while the interpreter exits.
                start_thread(self.deliver)

    @skipped_in_gc
    def deliver(self) -> None:
        # Whoever is delivering takes our changes too, so a listener may use the breaker.
        while self.pending and self._delivering.acquire(blocking=False):
            delivering = self._delivering
            try:
                while self.pending:
                    self.pending.pop(0)()
            finally:
                delivering.release()

    def _report(self, change: StateChangeSpan, is_routine: bool) -> None:
        change.report(is_routine)
        if change.is_throttling:
            return
        for subscriber in self.subscribers:
            self._notify("the store", subscriber, change.event)
        if self.listener is not None and change.event.old is not change.event.new:
            self._notify("on_state_change", self.listener, change.event)

    def _notify(
        self, culprit: str, listener: Callable[[StateChange], object], event: StateChange
    ) -> None:
        try:
            listener(event)
        except Exception as fault:
            self._emitter.fault(culprit, fault)
