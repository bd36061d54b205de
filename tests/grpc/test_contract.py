"""The contract, over every shape and style, sync and asyncio."""

import threading
from contextlib import asynccontextmanager

import pytest

from tests.grpc.forms import forms, resolved
from tripwatch import Permit
from tripwatch.testing import AdapterContract


@forms()
class TestGrpc(AdapterContract):
    @pytest.fixture(autouse=True)
    def _fixtures(self, form, server, monkeypatch):
        self.form, self.server, self.is_read = form, server, threading.Event()
        resume = Permit.resume
        monkeypatch.setattr(Permit, "resume", lambda it: (resume(it), self.is_read.set()))

    @asynccontextmanager
    async def connect(self, breaker):
        channel = self.form.ours.insecure_channel(self.server.target, breaker)

        async def attempt(behaviour, during):
            # The time that passes before a stream is read is not the server's.
            self.is_read.clear()
            self.server.during = lambda: (self.form.streams and self.is_read.wait(20), during())
            await self.form.attempt(channel, behaviour)

        try:
            yield attempt
        finally:
            await resolved(channel.close())
