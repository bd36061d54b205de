"""No call that got a receipt is lost, whatever is killed."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support import eventually

CALLS = 120


class Process:
    def __init__(self, output, *arguments):
        self._output = output
        command = [sys.executable, Path(__file__).with_name("process.py"), *map(str, arguments)]
        with output.open("wb") as file:
            self.popen = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=file)

    @property
    def ids(self):
        return self._output.read_text().split()

    def reaches(self, count):
        eventually(lambda: len(self.ids) >= count, within=90)
        return self

    def kill(self):
        self.popen.kill()
        self.popen.communicate()


@pytest.fixture
def queue(make_queue):
    return make_queue(clock=time.time)


@pytest.fixture
def start(address, queue, tmp_path):
    started = []

    def start(role, count=0):
        started.append(Process(tmp_path / f"{len(started)}.ids", role, address, queue.name, count))
        return started[-1]

    yield start
    for process in started:
        process.popen.kill()
        process.popen.wait()
        process.popen.stdin.close()


def test_killing_the_producer_loses_nothing(start, queue, mailer):
    producer = start("produce", 100 * CALLS).reaches(CALLS)
    producer.kill()
    queue.replay(rate=None)
    assert mailer.ids[: len(producer.ids)] == producer.ids


def test_killing_the_replayer_loses_nothing(start, queue, mailer):
    receipts = {receipt.id for receipt in mailer.defer(*range(CALLS))}
    ran = set()
    # Once in the middle of a call, and once at no particular moment.
    for role in ("hang", "replay"):
        replayer = start(role, 50).reaches(min(50, CALLS - len(ran)))
        replayer.kill()
        ran.update(replayer.ids)

    def all_ran():
        queue.replay(rate=None)
        return ran | set(mailer.ids) == receipts

    eventually(all_ran)
    assert queue.depth().set_aside == 0


def test_a_call_that_kills_its_process_is_set_aside(start, queue, mailer):
    fatal, good = mailer.defer("fatal", "good")
    for _ in range(3):
        replayer = start("replay")
        assert (replayer.popen.wait(90), replayer.ids) == (-signal.SIGKILL, ["dying"])
    assert start("replay").reaches(1).ids == [good.id]
    (call,) = queue.set_aside()
    assert (call.id, call.reason) == (fatal.id, "failed 3 times, last: its process ended")


def test_two_replayers_and_two_producers_run_each_call_once(start, queue):
    replayers = [start("replay"), start("replay")]
    producers = [start("produce", CALLS // 2), start("produce", CALLS // 2)]
    eventually(lambda: sum(len(each.ids) for each in replayers) >= CALLS, within=90)
    for process in (*producers, *replayers):
        process.popen.communicate()
        assert process.popen.returncode == 0
    ran, receipts = (sorted(a.ids + b.ids) for a, b in (replayers, producers))
    assert (ran, len(set(ran)), queue.depth().waiting) == (receipts, CALLS, 0)


@pytest.mark.timeout(300)
@pytest.mark.parametrize("kind", ["rabbitmq3", "rabbitmq4"])
def test_killing_the_broker_loses_nothing_and_the_worker_carries_on(start, queue, mailer, broker):
    producer = start("produce", 30_000).reaches(300)  # A backlog that outlasts the broker.
    with queue.worker(rate=None, interval=0.05):
        eventually(lambda: len(mailer.ids) >= 30)
        broker.kill()
        try:
            producer.popen.communicate()
            *receipts, last = producer.ids
            assert last == "error"
            assert set(receipts) - set(mailer.ids), "the broker was killed too late"
        finally:
            broker.start()
        eventually(lambda: set(receipts) <= set(mailer.ids), within=90)
