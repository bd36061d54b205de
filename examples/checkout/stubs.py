"""Stand-ins on loopback for the service's dependencies. Type a name to break or mend that one."""

import json
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc

PORTS = {"stock": 8101, "payments": 8102, "receipts": 8103, "assistant": 8104}
ANSWER = json.dumps({"choices": [{"message": {"role": "assistant", "content": "Thanks"}}]}).encode()


class Stubs(ExitStack):
    def __init__(self, ports=PORTS):
        super().__init__()
        self.down, self.calls, self._counting = set(), Counter(), threading.Lock()
        self.ports = {
            name: self._start_grpc(name, port) if name == "stock" else self._start_http(name, port)
            for name, port in ports.items()
        }

    def _is_up(self, name):
        with self._counting:
            self.calls[name] += 1
        return name not in self.down

    def _start_grpc(self, name, port):
        def get(request, context):
            if not self._is_up(name):
                context.abort(grpc.StatusCode.UNAVAILABLE, "the database is down")
            return b"7 in stock"

        methods = {"Get": grpc.unary_unary_rpc_method_handler(get)}
        service = grpc.method_handlers_generic_handler("shop.Stock", methods)
        server = grpc.server(ThreadPoolExecutor(4), [service])
        port = server.add_insecure_port(f"127.0.0.1:{port}")
        server.start()
        self.callback(server.stop, None)
        return port

    def _start_http(self, name, port):
        is_up = self._is_up

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                self.rfile.read(int(self.headers.get("Content-Length", 0)))
                status, body = (200, ANSWER) if is_up(name) else (503, b"")
                self.send_response_only(status)
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            do_POST = do_GET

        server = self.enter_context(ThreadingHTTPServer(("127.0.0.1", port), Handler))
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        self.callback(server.shutdown)
        return server.server_port


if __name__ == "__main__":
    with Stubs() as stubs:
        print(f"Type a name to break or mend it: {', '.join(PORTS)}", flush=True)
        for line in sys.stdin:
            stubs.down ^= {line.strip()} & PORTS.keys()
            print(f"down: {', '.join(sorted(stubs.down)) or 'none'}", flush=True)
