"""A real HTTP server on loopback, whose next answers a test chooses."""

import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        self.server.peers.append(self.client_address)
        self.server.answer(self)

    do_CONNECT = do_DELETE = do_HEAD = do_PUT = do_POST = do_PRIVATE = do_GET

    def read_upload(self):
        if "Content-Length" in self.headers:
            upload = self.rfile.read(int(self.headers["Content-Length"]))
        else:
            upload = b""
            while size := int(self.rfile.readline() or b"0", 16):
                upload += self.rfile.read(size + 2)[:-2]
            self.rfile.readline()
        self.server.uploads.append(upload)

    def head(self, status=200, headers=()):
        self.send_response_only(status)
        for name, value in dict(headers).items():
            self.send_header(name, value)
        self.end_headers()

    def reply(self, status=200, body=b"fine", headers=()):
        self.head(status, {"Content-Length": len(body), **dict(headers)})
        if self.command != "HEAD":
            self.wfile.write(body)

    def begin_body(self, chunked=False):
        """Send a good status and the first half of `b"firstlast."`."""
        self.chunked = chunked
        self.head(200, {"Transfer-Encoding": "chunked"} if chunked else {"Content-Length": 10})
        self.wfile.write(b"5\r\nfirst\r\n" if chunked else b"first")

    def end_body(self):
        self.wfile.write(b"5\r\nlast.\r\n0\r\n\r\n" if self.chunked else b"last.")

    def trickle(self, status=200, chunked=False):
        """A body that is never silent for long, and that outlasts any test."""
        self.head(status, {"Transfer-Encoding": "chunked"} if chunked else {"Content-Length": 2000})
        self.wfile.write(b"7d0\r\n" if chunked else b"")
        for _ in range(2000):
            self.wfile.write(b".")
            self.server.released.wait(0.01)
        self.wfile.write(b"\r\n0\r\n\r\n" if chunked else b"")

    def hang(self):
        self.server.released.wait(60)

    def hang_up(self):
        self.close_connection = True


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.port = self.server_address[1]
        self.url = f"http://127.0.0.1:{self.port}/"
        self.answer = Handler.reply
        self.peers, self.uploads = [], []
        self.released = threading.Event()

    def replies(self, *args, **kwargs):
        self.answer = lambda handler: handler.reply(*args, **kwargs)

    def does(self, *steps):
        self.answer = lambda handler: [step(handler) for step in steps]

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.released.set()
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)  # On Linux this wakes `serve_forever` at once.
        self.shutdown()
        self.server_close()
