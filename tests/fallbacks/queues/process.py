"""A producer or a replayer, as a process of its own that a test can kill.

It prints each receipt that it gets, and the id of each call that it has run.
"""

import itertools
import os
import signal
import sys
import time

from tripwatch import CircuitBreaker, fallback
from tripwatch.fallbacks import Defer, QueueError, RabbitMQQueue, SQLiteQueue, deferred_id

role, address, name, count = sys.argv[1:]
kind = RabbitMQQueue if address.startswith("amqp:") else SQLiteQueue
queue = kind(address, name=name, max_failures=3)
breaker, runs = CircuitBreaker("mail"), itertools.count(1)


def say(line):
    os.write(1, f"{line}\n".encode())


@fallback(Defer(queue, name="mail"))
@breaker
def send(letter):
    if role == "hang" and next(runs) > int(count):
        time.sleep(100)
    if letter == "fatal":
        say("dying")
        os.kill(os.getpid(), signal.SIGKILL)
    say(deferred_id())


if role == "produce":
    breaker.force_open()
    for letter in range(int(count)):
        try:
            say(send(letter).id)
        except QueueError:
            say("error")
            break
else:
    with queue.worker(rate=None, interval=0.02):
        sys.stdin.read()
