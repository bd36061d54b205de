import shutil
import tempfile
import uuid
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest

from tests.rabbitmq import RabbitMQ
from tripwatch import fallback
from tripwatch.fallbacks import Defer, RabbitMQQueue, SQLiteQueue, deferred_id
from tripwatch.testing import FakeClock


@pytest.fixture(scope="session")
def storage_folder():
    """In memory if there is room, since waiting for the disk would take most of the time.

    A killed process loses the same writes there as on a disk: those that it has not yet made.
    """
    memory = Path("/dev/shm")
    has_room = memory.is_dir() and shutil.disk_usage(memory).free > 2**31
    with tempfile.TemporaryDirectory(dir=memory if has_room else None) as folder:
        yield Path(folder)


@pytest.fixture
def tmp_path(storage_folder):
    return Path(tempfile.mkdtemp(dir=storage_folder))


@pytest.fixture(scope="session")
def brokers(storage_folder):
    """Starts each version of RabbitMQ when a test first needs it."""
    with ExitStack() as running:
        yield cache(
            lambda kind: running.enter_context(RabbitMQ(storage_folder / kind, int(kind[-1])))
        )


@pytest.fixture(params=["sqlite", "rabbitmq3", "rabbitmq4"])
def kind(request):
    return request.param


@pytest.fixture
def broker(brokers, kind):
    return brokers(kind)


@pytest.fixture
def address(kind, brokers, tmp_path):
    """A path or a URL."""
    return str(tmp_path / "calls.db") if kind == "sqlite" else brokers(kind).url


@pytest.fixture
def wall():
    return FakeClock(1_800_000_000)


@pytest.fixture
def make_queue(address, wall):
    """Every queue that one test makes is the same stored queue."""
    make_kind = RabbitMQQueue if address.startswith("amqp:") else SQLiteQueue
    usual, made = {"name": f"q{uuid.uuid4().hex}", "clock": wall, "timeout": 60}, []

    def make(**options):
        made.append(make_kind(address, **(usual | options)))
        return made[-1]

    yield make
    for queue in made:
        queue.close()


@pytest.fixture
def queue(make_queue):
    return make_queue()


class Mailer:
    """A deferrable function, with a record of its runs. It fails for what is in `refuses`."""

    def __init__(self, queue, breaker, name):
        self.breaker, self.refuses, self.sent, self.ids = breaker, set(), [], []
        self.send = fallback(Defer(queue, name=name))(breaker(self._send))

    def _send(self, letter):
        self.ids.append(deferred_id())
        if letter in self.refuses:
            raise ConnectionError("secret")
        self.sent.append(letter)

    def defer(self, *letters):
        self.breaker.force_open()
        receipts = [self.send(letter) for letter in letters]
        self.breaker.reset()
        return receipts


@pytest.fixture
def make_mailer(make_breaker):
    return lambda queue, name="mail", **options: Mailer(queue, make_breaker(name, **options), name)


@pytest.fixture
def mailer(make_mailer, queue):
    return make_mailer(queue)
