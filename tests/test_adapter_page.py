"""The manual's adapter, run through the contract against a real Redis."""

import unittest
from contextlib import contextmanager

import pytest
import redis

from tests.redis_server import RedisServer
from tests.support import counts
from tests.test_docs import ROOT, examples
from tripwatch import CircuitBreaker, RejectedError
from tripwatch.testing import AdapterContract

SOURCE = examples(ROOT / "docs/adapters.md")
page = {"__name__": "manual"}
exec(SOURCE, page)


@pytest.fixture(scope="module")
def server():
    with RedisServer() as running, pytest.MonkeyPatch.context() as patch:
        patch.setenv("REDIS_URL", running.url)
        yield running


@pytest.fixture
def connect(server):
    pool = redis.ConnectionPool.from_url(server.url)
    yield lambda breaker: page["GuardedRedis"](breaker, connection_pool=pool)
    pool.disconnect()


@pytest.mark.usefixtures("server")
class TestTheManualsAdapter(page["TestGuardedRedis"]):
    pass


def test_it_is_under_a_hundred_lines():
    assert SOURCE.partition("import os")[0].count("\n") < 100


def test_it_applies_the_timeout_but_not_to_a_blocking_command(connect, server):
    client = connect(breaker := CircuitBreaker("cache", timeout=0.3))
    assert client.blpop("empty", 0.5) is None
    server.pause()
    try:
        with pytest.raises(redis.TimeoutError):
            client.get("key")
    finally:
        server.resume()
    assert counts(breaker) == {"success": 1, "timeout": 1}


def test_a_pipeline_is_one_call_and_its_rejection_is_a_redis_error(connect):
    client = connect(breaker := CircuitBreaker("cache"))
    assert client.pipeline().set("key", 1).incr("key").execute() == [True, 2]
    breaker.force_open()
    with pytest.raises(redis.ConnectionError) as rejection:
        client.pipeline().get("key").execute()
    assert isinstance(rejection.value, RejectedError)
    assert counts(breaker) == {"success": 1, "rejected": 1}


def test_the_contract_catches_faulty_adapters_under_unittest():
    class Faulty(AdapterContract, unittest.TestCase):
        @contextmanager
        def connect(self, breaker):
            def attempt(behaviour, during):
                permit = breaker.admit({"query": self.SECRET})
                during()
                permit.succeed() if behaviour == "succeed" else permit.fail()

            yield attempt

    result = unittest.defaultTestLoader.loadTestsFromTestCase(Faulty).run(unittest.TestResult())
    assert {case.id().rpartition(".")[2] for case, _ in result.failures + result.errors} == {
        "test_a_call_gives_one_span_one_count_and_one_log_record",
        "test_a_probe_decides",
        "test_the_callers_data_is_in_no_signal",
    }
