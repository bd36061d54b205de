"""redis-py, called under a plain breaker."""

import socket

import pytest
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.libraries.support import ANSWERED, REJECTION, judged
from tests.redis_server import RedisServer
from tests.support import eventually


@pytest.fixture
def server():
    with RedisServer() as running:
        yield running


def connect(port, **options):
    return redis.Redis("127.0.0.1", port, retry=Retry(NoBackoff(), 0), **options)


def test_a_healthy_no(server):
    client = server.client
    client.set("word", "a")
    assert judged(client.incr, "word") == ANSWERED
    assert judged(client.lpush, "word", 1) == ANSWERED
    assert judged(client.evalsha, "0" * 40, 0) == ANSWERED
    assert judged(client.lock("lock").release) == ANSWERED
    assert judged(client.pipeline().incr("word").execute) == ANSWERED


def test_a_lost_race_is_an_answer_but_a_connection_lost_in_watch_is_not(server):
    def write_after(disturbance):
        with server.client.pipeline() as pipeline:
            pipeline.watch("key")
            disturbance()
            pipeline.multi()
            pipeline.set("key", 1).execute()

    assert judged(write_after, lambda: server.client.set("key", 2)) == ANSWERED
    with connect(server.port) as other:
        verdict = judged(write_after, lambda: other.client_kill_filter(_type="normal", skipme=True))
    assert verdict == ("failure", "redis.exceptions.WatchError", 0)


def test_a_throttle(server):
    server.client.config_set("maxclients", 1)
    assert judged(connect(server.port).ping)[0] == "failure"


@pytest.mark.parametrize("setting", ["maxmemory", "min-replicas-to-write"])
@pytest.mark.parametrize("way", ["alone", "pipeline", "transaction"])
def test_a_server_fault(server, setting, way):
    def write():
        if way == "alone":
            server.client.set("key", 1)
        server.client.pipeline(transaction=way == "transaction").set("key", 1).execute()

    server.client.config_set(setting, 1)
    assert judged(write)[0] == "failure"


def test_a_server_that_has_become_a_replica(server):
    with socket.create_server(("127.0.0.1", 0)) as primary:
        server.client.replicaof(*primary.getsockname())
        assert judged(lambda: server.client.set("key", 1))[0] == "failure"


def test_a_server_that_a_script_blocks(server):
    server.client.config_set("lua-time-limit", 1)
    with connect(server.port, single_connection_client=True) as other:
        other.connection.send_command("EVAL", "while true do end", 0)

        def read_until_refused():
            eventually(lambda: server.client.get("key"))

        assert judged(read_until_refused) == ("failure", "redis.exceptions.ResponseError", 0)


def test_unreachable(dead_port):
    assert judged(connect(dead_port).ping) == ("failure", "redis.exceptions.ConnectionError", 0)


def test_our_own_rejection(server, rejecting):
    client = connect(server.port, redis_connect_func=rejecting(lambda connection: None))
    assert judged(client.ping) == REJECTION


def test_the_clients_own_faults(server):
    assert judged(server.client.set, "key", None)[0] == "ignored"
    with connect(server.port, max_connections=1) as client, client.pipeline() as holder:
        holder.watch("key")
        assert judged(client.ping)[0] == "ignored"
