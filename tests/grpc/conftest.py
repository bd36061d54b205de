import threading

import pytest

from tests.grpc.forms import channels_to, resolved
from tests.grpc.server import Server
from tripwatch import Permit


@pytest.fixture
def server():
    with Server() as server:
        yield server


@pytest.fixture
def while_waiting(form, server, monkeypatch):
    """Has the server run a function in each call, once the caller is waiting for it.

    A server can be handling a stream before its first read, and that time does not count.
    """
    is_read, resume = threading.Event(), Permit.resume
    monkeypatch.setattr(Permit, "resume", lambda it, **how: (resume(it, **how), is_read.set()))

    def while_waiting(action):
        is_read.clear()
        server.during = lambda: (form.streams and is_read.wait(20), action())

    return while_waiting


@pytest.fixture
async def closing():
    channels = []
    yield lambda channel: channels.append(channel) or channel
    for channel in channels:
        await resolved(channel.close())


@pytest.fixture
async def open_channel(form, server):
    async with channels_to(form, server) as open_channel:
        yield open_channel
