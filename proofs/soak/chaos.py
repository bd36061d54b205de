"""Everything that the breakers rely on, and the ways in which each of them fails."""

import collections
import socketserver
import subprocess
import sys
from contextlib import ExitStack

from tests.grafana.receiver import receiving
from tests.redis_server import RedisServer
from tests.support import free_port


class World(ExitStack):
    def __enter__(self):
        self.health, self.faults = "WELL", collections.Counter()
        self.target = f"127.0.0.1:{free_port()}"
        self.redis = self.enter_context(RedisServer())
        self.collector = self.enter_context(receiving())
        self.collector.posts = collections.deque(maxlen=1)
        self.collector.handle_error = lambda *_: None
        self._start_server()
        self.callback(self._kill_server)
        return self

    def _start_server(self):
        command = [sys.executable, "-m", "proofs.soak.server", self.target]
        self._server = subprocess.Popen(command, stdin=subprocess.PIPE, text=True)

    def _kill_server(self):
        self._server.kill()
        self._server.communicate()

    def _set_health(self, health):
        self.health = health
        print(health, file=self._server.stdin, flush=True)

    def _set_collector(self, handler):
        self.collector.RequestHandlerClass = handler

    def ailments(self):
        """For each part: the name of a fault, what causes it and what cures it."""
        redis, answering = self.redis, self.collector.answering
        handler, hanging_up = self.collector.RequestHandlerClass, socketserver.BaseRequestHandler
        return {
            "dependency": [
                ("fails", lambda: self._set_health("FAILING"), lambda: self._set_health("WELL")),
                ("hangs", lambda: self._set_health("SLOW"), lambda: self._set_health("WELL")),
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

    def torment(self, part, ailments, rng, stopping):
        while not stopping.wait(rng.uniform(1, 6)):
            name, cause, cure = rng.choice(ailments)
            cause()
            self.faults[f"{part} {name}"] += 1
            stopping.wait(rng.uniform(0.2, 4))
            cure()
