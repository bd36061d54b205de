import os
import socket

import pytest

from tests.http.clients import CLIENTS
from tests.http.server import Server


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def server():
    with Server() as running:
        yield running


@pytest.fixture
def dead_url():
    """A port that is ours, so no other test takes it, and on which nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}/"


@pytest.fixture(params=CLIENTS)
async def client_for(request):
    made = []

    def client_for(breakers, **options):
        made.append(request.param(breakers, **options))
        return made[-1]

    yield client_for
    for client in made:
        await client.close()
