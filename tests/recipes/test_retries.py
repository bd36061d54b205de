"""Retries around a breaker."""

import time

import httpx
import pytest

from tests.http.server import Server
from tests.support import counts, fail
from tripwatch import CircuitOpenError
from tripwatch.http.httpx import BreakerTransport


@pytest.fixture
def server():
    with Server() as running:
        yield running


@pytest.fixture
def breaker(make_breaker):
    return make_breaker()


@pytest.fixture
def client(breaker, clock, monkeypatch):
    monkeypatch.setattr(time, "sleep", clock.advance)
    with httpx.Client(transport=BreakerTransport(breaker, httpx.HTTPTransport())) as client:
        yield client


@pytest.fixture(params=["get_with_stamina", "get_with_tenacity"])
def get(request, recipes):
    return getattr(recipes, request.param)


def test_a_blip_is_retried_and_each_attempt_counts(get, client, server, breaker):
    statuses = [200, 503, 503]
    server.does(lambda handler: handler.reply(statuses.pop()))
    assert get(client, server.url).status_code == 200
    assert counts(breaker) == {"failure": 2, "success": 1}


def test_the_first_rejection_ends_the_retrying(get, client, server, breaker):
    server.replies(503)
    for _ in range(2):
        with pytest.raises(CircuitOpenError):
            get(client, server.url)
    assert (len(server.peers), counts(breaker)) == (3, {"failure": 3, "rejected": 2})


def test_a_404_is_not_retried(get, client, server):
    server.replies(404)
    with pytest.raises(httpx.HTTPStatusError):
        get(client, server.url)
    assert len(server.peers) == 1


def test_a_patient_job_sleeps_once_and_is_the_probe(recipes, client, server, breaker, clock):
    fail(breaker, 3)
    assert recipes.get_patiently(client, server.url).status_code == 200
    assert 10 <= clock() <= 12
    assert counts(breaker) == {"failure": 3, "rejected": 1, "success": 1}
