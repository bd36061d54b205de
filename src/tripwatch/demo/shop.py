"""The application: three ways to call Inventory, each behind its own breaker."""

import random
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import grpc
from opentelemetry import trace

from tripwatch.breaker.circuit import CircuitBreaker
from tripwatch.breaker.errors import RejectedError
from tripwatch.demo.inventory_pb2 import Item
from tripwatch.demo.service import InventoryStub
from tripwatch.fallbacks import LastGood, fallback
from tripwatch.grpc import interceptors

CIRCUITS = {"stock": "gRPC call", "feed": "gRPC stream", "prices": "function + cache"}
SKUS = ("tea", "coffee", "cocoa")
CUSTOMERS = {"GET /stock": 13, "GET /feed": 11, "GET /price": 12}
SECONDS_BETWEEN_VISITS = 0.5

Page = Callable[[str], object]


class PriceUnavailable(Exception):
    pass


def pages(channel: grpc.Channel, time_scale: float) -> dict[str, Page]:
    stock, feed, prices = (
        # A fixed wait, and longer than the default, so that the eye can follow the probes.
        # The clock is sped up along with the script.
        CircuitBreaker(
            name, slow_after=0.4, open_for=1.2, clock=lambda: time.monotonic() / time_scale
        )
        for name in CIRCUITS
    )
    unguarded = InventoryStub(channel)
    for_stock = InventoryStub(grpc.intercept_channel(channel, *interceptors(stock)))
    for_feed = InventoryStub(grpc.intercept_channel(channel, *interceptors(feed)))

    @fallback(LastGood(max_age=3600, shared=True))
    @prices
    def price(sku: str) -> object:
        try:
            return unguarded.GetPrice(Item(sku=sku), timeout=5).cents
        except grpc.RpcError as error:
            raise PriceUnavailable(sku) from error

    return {
        "GET /stock": lambda sku: for_stock.GetStock(Item(sku=sku), timeout=5),
        "GET /feed": lambda sku: list(for_feed.WatchStock(Item(sku=sku), timeout=5)),
        "GET /price": price,
    }


@contextmanager
def shopping(address: str, time_scale: float) -> Iterator[None]:
    """Customers visit every page for as long as the block lasts."""
    closing = threading.Event()
    tracer = trace.get_tracer(__name__)
    period = SECONDS_BETWEEN_VISITS * time_scale

    def customer(route: str, page: Page, turn: float) -> None:
        while not closing.wait((turn * period - time.monotonic()) % period):
            with (
                suppress(grpc.RpcError, RejectedError, PriceUnavailable),
                tracer.start_as_current_span(route, record_exception=False),
            ):
                page(random.choice(SKUS))

    with (
        grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel,
        ThreadPoolExecutor(sum(CUSTOMERS.values())) as threads,
    ):
        site = pages(channel, time_scale)
        try:
            customers = [
                threads.submit(customer, route, site[route], number / crowd)
                for route, crowd in CUSTOMERS.items()
                for number in range(crowd)
            ]
            yield
        finally:
            closing.set()
    for each in customers:
        each.result()
