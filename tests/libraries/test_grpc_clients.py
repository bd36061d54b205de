"""gRPC, bare and as google-api-core wraps it, called under a plain breaker."""

import grpc
import pytest
from google.api_core.grpc_helpers import wrap_errors

import tripwatch.grpc
from tests.grpc.server import Server
from tests.libraries.support import ANSWERED, REJECTION, judged


@pytest.fixture
def server():
    with Server() as running:
        yield running


@pytest.fixture(params=["grpc", "google"])
def call(request):
    def call(channel, behaviour):
        with channel:
            method = channel.unary_unary("/test.Shop/unary_unary")
            (wrap_errors(method) if request.param == "google" else method)(behaviour)

    return call


@pytest.mark.parametrize("status", [b"NOT_FOUND", b"ALREADY_EXISTS"])
def test_a_healthy_no(call, server, status):
    assert judged(call, grpc.insecure_channel(server.target), status) == ANSWERED


def test_a_throttle(call, server):
    server.trailers = [("grpc-retry-pushback-ms", "2500")]
    verdict = judged(call, grpc.insecure_channel(server.target), b"RESOURCE_EXHAUSTED")
    assert verdict == ("failure", "RESOURCE_EXHAUSTED", 2.5)


def test_a_server_fault(call, server):
    verdict = judged(call, grpc.insecure_channel(server.target), b"INTERNAL")
    assert verdict == ("failure", "INTERNAL", 0)


def test_unreachable(call, dead_port):
    verdict = judged(call, grpc.insecure_channel(f"127.0.0.1:{dead_port}"), b"succeed")
    assert verdict == ("failure", "UNAVAILABLE", 0)


def test_our_own_rejection(call, server, rejecting):
    channel = tripwatch.grpc.insecure_channel(server.target, rejecting)
    assert judged(call, channel, b"succeed") == REJECTION


def test_an_oversized_message_is_the_clients_own_fault(call, server):
    channel = grpc.insecure_channel(server.target, [("grpc.max_send_message_length", 1)])
    assert judged(call, channel, b"succeed") == ("ignored", "RESOURCE_EXHAUSTED", 0)
