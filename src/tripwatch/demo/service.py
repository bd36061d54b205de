"""The Inventory service, on loopback, as well or unwell as it is told to be."""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc

from tripwatch.demo import inventory_pb2_grpc
from tripwatch.demo.inventory_pb2 import Item, Price, Stock
from tripwatch.demo.script import Health

USUAL_ANSWER, SLOW_ANSWER = 0.005, 0.9
# When overloaded, each method serves this many calls a second, and can save up two.
QUOTA, SAVED = 6, 2


class Inventory(inventory_pb2_grpc.InventoryServicer):
    def __init__(self, time_scale: float) -> None:
        self.health = Health.WELL
        self._time_scale = time_scale
        self._stopping = threading.Event()
        self._lock = threading.Lock()
        self._calls: Counter[str] = Counter()
        self._quota_used_until: dict[str, float] = {}

    def GetStock(self, request: Item, context: grpc.ServicerContext) -> Stock:
        self._work("stock", context)
        return Stock(units=len(request.sku))

    def GetPrice(self, request: Item, context: grpc.ServicerContext) -> Price:
        self._work("price", context)
        return Price(cents=150 * len(request.sku))

    def WatchStock(self, request: Item, context: grpc.ServicerContext) -> Iterator[Stock]:
        self._work("watch", context)
        for units in (3, 2, 1):
            yield Stock(units=units)

    def _work(self, method: str, context: grpc.ServicerContext) -> None:
        health = self.health
        takes = SLOW_ANSWER if health is Health.SLOW else USUAL_ANSWER
        self._stopping.wait(takes * self._time_scale)
        if health is Health.FAILING:
            context.abort(grpc.StatusCode.UNAVAILABLE, "the database is down")
        with self._lock:
            self._calls[method] += 1
            if health is Health.FLAKY and self._calls[method] % 3 == 0:
                context.abort(grpc.StatusCode.UNAVAILABLE, "one backend in three is down")
            if health is Health.OVERLOADED and not self._take_quota(method):
                context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "too many calls")

    def _take_quota(self, method: str) -> bool:
        now, cost = time.monotonic(), self._time_scale / QUOTA
        used_until = max(self._quota_used_until.get(method, 0), now - SAVED * cost) + cost
        if used_until <= now:
            self._quota_used_until[method] = used_until
        return used_until <= now

    @contextmanager
    def serving(self) -> Iterator[str]:
        """Gives the address."""
        with ThreadPoolExecutor(64) as workers:
            server = grpc.server(workers)
            inventory_pb2_grpc.add_InventoryServicer_to_server(self, server)  # type: ignore[no-untyped-call]
            port = server.add_insecure_port("127.0.0.1:0")
            server.start()
            try:
                yield f"127.0.0.1:{port}"
            finally:
                self._stopping.set()
                server.stop(grace=1).wait()
