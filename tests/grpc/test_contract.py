"""The contract, over every shape and style, sync and asyncio."""

from contextlib import asynccontextmanager

import pytest

from tests.grpc.forms import forms, resolved
from tripwatch.testing import AdapterContract


@forms()
class TestGrpc(AdapterContract):
    @pytest.fixture(autouse=True)
    def _fixtures(self, form, server, while_waiting):
        self.form, self.server, self.while_waiting = form, server, while_waiting

    @asynccontextmanager
    async def connect(self, breaker):
        channel = self.form.ours.insecure_channel(self.server.target, breaker)

        async def attempt(behaviour, during):
            self.while_waiting(during)
            await self.form.attempt(channel, behaviour)

        try:
            yield attempt
        finally:
            await resolved(channel.close())
