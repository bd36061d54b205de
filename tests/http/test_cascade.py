"""A calls B, and B hangs. Does the endpoint of A that never calls B still answer?"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest

from tests.http.server import Handler, Server
from tests.support import counts, eventually
from tripwatch import CircuitBreaker, ConsecutiveFailures
from tripwatch.http.httpx import BreakerTransport

WORKERS, CUSTOMERS = 4, 20


class ServiceA(Server):
    """Has a fixed number of workers, as gunicorn or a servlet container has."""

    def __init__(self, to_b, url_of_b):
        super().__init__()
        self.workers, self.accepted = ThreadPoolExecutor(WORKERS), 0
        self.to_b, self.url_of_b, self.answer = to_b, url_of_b, self.route

    def process_request(self, *request):
        self.workers.submit(self.process_request_thread, *request)
        self.accepted += 1

    def route(self, handler):
        status = 200
        if handler.path == "/orders":
            try:
                self.to_b.get(self.url_of_b, timeout=None)
            except httpx.TransportError:
                status = 503
        handler.reply(status, headers={"Connection": "close"})


@contextmanager
def a_under_load(b, transport):
    """Gives a client of A, once every customer's request for orders has reached it."""
    b.does(Handler.hang, Handler.reply)
    with (
        httpx.Client(transport=transport) as to_b,
        ServiceA(to_b, b.url) as a,
        a.workers,
        httpx.Client(base_url=a.url, timeout=30, trust_env=False) as to_a,
        ThreadPoolExecutor(CUSTOMERS) as customers,
    ):
        try:
            orders = [customers.submit(to_a.get, "/orders") for _ in range(CUSTOMERS)]
            eventually(lambda: a.accepted == CUSTOMERS)
            yield to_a, orders
        finally:
            b.released.set()


def test_unguarded_the_workers_run_out_and_the_other_endpoint_stops(server):
    with a_under_load(server, httpx.HTTPTransport()) as (a, orders):
        eventually(lambda: len(server.peers) == WORKERS)
        with pytest.raises(httpx.ReadTimeout):
            a.get("/about", timeout=1)
        assert not any(order.done() for order in orders)


def test_with_a_limit_some_workers_stay_free(server):
    breaker = CircuitBreaker("b", max_concurrent=2)
    with a_under_load(server, BreakerTransport(breaker)) as (a, _):
        assert a.get("/about").status_code == 200
        eventually(lambda: counts(breaker) == {"rejected": CUSTOMERS - 2})
        eventually(lambda: len(server.peers) == 2)


def test_with_a_timeout_the_circuit_opens_and_all_workers_come_back(server):
    breaker = CircuitBreaker("b", timeout=0.2, trip=ConsecutiveFailures(3), open_for=600)
    with a_under_load(server, BreakerTransport(breaker)) as (a, orders):
        assert a.get("/about").status_code == 200
        assert {order.result().status_code for order in orders} == {503}
        assert breaker.state == "open"
        assert len(server.peers) < 3 + WORKERS
