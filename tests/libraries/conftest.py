import os
import socket

import pytest


@pytest.fixture(autouse=True)
def _no_real_cloud(monkeypatch):
    """No SDK may find the user's credentials, or ask a cloud's metadata service for some."""
    for name in os.environ:
        if name.startswith(("AWS_", "OPENAI_", "ANTHROPIC_", "AZURE_", "GOOGLE_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def dead_port():
    """A port that refuses connections, and that nobody else can take."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@pytest.fixture
def rejecting(make_breaker):
    breaker = make_breaker("inner")
    breaker.force_open()
    return breaker
