"""The Inventory service of `inventory.proto`, as healthy as it is told to be, and its client."""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import grpc

from tripwatch.demo.inventory_pb2 import Item, Price, Stock
from tripwatch.demo.script import Health

SERVICE = "tripwatch.demo.Inventory"
USUAL_ANSWER, SLOW_ANSWER = 0.005, 0.9
# When overloaded, each method serves this many calls a second, and can save up two.
QUOTA, SAVED = 6, 2


class InventoryStub:
    def __init__(self, channel: grpc.Channel) -> None:
        write = Item.SerializeToString
        self.GetStock = channel.unary_unary(f"/{SERVICE}/GetStock", write, Stock.FromString)
        self.GetPrice = channel.unary_unary(f"/{SERVICE}/GetPrice", write, Price.FromString)
        self.WatchStock = channel.unary_stream(f"/{SERVICE}/WatchStock", write, Stock.FromString)


class Inventory:
    def __init__(self, time_scale: float) -> None:
        self.health = Health.HEALTHY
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
    def serving(self, address: str = "127.0.0.1:0") -> Iterator[str]:
        """Gives the address, which is on loopback."""
        unary, stream = grpc.unary_unary_rpc_method_handler, grpc.unary_stream_rpc_method_handler
        methods: dict[str, grpc.RpcMethodHandler[Item, Any]] = {
            "GetStock": unary(self.GetStock, Item.FromString, Stock.SerializeToString),
            "GetPrice": unary(self.GetPrice, Item.FromString, Price.SerializeToString),
            "WatchStock": stream(self.WatchStock, Item.FromString, Stock.SerializeToString),
        }
        with ThreadPoolExecutor(64) as workers:
            server = grpc.server(workers, [grpc.method_handlers_generic_handler(SERVICE, methods)])
            port = server.add_insecure_port(address)
            server.start()
            try:
                yield f"127.0.0.1:{port}"
            finally:
                self._stopping.set()
                server.stop(grace=1).wait()
