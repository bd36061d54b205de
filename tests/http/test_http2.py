"""HTTP/2, where a hung request shares its connection with healthy ones."""

import asyncio
import select
import socketserver
import threading
import time
from contextlib import suppress

import httpx
import httpx2
import pytest
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.events import DataReceived, RequestReceived, StreamEnded

from tests.http.clients import NO_CERTIFICATES
from tests.support import counts
from tripwatch import BreakerGroup
from tripwatch.http.httpx import guard_client


class Http2Handler(socketserver.BaseRequestHandler):
    """It never answers /head, stalls in the body of /body, and reads uploads slowly."""

    def handle(self):
        self.server.connections += 1
        self.h2, self.paths = H2Connection(H2Configuration(client_side=False)), {}
        self.h2.initiate_connection()
        with suppress(ConnectionError):
            while True:
                if not select.select([self.request], [], [], 0.01)[0]:
                    self.h2.ping(bytes(8))  # As on a busy connection, the socket is never silent.
                elif data := self.request.recv(65536):
                    for event in self.h2.receive_data(data):
                        self.on(event)
                else:
                    return
                self.request.sendall(self.h2.data_to_send())

    def on(self, event):
        if isinstance(event, RequestReceived):
            self.paths[event.stream_id] = dict(event.headers)[b":path"]
        elif isinstance(event, DataReceived):
            time.sleep(0.02)
            self.h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
        elif isinstance(event, StreamEnded) and (path := self.paths[event.stream_id]) != b"/head":
            self.h2.send_headers(event.stream_id, [(":status", "200"), ("content-length", "4")])
            if path != b"/body":
                self.h2.send_data(event.stream_id, b"fine", end_stream=True)


@pytest.fixture
def server():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Http2Handler) as server:
        server.daemon_threads, server.connections = True, 0
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(params=[httpx.Client, httpx.AsyncClient, httpx2.Client, httpx2.AsyncClient])
async def send(request, server, routes):
    url = f"http://127.0.0.1:{server.server_address[1]}"
    client = request.param(
        http1=False, http2=True, verify=NO_CERTIFICATES, base_url=url, timeout=60
    )
    guard_client(client, routes, key=lambda request: request.url.path)
    if hasattr(client, "aclose"):
        async with client:
            yield client.request
    else:
        with client:
            yield lambda *args, **kwargs: asyncio.to_thread(client.request, *args, **kwargs)


@pytest.fixture
def routes():
    return BreakerGroup("routes")


@pytest.mark.parametrize("path", ["/head", "/body"])
async def test_a_hung_request_ends_while_others_share_its_connection(send, server, routes, path):
    routes[path].reconfigure(timeout=0.5)
    await send("GET", "/")
    hung = asyncio.ensure_future(send("GET", path))
    async with asyncio.timeout(20):
        while not hung.done():
            assert (await send("GET", "/")).text == "fine"
            await asyncio.sleep(0.01)
    assert isinstance(hung.exception(), httpx.ReadTimeout | httpx2.ReadTimeout)
    assert (await send("GET", "/")).text == "fine"
    assert (counts(routes[path]), server.connections) == ({"timeout": 1}, 1)


async def test_an_upload_that_makes_progress_may_outlast_the_timeout(send, routes):
    routes["/"].reconfigure(timeout=0.5)
    assert (await send("POST", "/", content=bytes(30 * 2**14))).text == "fine"
