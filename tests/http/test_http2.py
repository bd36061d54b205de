"""HTTP/2, where a hung request shares its connection with healthy ones."""

import asyncio
import select
import socketserver
import threading
import time
from contextlib import contextmanager, suppress
from functools import partial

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


@contextmanager
def http2_server():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Http2Handler) as server:
        server.daemon_threads, server.connections = True, 0
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


async def with_each_client(check):
    """Run `check(send, server, routes)` for the four clients together, since each takes time."""

    async def with_client(kind):
        with http2_server() as server:
            url, routes = f"http://127.0.0.1:{server.server_address[1]}", BreakerGroup("routes")
            client = kind(http1=False, http2=True, verify=NO_CERTIFICATES, base_url=url, timeout=60)
            guard_client(client, routes, key=lambda request: request.url.path)
            if hasattr(client, "aclose"):
                async with client:
                    await check(client.request, server, routes)
            else:
                with client:
                    await check(partial(asyncio.to_thread, client.request), server, routes)

    async with asyncio.TaskGroup() as tasks:
        for kind in (httpx.Client, httpx.AsyncClient, httpx2.Client, httpx2.AsyncClient):
            tasks.create_task(with_client(kind))


@pytest.mark.parametrize("path", ["/head", "/body"])
async def test_a_hung_request_ends_while_others_share_its_connection(path):
    async def check(send, server, routes):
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

    await with_each_client(check)


async def test_an_upload_that_makes_progress_may_outlast_the_timeout():
    async def check(send, server, routes):
        routes["/"].reconfigure(timeout=0.5)
        assert (await send("POST", "/", content=bytes(30 * 2**14))).text == "fine"

    await with_each_client(check)
