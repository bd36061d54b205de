"""A real redis-server on loopback, which can be killed, paused, restarted and spoiled."""

import random
import signal
import subprocess
import tempfile
from contextlib import suppress

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support import eventually, free_port, require


class RedisServer:
    """`with RedisServer() as server:` runs one at `server.url`. It keeps nothing on disk."""

    def __init__(self, *options, password=None):
        self._program = require("redis-server")
        self._options = [*options, *(["--requirepass", password] if password else [])]
        self._password = password
        self._folder = tempfile.TemporaryDirectory()
        self._process = None

    def __enter__(self):
        # Another test can take a free port before Redis does.
        for _ in range(5):
            self.port = free_port()
            self.url = (
                f"redis://{f':{self._password}@' * bool(self._password)}127.0.0.1:{self.port}"
            )
            self.client = redis.Redis.from_url(
                self.url, socket_timeout=5, retry=Retry(NoBackoff(), 0)
            )
            if self._start():
                return self
        raise RuntimeError("redis-server did not start")

    def __exit__(self, *error):
        self.kill()
        self.client.close()
        self._folder.cleanup()

    def _start(self):
        place = ["--bind", "127.0.0.1", "--port", str(self.port), "--dir", self._folder.name]
        command = [self._program, *place, "--save", "", *self._options]
        self._process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        # Its own word, since whatever answers on the port might be someone else's.
        return any("Ready to accept" in line for line in self._process.stdout)

    def kill(self):
        self._process.kill()
        self._process.wait()
        self._process.stdout.close()
        self.client.connection_pool.disconnect()

    def restart(self):
        """On the same port, and empty unless `SAVE` was called."""
        self.kill()
        eventually(self._start)

    def pause(self):
        """Connections stay open, and nothing is answered."""
        self._process.send_signal(signal.SIGSTOP)

    def resume(self):
        self._process.send_signal(signal.SIGCONT)

    def empty(self):
        self.client.flushall()
        self.client.script_flush()

    def fill_with_garbage(self, seed=0):
        """Spoil every key, by its type or by its contents, and publish junk on every channel."""
        chance = random.Random(seed)
        junk = [b"", b"\xff\x00\xfe", b"null", b"[]", b"1e999", b"nan", b"[" * 5000, b"x" * 70_000]
        junk += [b'{"outage": 1, "order": {"expires": 99999999999999}}', b'{"record": {}}']
        for key in list(self.client.scan_iter()):
            kind = self.client.type(key)
            with suppress(redis.ResponseError), self.client.pipeline() as change:
                if kind == b"hash" and chance.random() < 0.5:
                    fields = [*self.client.hkeys(key), *junk[:4]]
                    change.hset(key, mapping={field: chance.choice(junk) for field in fields})
                elif kind == b"zset" and chance.random() < 0.5:
                    change.zadd(key, {each: chance.uniform(-1e15, 1e15) for each in junk})
                else:
                    change.delete(key)
                    chance.choice([change.set, change.rpush])(key, chance.choice(junk))
                change.execute()
        for channel in self.client.pubsub_channels():
            for each in junk:
                self.client.publish(channel, each)
