"""Telling the client's faults from the server's, when both come as a status."""

import socket
import threading
from contextlib import contextmanager

import grpc
import pytest

from tests.grpc.forms import UNARY, forms
from tests.support import counts, free_port
from tripwatch.adapter import is_grpc_client_fault

unary = forms(among=UNARY)
LARGE_METADATA = (("token", "x" * 30_000),)


@unary
@pytest.mark.parametrize(
    ("code", "details"),
    [
        ("INTERNAL", "Invalid metadata in table orders"),
        ("INTERNAL", "the stock service said: Exception deserializing response!"),
        ("UNKNOWN", "Exception calling application: Exception iterating requests!"),
        ("RESOURCE_EXHAUSTED", "the queue is larger than max_queue"),
        ("RESOURCE_EXHAUSTED", "the quota exceeds maximum size"),
        ("UNAVAILABLE", "the database said: Socket closed"),
    ],
)
async def test_a_server_that_uses_the_words_of_a_client_fault_has_failed(
    form, server, open_channel, make_breaker, code, details
):
    breaker, server.details = make_breaker(), details
    await form.attempt(open_channel(breaker), code)
    assert counts(breaker) == {"failure": 1}


@unary
@pytest.mark.parametrize(
    "options",
    [
        {"metadata": LARGE_METADATA},
        {"metadata": tuple((f"key-{n}", "x" * 1000) for n in range(30))},
        {"serialiser": lambda _: bytes(5_000_000)},
        {"serialiser": lambda _: bytes(5_000_000), "compression": grpc.Compression.Gzip},
    ],
    ids=["one value", "many values", "message", "compressed message"],
)
async def test_a_request_too_large_for_grpcio_is_ignored(form, open_channel, make_breaker, options):
    breaker = make_breaker()
    status = await form.attempt(open_channel(breaker), "succeed", **options)
    assert (status.name, counts(breaker)) == ("RESOURCE_EXHAUSTED", {"ignored": 1})


# What grpcio reported from real grpc-go and grpc-java servers.
SEEN = [
    ("RESOURCE_EXHAUSTED", "grpc: received message larger than max (5242880 vs. 4194304)"),
    ("INTERNAL", "Stream removed (RST_STREAM (Received RST_STREAM with error code 6))"),
    ("UNKNOWN", "Received http2 header with status: 431"),
    (
        "UNAVAILABLE",
        "Stream removed (GOAWAY received; Error code: 1; "
        "Debug Text: Header size exceeded max allowed size (10240))",
    ),
]
# From the source of grpc-go, grpc-java and grpc-dotnet.
READ = [
    ("RESOURCE_EXHAUSTED", "grpc: received message after decompression larger than max 4194304"),
    ("RESOURCE_EXHAUSTED", "grpc: trying to send message larger than max (9 vs. 3)"),
    ("RESOURCE_EXHAUSTED", "gRPC message exceeds maximum size 4194304: 5242880"),
    ("RESOURCE_EXHAUSTED", "Decompressed gRPC message exceeds maximum size 4194304"),
    ("RESOURCE_EXHAUSTED", "Received message exceeds the maximum configured message size."),
    ("RESOURCE_EXHAUSTED", "Sending message exceeds the maximum configured message size."),
]


@pytest.mark.parametrize(("code", "details"), SEEN + READ)
def test_a_request_too_large_for_another_implementation_is_the_clients_fault(code, details):
    assert is_grpc_client_fault(code, details)
    assert not is_grpc_client_fault("DATA_LOSS", details)


@contextmanager
def dropping_server():
    """Speaks enough HTTP/2 to be sent a call, and then closes the connection, as grpc-go may."""

    def serve():
        with listener.accept()[0] as connection:
            connection.sendall(bytes([0, 0, 0, 4, 0, 0, 0, 0, 0]))  # An empty SETTINGS frame.
            received = b""
            while b"test.Shop" not in received and (more := connection.recv(65536)):
                received += more

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"


@unary
@pytest.mark.parametrize(("metadata", "outcome"), [(LARGE_METADATA, "ignored"), ((), "failure")])
async def test_a_dropped_connection_is_ignored_only_after_large_metadata(
    form, closing, make_breaker, metadata, outcome
):
    breaker = make_breaker()
    with dropping_server() as target:
        channel = closing(form.ours.insecure_channel(target, breaker))
        status = await form.attempt(channel, "succeed", metadata=metadata, timeout=20)
    assert (status.name, counts(breaker)) == ("UNAVAILABLE", {outcome: 1})


@unary
async def test_large_metadata_does_not_hide_a_server_that_is_down(form, closing, make_breaker):
    breaker = make_breaker()
    channel = closing(form.ours.insecure_channel(f"127.0.0.1:{free_port()}", breaker))
    await form.attempt(channel, "succeed", metadata=LARGE_METADATA)
    assert counts(breaker) == {"failure": 1}
