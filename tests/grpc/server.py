"""A real server with one method of each shape. A call's first request says how to behave."""

import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
from grpc import StatusCode

from tests.contract import MARKER

SERVICES = ("test.Shop", "test.Bank")
STATUSES = {"fail": StatusCode.UNAVAILABLE, "decline": StatusCode.NOT_FOUND}


class Server:
    """Behaviours: succeed, fail, decline, a status, break, hang, choke, stall, flood and hurry."""

    def __init__(self, port=0, credentials=None, host="127.0.0.1", threads=16):
        self.calls = []
        self.during = lambda: None
        self.trailers = ()
        self.details = MARKER
        self.behaviour = None  # If set, it replaces what the requests ask for.
        methods = {
            "unary_unary": grpc.unary_unary_rpc_method_handler(self._unary_unary),
            "unary_stream": grpc.unary_stream_rpc_method_handler(self._unary_stream),
            "stream_unary": grpc.stream_unary_rpc_method_handler(self._stream_unary),
            "stream_stream": grpc.stream_stream_rpc_method_handler(self._stream_stream),
        }
        handlers = [grpc.method_handlers_generic_handler(name, methods) for name in SERVICES]
        self._server = grpc.server(ThreadPoolExecutor(threads), handlers)
        address = f"{host}:{port}"
        if credentials is None:
            port = self._server.add_insecure_port(address)
        else:
            port = self._server.add_secure_port(address, credentials)
        self.port, self.target = port, f"{host}:{port}"

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *error):
        self._server.stop(None).wait()

    def _unary_unary(self, request, context):
        return self._stream_unary(iter([request]), context)

    def _unary_stream(self, request, context):
        return self._stream_stream(iter([request]), context)

    def _stream_unary(self, requests, context):
        return b"".join(self._stream_stream(requests, context))

    def _stream_stream(self, requests, context):
        asked = next(requests).split()[0].decode()
        behaviour = self.behaviour or asked
        if behaviour not in ("hurry", "break", "choke"):
            list(requests)
        call = Handled(context)
        self.calls.append(call)
        self.during()
        context.set_trailing_metadata(self.trailers)
        if status := STATUSES.get(behaviour) or StatusCode.__members__.get(behaviour):
            context.abort(status, self.details)
        if behaviour in ("hang", "choke"):
            call.ended.wait()
        yield MARKER.encode()
        if behaviour == "break":
            context.abort(StatusCode.DATA_LOSS, MARKER)
        if behaviour == "stall":
            call.resume.wait()
        while behaviour == "flood" and not call.ended.is_set():
            yield bytes(100_000)
        yield b"last"


class Handled:
    """One call, as the server saw it."""

    def __init__(self, context):
        self.metadata = dict(context.invocation_metadata())
        self.time_remaining = context.time_remaining()
        self.ended, self.resume = threading.Event(), threading.Event()
        if not context.add_callback(self._end):
            self._end()

    def _end(self):
        self.ended.set()
        self.resume.set()
