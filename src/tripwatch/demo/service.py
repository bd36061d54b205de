"""The Inventory service, on loopback, as well or unwell as it is told to be."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc

from tripwatch.demo import inventory_pb2_grpc
from tripwatch.demo.inventory_pb2 import Item, Price, Stock
from tripwatch.demo.script import Health

USUAL_ANSWER, SLOW_ANSWER = 0.005, 0.9


class Inventory(inventory_pb2_grpc.InventoryServicer):
    def __init__(self, time_scale: float) -> None:
        self.health = Health.WELL
        self._time_scale = time_scale
        self._stopping = threading.Event()

    def GetStock(self, request: Item, context: grpc.ServicerContext) -> Stock:
        self._work(context)
        return Stock(units=len(request.sku))

    def GetPrice(self, request: Item, context: grpc.ServicerContext) -> Price:
        self._work(context)
        return Price(cents=150 * len(request.sku))

    def WatchStock(self, request: Item, context: grpc.ServicerContext) -> Iterator[Stock]:
        self._work(context)
        for units in (3, 2, 1):
            yield Stock(units=units)

    def _work(self, context: grpc.ServicerContext) -> None:
        health = self.health
        takes = SLOW_ANSWER if health is Health.SLOW else USUAL_ANSWER
        self._stopping.wait(takes * self._time_scale)
        if health is Health.FAILING:
            context.abort(grpc.StatusCode.UNAVAILABLE, "the database is down")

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
