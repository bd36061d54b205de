"""A short, untimed run of the recovery benchmark, and the options that make recovery prompt."""

import asyncio
from contextlib import suppress

import grpc
import pytest

from benchmarks.grpc_recovery import recover
from tests.grpc.forms import UNARY, forms
from tests.grpc.name_server import NameServer
from tests.grpc.server import Server
from tripwatch import CircuitBreaker, CircuitOpenError, ConsecutiveFailures

libraries = forms(lambda form: form.style != "future", among=UNARY)


@libraries
async def test_the_circuit_opens_when_the_server_is_killed_and_closes_when_it_is_back(form):
    recovery = await recover(form.ours.insecure_channel, outage=0.5)
    assert recovery.failed > 0
    assert recovery.rejected > 0


@libraries
@pytest.mark.parametrize("secure", [False, True])
async def test_our_channels_cap_the_reconnect_backoff(
    form, server, closing, make_breaker, monkeypatch, secure
):
    name = "secure_channel" if secure else "insecure_channel"
    real, given = getattr(form.grpc, name), []
    monkeypatch.setattr(
        form.grpc, name, lambda *args, **kwargs: given.extend(args) or real(*args, **kwargs)
    )
    credentials = [grpc.local_channel_credentials()] * secure
    closing(getattr(form.ours, name)(server.target, *credentials, make_breaker()))
    assert ("grpc.max_reconnect_backoff_ms", 1000) in given[1 + secure]


@libraries
async def test_a_server_that_comes_back_at_a_new_address_is_found(form, closing):
    breaker = CircuitBreaker("moved", trip=ConsecutiveFailures(1), open_for=0.1)
    with NameServer("127.0.0.1") as names:
        with Server() as old:
            channel = closing(form.ours.insecure_channel(names.target(old.port), breaker))
            await form.call(channel)
        assert await form.attempt(channel, "succeed") is grpc.StatusCode.UNAVAILABLE
        with Server(old.port, host="127.0.0.2") as new:
            names.address = "127.0.0.2"
            async with asyncio.timeout(20):  # By itself, gRPC looks again only after 30 s.
                while not new.calls:
                    with suppress(CircuitOpenError):
                        await form.attempt(channel, "succeed")
                    await asyncio.sleep(0.02)
