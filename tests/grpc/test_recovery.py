"""A short, untimed run of the recovery benchmark, and the option that makes recovery prompt."""

import grpc
import pytest

from benchmarks.grpc_recovery import recover
from tests.grpc.forms import UNARY, forms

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
    assert [("grpc.max_reconnect_backoff_ms", 1000)] in given
