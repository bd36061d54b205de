"""One process of a fleet, for tests and benchmarks: it calls a dependency at a steady rate.

`Member` is the parent's handle. The two speak JSON lines over the child's stdin and stdout.
"""

import json
import logging
import math
import os
import random
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path


class Member:
    def __init__(
        self, url, host, names=("api",), rate=50, namespace="default", source=None, **options
    ):
        """`source` is a folder with another release of tripwatch, to run in place of this one."""
        setup = json.dumps([url, host, list(names), rate, namespace, options])
        self._process = subprocess.Popen(
            [sys.executable, "-m", "tests.fleet.member", setup],
            cwd=Path(__file__).parents[2],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | ({"PYTHONPATH": str(source)} if source else {}),
        )

    def ask(self, command, *arguments):
        print(json.dumps([command, *arguments]), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def kill(self):
        self._process.kill()
        self._process.wait()
        self._process.stdout.close()
        with suppress(BrokenPipeError):
            self._process.stdin.close()


@contextmanager
def members(url, hosts, **options):
    """One process for each item of `hosts`, all calling by the time that this returns."""
    with ExitStack() as stack:
        started = []
        for host in hosts:
            started.append(Member(url, host, **options))
            stack.callback(started[-1].kill)
        for member in started:
            member.ask("calls")
        yield started


class Service:
    """The child. Times are `time.monotonic`'s, which the processes of one machine share."""

    def __init__(self, url, host, names, rate, namespace, options):
        from tripwatch.fleet import RedisStore

        # The only wall clock that differs from the others' is this process's.
        skew, wall_clock = options.pop("skew", 0), time.time
        time.time = lambda: wall_clock() + skew
        self.store = url and RedisStore(url, namespace, host=host, join_timeout=20)
        self.breakers, self.outages, self.log, self.wasted, self.surprises = [], {}, [], [], []
        self._options = options | {"store": self.store, "on_state_change": self._note}
        self.add(names, rate)

    def add(self, names, rate):
        from tripwatch import CircuitBreaker

        breakers = [CircuitBreaker(name, **self._options) for name in names]
        self.breakers += breakers
        threading.Thread(target=self._call_for_ever, args=(breakers, rate), daemon=True).start()

    def _note(self, change):
        self.log.append([time.monotonic(), change.name, change.new, change.source, change.reason])

    def _dependency(self, name):
        start, end = self.outages.get(name, (0, 0))
        if start <= (now := time.monotonic()) < end:
            self.wasted.append([now, name])
            raise ConnectionRefusedError

    def _call_for_ever(self, breakers, rate):
        from tripwatch import CircuitOpenError

        while True:
            time.sleep(random.uniform(0.5, 1.5) / rate)
            for breaker in breakers:
                try:
                    breaker.call(self._dependency, breaker.name)
                except (ConnectionRefusedError, CircuitOpenError):
                    pass
                except Exception as surprise:
                    self.surprises.append(repr(surprise))

    def break_down(self, name="api", start=0, end=math.inf):
        self.outages[name] = start, end

    def recover(self):
        self.outages.clear()

    def state(self):
        return self.breakers[0].state

    def calls(self):
        return sum(sum(each.snapshot().calls.values()) for each in self.breakers)

    def source(self):
        return sys.modules["tripwatch"].__file__

    def read(self, what):
        return list(getattr(self, what))


if __name__ == "__main__":
    logging.getLogger("tripwatch").setLevel(logging.ERROR)
    service = Service(*json.loads(sys.argv[1]))
    for line in sys.stdin:
        command, *arguments = json.loads(line)
        print(json.dumps(getattr(service, command)(*arguments)), flush=True)
