"""The thread that speaks to Redis for one store. Other threads only wake it."""

import math
import os
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from queue import Empty, SimpleQueue

from tripwatch.breaker.sharing import SharedCircuit
from tripwatch.core.backoff import jitter_source
from tripwatch.fleet.health import Health
from tripwatch.fleet.link import Link
from tripwatch.fleet.listener import Listener
from tripwatch.fleet.quorum import Quorum
from tripwatch.fleet.records import Report, Update
from tripwatch.fleet.roll import Roll
from tripwatch.fleet.server import Reply, Server
from tripwatch.fleet.view import NOTHING, View

HEARTBEAT = 1.0
SOON = 0.1
"""The least time between heartbeats, however fast breakers are made."""
CATCH_UP = 0.1
"""How long to wait for changes to come through the channel, before fetching every record."""
SETTLING = 3.0
"""After Redis is back, votes wait this long for the healthy hosts to be counted again."""

Members = list[tuple[Link, SharedCircuit]]


class Worker:
    def __init__(self, server: Server, host: str, quorum: Quorum) -> None:
        self._server, self._host, self._quorum = server, host, quorum
        # A plain dict, because a copy of it is atomic while other threads make breakers.
        self._links: dict[Callable[[], SharedCircuit | None], Link] = {}
        self._view = View(host)
        self.is_stopped = False
        self.start()

    def start(self) -> None:
        """Also in a forked child, which is a new member that knows what its parent knew."""
        self.me = f"{self._host}/{os.getpid()}-{secrets.token_hex(3)}"
        self.health = Health(self._server.address)
        self.has_tried = threading.Event()
        self._inbox: SimpleQueue[Update | None] = SimpleQueue()
        self._listener: Listener | None = None
        self._roll: Roll | None = None
        self._wants_beat = False
        self._last_beat = self._next_beat = self._votes_from = -math.inf
        for link in self._links.copy().values():
            link.start_afresh()
        self._thread = threading.Thread(target=self._run, name="tripwatch-store", daemon=True)
        self._thread.start()

    # On other threads, where the collector may have interrupted anything: so no lock is taken.

    def attach(self, circuit: SharedCircuit) -> Link:
        link = Link(circuit.name)
        link.follow(circuit, self._view.records.get(circuit.name, NOTHING), self.me)
        self._links[circuit.weak()] = link
        if not self._wants_beat:
            self._wants_beat = True
            self.stir(link)
        return link

    def stir(self, link: Link) -> None:
        link.is_stirred = True
        if self._inbox.empty():
            self._inbox.put(None)

    def stop(self) -> None:
        self.is_stopped = True
        self._inbox.put(None)

    def wait_for_end(self, timeout: float) -> None:
        if self._thread is not threading.current_thread():
            self._thread.join(timeout)

    # On its own thread

    def _run(self) -> None:
        while not self.is_stopped:
            self._read_inbox(until=self._work())
        was_connected = self.health.is_connected
        self._go_local()
        self._follow(self._members())
        if was_connected:
            with suppress(Exception):
                self._server.ask(process=self.me, leaving=True)
        self._server.disconnect()

    def _members(self) -> Members:
        members = []
        for reference, link in self._links.copy().items():
            if circuit := reference():
                members.append((link, circuit))
            else:
                del self._links[reference]
        return members

    def _work(self) -> float:
        """Do what is due, and say when there will be more."""
        members = self._members()
        reports = self._follow(members)
        if reports or time.monotonic() >= self._beat_at():
            self._exchange(reports)
            self.health.tell([circuit for _, circuit in members])
            self.has_tried.set()
            return -math.inf
        return min([self._beat_at(), *(link.look_at for link, _ in members)])

    def _beat_at(self) -> float:
        is_early = (self._wants_beat or self._view.needs_replacing) and self.health.is_connected
        return self._last_beat + SOON if is_early else self._next_beat

    def _follow(self, members: Members) -> list[tuple[Link, Report]]:
        now, reports = time.monotonic(), []
        for link, circuit in members:
            if not (link.is_stirred or link.unsent or link.look_at <= now):
                continue
            link.is_stirred, link.look_at = False, math.inf
            try:
                link.follow(circuit, self._view.records.get(link.name, NOTHING), self.me)
                if self.health.is_connected:
                    report = link.report(circuit, now, may_vote=now >= self._votes_from)
                    reports += [(link, report)] if report else []
            # Listeners run here, and one that calls sys.exit must not end the sharing.
            except BaseException as fault:
                circuit.emitter.fault("the store", fault)
        return reports

    def _read_inbox(self, until: float) -> None:
        names = set()
        with suppress(Empty):
            update = self._inbox.get(timeout=max(0.0, until - time.monotonic()))
            while True:
                if update is not None:
                    names.add(update.name)
                    self._view.update(update)
                update = self._inbox.get_nowait()
        if names:
            for link in self._links.copy().values():
                if link.name in names:
                    link.is_stirred = True

    def _exchange(self, reports: list[tuple[Link, Report]]) -> None:
        self._wants_beat = False
        try:
            if self._listener is None or not self._listener.is_listening:
                self._listener = Listener(self._server, self._inbox.put)
            reply = self._ask([report for _, report in reports])
            self._catch_up(reply)
        except Exception as error:
            self.health.lost(error)
            self._go_local()
            self._server.disconnect()
        else:
            if reply.is_stranger:
                self._roll, self._wants_beat = None, True
            if reply.is_stranger or (self.has_tried.is_set() and not self.health.is_connected):
                self._votes_from = time.monotonic() + SETTLING
            self.health.found()
            for link, _ in () if reply.is_stranger else reports:
                link.unsent, link.is_stirred = None, True
        self._last_beat = time.monotonic()
        self._next_beat = self._last_beat + HEARTBEAT * jitter_source.uniform(0.9, 1.1)
        self._view.drop_expired(self._last_beat)

    def _ask(self, reports: list[Report]) -> Reply:
        now, members = time.monotonic(), self._members()
        is_introduction = self._roll is None
        self._roll = self._roll or Roll()
        differences = self._roll.differences(members, now)
        offers = (
            link.volunteer(circuit, self._view.records.get(link.name, NOTHING), self.me, now)
            for link, circuit in members
        )
        return self._server.ask(
            process=self.me,
            introduction=is_introduction,
            revision=not self._view.needs_replacing and self._view.revision,
            quorum=asdict(self._quorum),
            reports=[*self._view.lost_orders(now), *reports, *filter(None, offers)],
            **differences,
        )

    def _catch_up(self, reply: Reply) -> None:
        """Links must not act on a view that is older than their own reports."""
        deadline = time.monotonic() + CATCH_UP
        while reply.records is None and self._view.revision < reply.revision:
            if self._view.needs_replacing or time.monotonic() >= deadline:
                reply = self._server.ask()
            else:
                self._read_inbox(until=deadline)
        if reply.records is not None:
            self._view.replace(reply.revision, reply.records)
            self._stir_all()

    def _go_local(self) -> None:
        self.health.is_connected = False
        if self._listener is not None:
            self._listener.is_listening = False
        self._roll = None
        self._view.lose_touch()
        self._stir_all()

    def _stir_all(self) -> None:
        for link in self._links.copy().values():
            link.is_stirred = True
