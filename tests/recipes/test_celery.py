"""A task on a real Celery worker, in its own process because a worker changes global state."""

from pathlib import Path

from tests.support import run_python

PROGRAM = """
import celery, httpx, time
from datetime import datetime
from celery.signals import before_task_publish
from celery.contrib.testing.worker import start_worker
from tests.http.server import Server
from tests.recipes.conftest import load_recipes
from tests.support import counts, eventually
from tripwatch import CircuitBreaker, CircuitOpenError
from tripwatch.http.httpx import guard_client

app = celery.Celery(broker="memory://", backend="cache+memory://")
app.conf.broker_transport_options = {"polling_interval": 0.01}
recipes, breaker, etas = load_recipes(), CircuitBreaker("mail"), []
send_receipt = recipes["send_receipt"]
send_receipt.default_retry_delay = 0
send_receipt.max_retries = 1

@app.task
def next_step(result):
    return "done"

with Server() as server, start_worker(app, perform_ping_check=False):
    recipes["mail"] = guard_client(httpx.Client(base_url=server.url), breaker)
    statuses = [200, 503]
    def answer(handler):
        handler.rfile.read(int(handler.headers["Content-Length"]))
        handler.reply(statuses.pop())
    server.does(answer)

    breaker.force_open()
    assert isinstance(send_receipt.apply([7]).result, CircuitOpenError)
    before = counts(breaker)["rejected"]
    result = (send_receipt.s(7) | next_step.s()).delay()
    eventually(lambda: counts(breaker)["rejected"] >= before + 2)
    assert result.parent.state == "RETRY" and not server.peers
    breaker.reset()
    # More rejections than `max_retries` have come, and the 503 still gets its retry.
    assert result.get(timeout=30, interval=0.01) == "done"
    assert len(server.peers) == 2

    breaker.force_open(3600)
    before_task_publish.connect(lambda headers, **_: etas.append(headers["eta"]), weak=False)
    send_receipt.delay(8)
    eta = datetime.fromisoformat(eventually(lambda: etas[1:])[0])
    assert eta.timestamp() < time.time() + 60
"""


def test_a_task_waits_for_the_circuit_and_keeps_its_retries():
    run_python(PROGRAM, cwd=Path(__file__).parents[2])
