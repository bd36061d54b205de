"""The client's CPU time for a gRPC call, beside an interceptor that does nothing. No SDK."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import grpc

import tripwatch.grpc
from benchmarks.grpc_server import ECHO, JOIN, REPEAT, running_server
from benchmarks.sdk import configure_logging
from benchmarks.table import print_table
from benchmarks.timing import Batch, cpu_times, repeat
from tripwatch import BreakerGroup, CircuitBreaker

MUST_REACH, GOAL = 1.08, 1.03
ROUNDS = 101  # Many short ones, since a round trip's cost drifts with the machine's load.
ROUNDS_WITH_LIMIT = 2001  # With 300, a busy machine leaves the ratio 0.02 uncertain.


class SyncNoOp(
    grpc.UnaryUnaryClientInterceptor,
    grpc.UnaryStreamClientInterceptor,
    grpc.StreamUnaryClientInterceptor,
):
    def intercept_unary_unary(self, continuation: Any, details: Any, request: Any) -> Any:
        return continuation(details, request)

    intercept_unary_stream = intercept_stream_unary = intercept_unary_unary


class AioUnaryNoOp(grpc.aio.UnaryUnaryClientInterceptor):
    async def intercept_unary_unary(self, continuation: Any, details: Any, request: Any) -> Any:
        return await continuation(details, request)


class AioStreamNoOp(grpc.aio.UnaryStreamClientInterceptor):
    intercept_unary_stream = AioUnaryNoOp.intercept_unary_unary


class AioUploadNoOp(grpc.aio.StreamUnaryClientInterceptor):
    intercept_stream_unary = AioUnaryNoOp.intercept_unary_unary


class Sync:
    def __init__(self, target: str, stack: ExitStack) -> None:
        self.target, self.stack = target, stack
        # Interceptors are compared over one connection, since no two cost quite the same.
        self.channel = stack.enter_context(grpc.insecure_channel(target))

    def connect(self, breakers: Any) -> Any:
        """Our channel, or with a list of interceptors or None, gRPC's own."""
        if isinstance(breakers, CircuitBreaker | BreakerGroup):
            return self.stack.enter_context(tripwatch.grpc.insecure_channel(self.target, breakers))
        return grpc.intercept_channel(self.channel, *(breakers or [SyncNoOp()]))

    def unary(self, channel: Any) -> Batch:
        echo = channel.unary_unary(ECHO)

        def batch(times: int) -> None:
            for _ in range(times):
                with suppress(tripwatch.RejectedError):
                    echo(b"x")

        return batch

    def future(self, channel: Any) -> Batch:
        echo = channel.unary_unary(ECHO)
        return repeat(lambda: echo.future(b"x").result())

    def stream(self, messages: int, channel: Any) -> Batch:
        method = channel.unary_stream(REPEAT)
        return repeat(lambda: list(method(b"%d" % messages)))

    def upload(self, messages: int, channel: Any) -> Batch:
        method = channel.stream_unary(JOIN)
        return repeat(lambda: method(iter([b"x"] * messages)))


class Aio:
    def __init__(self, target: str, stack: ExitStack) -> None:
        self.target, self.stack = target, stack
        self.run = stack.enter_context(asyncio.Runner()).get_loop().run_until_complete

    def connect(self, breakers: Any) -> Any:
        no_op = [AioUnaryNoOp(), AioStreamNoOp(), AioUploadNoOp()]
        chain = no_op if breakers is None else tripwatch.grpc.aio.interceptors(breakers)
        channel = grpc.aio.insecure_channel(self.target, interceptors=chain)
        self.stack.callback(lambda: self.run(channel.close()))
        return channel

    def unary(self, channel: Any) -> Batch:
        echo = channel.unary_unary(ECHO)

        async def batch(times: int) -> None:
            for _ in range(times):
                with suppress(tripwatch.RejectedError):
                    await echo(b"x")

        return lambda times: self.run(batch(times))

    def stream(self, messages: int, channel: Any) -> Batch:
        method = channel.unary_stream(REPEAT)

        async def batch(times: int) -> None:
            for _ in range(times):
                async for _ in method(b"%d" % messages):
                    pass

        return lambda times: self.run(batch(times))

    def upload(self, messages: int, channel: Any) -> Batch:
        method = channel.stream_unary(JOIN)

        async def batch(times: int) -> None:
            for _ in range(times):
                await method(iter([b"x"] * messages))

        return lambda times: self.run(batch(times))


def rows(name: str, client: Sync | Aio) -> Iterator[tuple[object, ...]]:
    def compare(
        what: str,
        work: Callable[[Any], Batch],
        breakers: Any,
        times: int = 20,
        per: int = 1,
        rounds: int = ROUNDS,
    ) -> tuple[object, ...]:
        batches = {"no-op": work(client.connect(None)), "ours": work(client.connect(breakers))}
        no_op, ours = cpu_times(batches, times=times, rounds=rounds).values()
        return f"{name} {what}", no_op / per, ours / per, ours / no_op

    plain, timed = CircuitBreaker("plain"), CircuitBreaker("timed", timeout=60)
    opened = CircuitBreaker("opened")
    opened.force_open()
    yield compare("**unary**", client.unary, plain, rounds=ROUNDS_WITH_LIMIT)
    yield compare("unary, a group", client.unary, BreakerGroup("group"))
    yield compare("unary, with `timeout` against no deadline", client.unary, timed)
    yield compare("unary, rejected against sent", client.unary, opened)
    if isinstance(client, Sync):
        alone = tripwatch.grpc.interceptors(plain)
        yield compare("**unary**, `interceptors`", client.unary, alone, rounds=ROUNDS_WITH_LIMIT)
        yield compare("unary future", client.future, plain, times=10)
    yield compare("stream of 1", partial(client.stream, 1), plain, times=10)
    yield compare("stream of 1, with `timeout`", partial(client.stream, 1), timed, times=10)
    for messages, times in (20, 3), (200, 1):
        work = partial(client.stream, messages)
        yield compare(f"stream of {messages}, each message", work, plain, times, messages)
    yield compare("upload of 1, with `timeout`", partial(client.upload, 1), timed, times=10)
    upload = partial(client.upload, 100)
    yield compare("upload of 100, each message", upload, plain, 1, 100)
    yield compare("upload of 100, each message, with `timeout`", upload, timed, 1, 100)


def main() -> None:
    configure_logging()
    with running_server() as port, ExitStack() as stack:
        target = f"127.0.0.1:{port}"
        print_table(
            f"gRPC client CPU (unary must reach {MUST_REACH}, goal {GOAL})",
            ["call", "no-op interceptor, µs", "tripwatch, µs", "ratio"],
            [*rows("sync", Sync(target, stack)), *rows("aio", Aio(target, stack))],
        )


if __name__ == "__main__":
    main()
