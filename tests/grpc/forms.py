"""Every way to make a call, behind one interface."""

import asyncio
import inspect
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import wraps
from typing import NamedTuple

import grpc
import pytest

import tripwatch.grpc
from tests.contract import MARKER, call_logs
from tests.grpc.server import Server
from tripwatch import RejectedError


class Form(NamedTuple):
    library: str
    shape: str
    style: str

    def __str__(self):
        return "-".join(self)

    @property
    def is_aio(self):
        return self.library == "aio"

    @property
    def uploads(self):
        return self.shape.startswith("stream")

    @property
    def streams(self):
        return self.shape.endswith("stream")

    @property
    def blocks(self):
        return self.style in ("blocking", "with_call")

    @property
    def ours(self):
        return tripwatch.grpc.aio if self.is_aio else tripwatch.grpc

    @property
    def grpc(self):
        return grpc.aio if self.is_aio else grpc

    async def start(
        self, channel, behaviour, *, requests=None, service="test.Shop", serialiser=None, **options
    ):
        """The call object, or for a blocking style the response."""
        method = getattr(channel, self.shape)(f"/{service}/{self.shape}", serialiser)
        options.setdefault("metadata", (("secret", MARKER),))
        request = f"{behaviour} {MARKER}".encode()
        if self.style == "write":
            call = method(**options)
            with suppress(asyncio.InvalidStateError, grpc.RpcError):  # It has ended already.
                for each in requests or (request, b"more"):
                    await call.write(each)
                await call.done_writing()
            return call
        if self.uploads:
            request = requests or iter([request, b"more"])
        if self.style == "with_call":
            return method.with_call(request, **options)[0]
        return (method.future if self.style == "future" else method)(request, **options)

    async def read(self, call):
        """One message, or EOF."""
        if not self.is_aio:
            return next(call, grpc.aio.EOF)
        if self.style == "iterate":
            return await anext(aiter(call), grpc.aio.EOF)
        return await call.read()

    async def finish(self, call, received):
        if self.streams:
            while (message := await self.read(call)) is not grpc.aio.EOF:
                received.append(message)
        elif self.is_aio:
            received.append(await call)
        else:
            received.append(call if self.blocks else call.result())
        return received

    async def call(self, channel, behaviour="succeed", **options):
        return await self.finish(await self.start(channel, behaviour, **options), [])

    async def attempt(self, channel, behaviour, **options):
        """The status that the call ends with. Only a rejection is let out."""
        try:
            await self.call(channel, behaviour, **options)
        except RejectedError:
            raise
        except grpc.RpcError as error:
            return error.code()
        return grpc.StatusCode.OK


FORMS = [
    Form(library, shape, style)
    for library, shape, styles in [
        ("sync", "unary_unary", "blocking with_call future"),
        ("sync", "stream_unary", "blocking with_call future"),
        ("sync", "unary_stream", "iterate"),
        ("sync", "stream_stream", "iterate"),
        ("aio", "unary_unary", "await"),
        ("aio", "stream_unary", "await write"),
        ("aio", "unary_stream", "iterate read"),
        ("aio", "stream_stream", "iterate read write"),
    ]
    for style in styles.split()
]
UNARY = [form for form in FORMS if form.shape == "unary_unary" and form.style != "with_call"]


def forms(*conditions, among=FORMS):
    """Run a test for each form that meets the conditions."""
    chosen = [form for form in among if all(condition(form) for condition in conditions)]
    return pytest.mark.parametrize("form", chosen, ids=str)


@asynccontextmanager
async def channels_to(form, server):
    """Gives a function that opens our channel, or without a breaker a bare one. All are closed."""
    opened = []

    def open_channel(breakers=None, **options):
        if breakers is None:
            opened.append(form.grpc.insecure_channel(server.target, **options))
        else:
            opened.append(form.ours.insecure_channel(server.target, breakers, **options))
        return opened[-1]

    try:
        yield open_channel
    finally:
        for channel in opened:
            await resolved(channel.close())


def at_once(*conditions):
    """Run a test that waits out real time for these forms together, each with its own server."""
    chosen = [form for form in FORMS if all(condition(form) for condition in conditions)]

    def decorate(test):
        async def run_one(form, fixtures):
            try:
                with Server() as server:
                    async with channels_to(form, server) as open_channel:
                        await test(form, server, open_channel, **fixtures)
            except BaseException as error:
                error.add_note(f"with the form {form}")
                raise

        @wraps(test)
        async def run(**fixtures):
            asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(len(chosen)))
            async with asyncio.TaskGroup() as tasks:
                for form in chosen:
                    one = run_one(form, fixtures)
                    tasks.create_task(one if form.is_aio else asyncio.to_thread(asyncio.run, one))

        # pytest must not fill in the first three, which are `form`, `server` and `open_channel`.
        run.__signature__ = inspect.Signature([*inspect.signature(test).parameters.values()][3:])
        return run

    return decorate


async def resolved(value):
    return await value if inspect.isawaitable(value) else value


async def until(condition, within=20):
    """`eventually`, with the event loop running meanwhile."""
    async with asyncio.timeout(within):
        while not (result := condition()):
            await asyncio.sleep(0.005)
    return result


async def reported(signals, calls=1):
    await until(lambda: len(call_logs(signals)) >= calls)
