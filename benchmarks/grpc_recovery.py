"""How soon calls succeed again after the server is killed and restarted, with default settings."""

import asyncio
import inspect
import logging
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import grpc

import tripwatch.grpc
from benchmarks.grpc_server import ECHO, running_server
from benchmarks.table import print_table
from tripwatch import CircuitBreaker

OUTAGE = 30
MUST_REACH = 8
FAILURE_WAIT_FACTOR = 60

Connect = Callable[[str, CircuitBreaker], Any]


class Recovery(NamedTuple):
    first_success: float
    closed: float
    """Both are seconds since the new server listened."""
    failed: int
    rejected: int


def with_plain_channel(target: str, breaker: CircuitBreaker) -> grpc.Channel:
    channel = grpc.insecure_channel(target)
    return grpc.intercept_channel(channel, *tripwatch.grpc.interceptors(breaker))


async def _resolved(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


async def _call_until(echo: Any, enough: Callable[[bool], bool], within: float) -> None:
    """Call about 20 times a second until `enough(succeeded)`."""
    async with asyncio.timeout(within):
        while True:
            try:
                succeeded = await _resolved(echo(b"x", timeout=5)) == b"x"
            except grpc.RpcError:
                succeeded = False
            if enough(succeeded):
                return
            await asyncio.sleep(0.05)


async def recover(connect: Connect, outage: float) -> Recovery:
    breaker = CircuitBreaker("recovery")
    with running_server() as port:
        channel = connect(f"127.0.0.1:{port}", breaker)
        echo = channel.unary_unary(ECHO)
        await _call_until(echo, bool, FAILURE_WAIT_FACTOR)
    back_at = time.monotonic() + outage
    await _call_until(echo, lambda _: breaker.snapshot().calls["rejected"] > 0, FAILURE_WAIT_FACTOR)
    await _call_until(echo, lambda _: time.monotonic() >= back_at, outage + FAILURE_WAIT_FACTOR)
    with running_server(port):
        restarted = time.monotonic()
        await _call_until(echo, bool, FAILURE_WAIT_FACTOR)
        first_success = time.monotonic() - restarted
        await _call_until(echo, lambda _: breaker.state == "closed", FAILURE_WAIT_FACTOR)
        closed = time.monotonic() - restarted
        await _resolved(channel.close())
    calls = breaker.snapshot().calls
    return Recovery(first_success, closed, calls["failure"] + calls["timeout"], calls["rejected"])


async def main() -> None:
    logging.getLogger("tripwatch").setLevel(logging.ERROR)
    clients: dict[str, Connect] = {
        "`tripwatch.grpc.insecure_channel`": tripwatch.grpc.insecure_channel,
        "`tripwatch.grpc.aio.insecure_channel`": tripwatch.grpc.aio.insecure_channel,
        "our interceptor on a plain channel": with_plain_channel,
    }
    results = await asyncio.gather(*(recover(connect, OUTAGE) for connect in clients.values()))
    print_table(
        f"gRPC recovery after a {OUTAGE} s outage (our channels must reach {MUST_REACH} s)",
        ["client", "first success, s", "circuit closed, s", "calls failed", "calls rejected"],
        [(name, *result) for name, result in zip(clients, results, strict=True)],
    )


if __name__ == "__main__":
    asyncio.run(main())
