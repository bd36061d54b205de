"""The contract, over each client against a real server."""

from contextlib import asynccontextmanager

import pytest

from tests.contract import MARKER
from tests.http.clients import CLIENTS
from tripwatch.testing import AdapterContract

STATUSES = {"succeed": 200, "decline": 404, "fail": 503}


class TestHttpClients(AdapterContract):
    @pytest.fixture(autouse=True, params=CLIENTS)
    def setup(self, request, server):
        self.kind, self.server = request.param, server

    @asynccontextmanager
    async def connect(self, breaker):
        client, server = self.kind(breaker), self.server
        url = f"http://{MARKER}:{MARKER}@127.0.0.1:{server.port}/{MARKER}?token={MARKER}"

        async def attempt(behaviour, during):
            status, body = STATUSES[behaviour], MARKER.encode()
            server.does(
                lambda _: during(),
                lambda handler: handler.reply(status, body, {"X-Secret": MARKER}),
            )
            assert await client.fetch(url, headers={"X-Secret": MARKER}) == (status, body)

        try:
            yield attempt
        finally:
            await client.close()
