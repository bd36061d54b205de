"""The contract, over every shape and style, sync and asyncio."""

import pytest

from tests.contract import Contract
from tests.grpc.forms import forms


@forms()
class TestGrpc(Contract):
    @pytest.fixture
    def connect(self, form, server, open_channel):
        def connect(breaker):
            channel = open_channel(breaker)

            async def attempt(behaviour, during):
                server.during = during
                await form.attempt(channel, behaviour)

            return attempt

        return connect
