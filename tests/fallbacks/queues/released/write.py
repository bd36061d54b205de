"""Wrote `queue.db` and `rabbitmq.json` with the first release's code. Do not write them again.

git archive a3b9b30 src | tar -x -C OLD
PYTHONPATH=OLD/src python write.py AMQP_URL
"""

import json
import sys
from pathlib import Path

import pika

from tripwatch import CircuitBreaker, fallback
from tripwatch.fallbacks import Defer, RabbitMQQueue, SQLiteQueue

HERE = Path(__file__).parent
NOW = 1_800_000_000.0


def fill(queue):
    """Leaves one call that is set aside, one that rests after a failure, and two that are new."""
    breaker = CircuitBreaker("shop")

    @fallback(Defer(queue, name="shop.send"))
    @breaker
    def send(*args, **kwargs):
        raise ConnectionError

    def defer(*args, **kwargs):
        breaker.force_open(), send(*args, **kwargs), breaker.reset()

    defer("set aside"), queue.replay()
    clock[0] += 10
    defer("resting"), queue.replay()
    defer("zoë", [1, 2.5, None], urgent=True), defer("last")
    depth = queue.depth()
    assert (depth.waiting, depth.set_aside) == (3, 1), depth
    queue.close()


options = {"max_failures": 2, "clock": lambda: clock[0]}
clock = [NOW - 10]
fill(SQLiteQueue(HERE / "queue.db", **options))
clock = [NOW - 10]
fill(RabbitMQQueue(sys.argv[1], name="released", **options))

with pika.Connection(pika.URLParameters(sys.argv[1])) as connection:
    channel, bodies = connection.channel(), {"": [], ".set-aside": []}
    for suffix, found in bodies.items():
        while (body := channel.basic_get(f"released{suffix}")[2]) is not None:
            found.append(body.decode())
(HERE / "rabbitmq.json").write_text(json.dumps(bodies, indent=1, ensure_ascii=False) + "\n")
