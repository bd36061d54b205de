"""One outage on the real gRPC service, in real time, beside the simulation of the same calls."""

import asyncio
import random
import time

import grpc

import tripwatch.grpc
from benchmarks.protection.contenders import ours
from benchmarks.protection.engine import decisions, harm_of
from benchmarks.protection.scenarios import Spell, down, requests
from benchmarks.table import print_table
from tripwatch.core.backoff import jitter_source
from tripwatch.demo.inventory_pb2 import Item
from tripwatch.demo.inventory_pb2_grpc import InventoryStub
from tripwatch.demo.script import Health
from tripwatch.demo.service import USUAL_ANSWER, Inventory

SPELLS = [Spell(2, errors=0), down(20), Spell(6, errors=0)]
TAKES = 0.02


async def _drive(service, target, traffic):
    breaker = tripwatch.CircuitBreaker("live")
    async with tripwatch.grpc.aio.insecure_channel(target, breaker) as channel:
        await channel.channel_ready()
        stub = InventoryStub(channel)

        async def is_sent():
            try:
                await stub.GetStock(Item(sku="a"))
            except grpc.RpcError as error:
                return not isinstance(error, tripwatch.RejectedError)
            return True

        calls, start = [], time.monotonic()
        for request in traffic:
            await asyncio.sleep(start + request.at - time.monotonic())
            service.health = Health.FAILING if request.sick else Health.WELL
            calls.append(asyncio.create_task(is_sent()))
        return await asyncio.gather(*calls)


def report(seed):
    rows = []
    for rate in (20, 200):
        traffic = [
            each._replace(takes=TAKES) for each in requests(SPELLS, rate, random.Random(seed))
        ]
        service = Inventory(time_scale=TAKES / USUAL_ANSWER)
        jitter_source.seed(seed)
        with service.serving() as target:
            sent = asyncio.run(_drive(service, target, traffic))
        real = harm_of(zip(traffic, sent, strict=True))
        simulated = harm_of(decisions(ours(), traffic, seed))
        rows.append((rate, len(traffic), "{} + {}".format(*real), "{} + {}".format(*simulated)))
    header = ("calls/s", "calls", "harm over gRPC", "harm in the simulation")
    print_table("A 20 s outage, for real", header, rows)
