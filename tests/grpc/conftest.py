import pytest

from tests.grpc.forms import resolved
from tests.grpc.server import Server


@pytest.fixture
def server():
    with Server() as server:
        yield server


@pytest.fixture
async def closing():
    channels = []
    yield lambda channel: channels.append(channel) or channel
    for channel in channels:
        await resolved(channel.close())


@pytest.fixture
def open_channel(form, server, closing):
    """Our channel to the server, or without a breaker a bare one."""

    def open_channel(breakers=None, **options):
        if breakers is None:
            return closing(form.grpc.insecure_channel(server.target, **options))
        return closing(form.ours.insecure_channel(server.target, breakers, **options))

    return open_channel
