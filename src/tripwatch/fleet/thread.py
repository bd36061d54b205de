"""The thread that talks to Redis for one store. Other threads only wake it."""

import math
import os
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict

from tripwatch._threads import start_thread
from tripwatch.breaker.sharing import SharedCircuit
from tripwatch.control.agent import is_worker
from tripwatch.core.backoff import jitter_source
from tripwatch.fleet.cache import RecordCache
from tripwatch.fleet.client import FleetClient, Reply
from tripwatch.fleet.health import log_connection
from tripwatch.fleet.heartbeat import HeartbeatDiff
from tripwatch.fleet.hosts import new_process_id
from tripwatch.fleet.link import CircuitSync
from tripwatch.fleet.quorum import Quorum
from tripwatch.fleet.records import Report, Update
from tripwatch.fleet.subscriber import Subscriber
from tripwatch.telemetry.fields import error_type_of

HEARTBEAT = 1.0
HEARTBEAT_GAP = 0.1
"""The least time between heartbeats, however fast breakers are made."""
CATCH_UP = 0.1
"""How long to wait for changes to come through the channel, before fetching every record."""
VOTE_DELAY = 3.0
"""After Redis is back, votes wait this long for the healthy hosts to be counted again."""

Members = list[tuple[CircuitSync, SharedCircuit]]


class StoreThread:
    def __init__(self, client: FleetClient, host: str, container: str, quorum: Quorum) -> None:
        self._client, self._place, self._quorum = client, (host, container), quorum
        # A plain dict, because a copy of it is atomic while other threads make breakers.
        self._syncs: dict[Callable[[], SharedCircuit | None], CircuitSync] = {}
        self._cache = RecordCache(host)
        self.is_stopped = False
        self.start()

    def start(self) -> None:
        """Also called in a forked child, which joins as a new process with its parent's view."""
        self.process_id = new_process_id(*self._place)
        self.is_connected = self._has_logged_loss = False
        self.has_tried_once, self.has_ended = threading.Event(), threading.Event()
        # The class is looked up now, since gevent may have replaced it after this was imported.
        self._inbox: queue.SimpleQueue[Update | None] = queue.SimpleQueue()
        self._subscriber: Subscriber | None = None
        self._diff: HeartbeatDiff | None = None
        self._wants_heartbeat = False
        self._last_heartbeat = self._next_heartbeat = self._votes_from = -math.inf
        for link in self._syncs.copy().values():
            link.reset()
        start_thread(self._run, os.getpid())

    # These run on other threads, perhaps inside the garbage collector, so they take no lock.

    def attach(self, circuit: SharedCircuit) -> CircuitSync:
        link = CircuitSync(circuit.name)
        link.follow(circuit, self._cache[circuit.name], self.process_id)
        self._syncs[circuit.weak()] = link
        if not self._wants_heartbeat:
            self._wants_heartbeat = True
            self.mark_dirty(link)
        return link

    def mark_dirty(self, link: CircuitSync) -> None:
        link.is_dirty = True
        if self._inbox.empty():
            self._inbox.put(None)

    def stop(self) -> None:
        self.is_stopped = True
        self._inbox.put(None)

    # The rest runs on the store's thread.

    def _run(self, pid: int) -> None:
        while not self.is_stopped:
            if os.getpid() != pid:  # Under gevent, a forked child inherits this thread.
                return
            self._read_inbox(until=self._work())
        was_connected = self.is_connected
        self._stop_sharing()
        self._follow()
        if was_connected:
            with suppress(Exception):
                self._client.ask(process=self.process_id, leaving=True)
        self._client.disconnect()
        self.has_ended.set()

    def _members(self) -> Members:
        members = []
        for reference, link in self._syncs.copy().items():
            if circuit := reference():
                members.append((link, circuit))
            else:
                del self._syncs[reference]
        return members

    def _work(self) -> float:
        """Do what is due, and return the time at which more will be."""
        reports = self._follow()
        if reports or time.monotonic() >= self._heartbeat_due():
            self._exchange(reports)
            self.has_tried_once.set()
            return -math.inf
        return min(
            [self._heartbeat_due(), *(link.check_at for link in self._syncs.copy().values())]
        )

    def _heartbeat_due(self) -> float:
        is_early = (self._wants_heartbeat or self._cache.is_stale) and self.is_connected
        return self._last_heartbeat + HEARTBEAT_GAP if is_early else self._next_heartbeat

    def _follow(self) -> list[tuple[CircuitSync, Report]]:
        now, reports = time.monotonic(), []
        for reference, link in self._syncs.copy().items():
            if not (link.is_dirty or link.unsent or link.check_at <= now):
                continue
            link.is_dirty, link.check_at = False, math.inf
            if (circuit := reference()) is None:
                continue
            try:
                link.follow(circuit, self._cache[link.name], self.process_id)
                if self.is_connected:
                    report = link.report(circuit, now, may_vote=now >= self._votes_from)
                    reports += [(link, report)] if report else []
            # Listeners run here, and one that calls sys.exit must not end the sharing.
            except BaseException as fault:
                circuit.emitter.fault("the store", fault)
        return reports

    def _read_inbox(self, until: float) -> None:
        names = set()
        with suppress(queue.Empty):
            update = self._inbox.get(timeout=max(0.0, until - time.monotonic()))
            while True:
                if update is not None:
                    names.add(update.name)
                    self._cache.update(update)
                update = self._inbox.get_nowait()
        if names:
            for link in self._syncs.copy().values():
                if link.name in names:
                    link.is_dirty = True

    def _exchange(self, reports: list[tuple[CircuitSync, Report]]) -> None:
        self._wants_heartbeat = False
        members, error_type = self._members(), None
        try:
            if self._subscriber is None or not self._subscriber.is_listening:
                self._subscriber = Subscriber(self._client, self._inbox.put)
            reply = self._ask(members, [report for _, report in reports])
            self._catch_up(reply)
        except Exception as error:
            error_type = error_type_of(error)
            self._stop_sharing()
            self._client.disconnect()
        else:
            if reply.is_forgotten:
                self._diff, self._wants_heartbeat = None, True
            else:
                for link, _ in reports:
                    link.unsent, link.is_dirty = None, True
            if reply.is_forgotten or (self.has_tried_once.is_set() and not self.is_connected):
                self._votes_from = time.monotonic() + VOTE_DELAY
            self.is_connected = True
        self._last_heartbeat = time.monotonic()
        self._next_heartbeat = self._last_heartbeat + HEARTBEAT * jitter_source.uniform(0.9, 1.1)
        self._cache.drop_expired(self._last_heartbeat)
        if members and self._has_logged_loss == self.is_connected:
            self._has_logged_loss = not self.is_connected
            log_connection([circuit for _, circuit in members], self._client.address, error_type)

    def _ask(self, members: Members, reports: list[Report]) -> Reply:
        now = time.monotonic()
        is_introduction = self._diff is None
        self._diff = self._diff or HeartbeatDiff()
        differences = self._diff.differences(members if is_worker() else [], now)
        offers = (
            link.ask_for_turn(circuit, self._cache[link.name], self.process_id, now)
            for link, circuit in members
            if link.outage
        )
        return self._client.ask(
            process=self.process_id,
            introduction=is_introduction,
            revision=not self._cache.is_stale and self._cache.revision,
            quorum=asdict(self._quorum),
            reports=[*self._cache.lost_overrides(now), *reports, *filter(None, offers)],
            **differences,
        )

    def _catch_up(self, reply: Reply) -> None:
        """Links must not act on a view that is older than their own reports."""
        deadline = time.monotonic() + CATCH_UP
        while reply.records is None and self._cache.revision < reply.revision:
            if self._cache.is_stale or time.monotonic() >= deadline:
                reply = self._client.ask()
            else:
                self._read_inbox(until=deadline)
        if reply.records is not None:
            self._cache.replace(reply.revision, reply.records)
            self._mark_all_dirty()

    def _stop_sharing(self) -> None:
        self.is_connected = False
        if self._subscriber is not None:
            self._subscriber.is_listening = False
        self._diff = None
        self._cache.forget_outages()
        self._mark_all_dirty()

    def _mark_all_dirty(self) -> None:
        for link in self._syncs.copy().values():
            link.is_dirty = True
