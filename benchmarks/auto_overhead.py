"""What `instrument` adds to a small request, and what a crawler holds after many hosts."""

import gc
import multiprocessing
import os
import socket
import time
from collections.abc import Callable
from functools import partial

import aiohttp
import grpc
import psutil
from opentelemetry.metrics import set_meter_provider

import tripwatch
from benchmarks import http_overhead as http
from benchmarks.grpc_server import ECHO, running_server
from benchmarks.sdk import configure_logging, meter_provider
from benchmarks.table import print_table
from benchmarks.timing import Batch, cpu_times, repeat

BODY = 100
# A web framework's stack is this deep, and the check for exempt calls walks up the stack.
STACK_DEPTH = 60
HOSTS = 100_000
# The quickest clients are the noisiest: 75 rounds leave their ratios 0.01 or more uncertain.
ROUNDS = {"aiohttp": 501, "gRPC": 201}


def with_grpc(target: str) -> Batch:
    return repeat(partial(grpc.insecure_channel(target).unary_unary(ECHO), bytes(BODY)))


def with_async_grpc(target: str) -> Batch:
    async def connect() -> grpc.aio.Channel:
        return grpc.aio.insecure_channel(target)

    channel = http.runner.run(connect())
    http.closers.append(channel.close)
    return http.repeat_async(partial(channel.unary_unary(ECHO), bytes(BODY)))


def at_depth(depth: int, action: Callable[[], object]) -> object:
    return at_depth(depth - 1, action) if depth else action()


def measure(make_client: Callable[[], Batch], is_shared: bool, rounds: int) -> list[float]:
    """A client `is_shared` where it can be, since no two connections cost quite the same."""
    spent, shared = 0.0, make_client() if is_shared else None

    def contender(switch: Callable[[], None]) -> Batch:
        switch()
        batch = shared or make_client()

        def run(times: int) -> None:
            nonlocal spent
            switch()
            batch(100)  # Switching makes a new circuit, and Python must optimise the code again.
            started = time.process_time()
            at_depth(STACK_DEPTH, partial(batch, times))
            spent += time.process_time() - started

        return run

    batches = {"bare": contender(tripwatch.uninstrument), "auto": contender(tripwatch.instrument)}
    took = cpu_times(batches, times=100, rounds=rounds, clock=lambda: spent)
    return [took["bare"], took["auto"] / took["bare"]]


async def crawl(port: int) -> list[list[object]]:
    """Every host name leads to our own server, and none is looked up."""

    class Loopback(aiohttp.TCPConnector):
        async def connect(self, request, *args, **kwargs):
            own = aiohttp.ClientRequest("GET", request.url.with_host("127.0.0.1"))
            return await super().connect(own, *args, **kwargs)

    provider, reader = meter_provider()
    set_meter_provider(provider)
    tripwatch.instrument()
    tripwatch.enable_control("crawler-benchmark")
    rows = []
    async with aiohttp.ClientSession(connector=Loopback()) as session:
        for host in range(1, HOSTS + 1):
            async with session.get(f"http://host-{host}.invalid:{port}/bucket/{BODY}") as response:
                await response.read()
            if host % 1000 == 0:
                (resource,) = reader.get_metrics_data().resource_metrics
            if host in (HOSTS // 100, HOSTS // 10, HOSTS // 2, HOSTS):
                metrics = [metric for scope in resource.scope_metrics for metric in scope.metrics]
                series = sum(len(metric.data.data_points) for metric in metrics)
                gc.collect()
                memory = psutil.Process().memory_info().rss / 2**20
                rows.append([host, len(tripwatch.breakers()), series, memory])
    return rows


def main() -> None:
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    configure_logging()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = multiprocessing.Process(target=http.serve, args=(listener,), daemon=True)
        server.start()
        port = listener.getsockname()[1]
    with running_server() as grpc_port, http.runner:
        url, target = f"http://127.0.0.1:{port}/bucket/{BODY}", f"127.0.0.1:{grpc_port}"
        clients = {name: partial(make, None, url) for name, make in http.CLIENTS.items()}
        clients["gRPC"] = partial(with_grpc, target)
        clients["gRPC, async"] = partial(with_async_grpc, target)
        print_table(
            f"Automatic shadow: the client's CPU time for a {BODY}-byte answer, no SDK set up",
            ["client", "bare, µs", "instrumented, ratio"],
            [
                [name, *measure(make, name != "gRPC, async", ROUNDS.get(name, 75))]
                for name, make in clients.items()
            ],
        )
        for close in http.closers:
            http.runner.run(close())
        print_table(
            "Automatic shadow: a crawler, with the metrics SDK collecting every 1,000 hosts",
            ["hosts met", "circuits", "series", "process memory, MiB"],
            http.runner.run(crawl(port)),
        )
    server.terminate()


if __name__ == "__main__":
    main()
