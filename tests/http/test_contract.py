"""The contract, over each client against a real server."""

import pytest

from tests.contract import MARKER, Contract

STATUSES = {"succeed": 200, "decline": 404, "fail": 503}


class TestHttpClients(Contract):
    @pytest.fixture
    def connect(self, client_for, server):
        def connect(breaker):
            client = client_for(breaker)
            url = f"http://{MARKER}:{MARKER}@127.0.0.1:{server.port}/{MARKER}?token={MARKER}"

            async def attempt(behaviour, during):
                status, body = STATUSES[behaviour], MARKER.encode()
                server.does(
                    lambda _: during(),
                    lambda handler: handler.reply(status, body, {"X-Secret": MARKER}),
                )
                assert await client.fetch(url, headers={"X-Secret": MARKER}) == (status, body)

            return attempt

        return connect
