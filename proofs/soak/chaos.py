"""Everything that the breakers rely on, and the ways in which each of them fails."""

import collections
import random
import socketserver
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial

from tests.grafana.receiver import receiving
from tests.http.server import Server
from tests.redis_server import RedisServer
from tests.support import free_port


class World(ExitStack):
    def __enter__(self):
        self.health, self.faults = "HEALTHY", collections.Counter()
        self.target = f"127.0.0.1:{free_port()}"
        self.redis = self.enter_context(RedisServer())
        self.collector = self.enter_context(receiving())
        self.collector.posts = collections.deque(maxlen=1)
        self.collector.handle_error = lambda *_: None
        self.website = self.enter_context(Server())
        self.website.answer, self.website.peers = self._answer, collections.deque(maxlen=1)
        self._quota_used_until = 0.0
        self._start_server()
        self.callback(self._kill_server)
        return self

    def delay(self):
        """How long the dependency in this process takes for a call, unless it raises."""
        now = time.monotonic()
        if self.health == "OVERLOADED":
            if now < self._quota_used_until:
                raise ConnectionError
            self._quota_used_until = now + 0.005
        if self.health == "FAILING" or (self.health == "FLAKY" and random.random() < 0.3):
            raise ConnectionError
        return {"SLOW": 0.3, "HUNG": 3}.get(self.health, 0.001)

    def _answer(self, handler):
        try:
            time.sleep(self.delay())
        except ConnectionError:
            return handler.reply(503)
        return handler.reply()

    def _start_server(self):
        command = [sys.executable, "-m", "proofs.soak.server", self.target]
        self._server = subprocess.Popen(command, stdin=subprocess.PIPE, text=True)

    def _kill_server(self):
        self._server.kill()
        self._server.communicate()

    def _set_health(self, health):
        self.health = health
        print("SLOW" if health == "HUNG" else health, file=self._server.stdin, flush=True)

    def _set_collector(self, handler):
        self.collector.RequestHandlerClass = handler

    def faults_by_part(self):
        """For each part: the name of a fault, what causes it and what cures it."""
        redis, answering = self.redis, self.collector.answering
        handler, hanging_up = self.collector.RequestHandlerClass, socketserver.BaseRequestHandler
        return {
            "dependency": [
                *(
                    (words, partial(self._set_health, health), partial(self._set_health, "HEALTHY"))
                    for words, health in (
                        ("fails", "FAILING"),
                        ("is slow", "SLOW"),
                        ("hangs", "HUNG"),
                        ("half works", "FLAKY"),
                        ("is overloaded", "OVERLOADED"),
                    )
                ),
                ("is killed", self._kill_server, self._start_server),
            ],
            "collector": [
                ("hangs", answering.clear, answering.set),
                (
                    "hangs up",
                    lambda: self._set_collector(hanging_up),
                    lambda: self._set_collector(handler),
                ),
            ],
            "Redis": [
                ("is killed", redis.kill, redis.restart),
                ("is paused", redis.pause, redis.resume),
                ("is emptied", redis.empty, redis.empty),
                ("holds garbage", redis.fill_with_garbage, redis.fill_with_garbage),
            ],
        }

    def break_at_random(self, part, faults, rng, stopping):
        while not stopping.wait(rng.uniform(1, 6)):
            name, cause, cure = rng.choice(faults)
            cause()
            self.faults[f"{part} {name}"] += 1
            stopping.wait(rng.uniform(0.2, 4))
            cure()
