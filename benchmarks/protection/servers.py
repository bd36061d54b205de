"""A gRPC or HTTP server in a process of its own, which each request tells how to behave.

A request is "well", "fail" (at once) or "quota" (well while the quota lasts).
"""

import asyncio
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import grpc
from aiohttp import web

METHOD = "/bench.Live/Ask"
TAKES, QUOTA = 0.05, 50


class Server:
    def __init__(self, process):
        self._process, self.port = process, int(process.stdout.readline())

    def pause(self):
        self._process.send_signal(signal.SIGSTOP)

    def resume(self):
        self._process.send_signal(signal.SIGCONT)


@contextmanager
def running(protocol):
    command = [sys.executable, __file__, protocol]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield Server(process)
        finally:
            process.kill()


class _Dependency:
    second = used = 0

    async def serves(self, request):
        if request == "quota":
            if (second := int(time.monotonic())) != self.second:
                self.second, self.used = second, 0
            self.used += 1
        if request == "fail" or (request == "quota" and self.used > QUOTA):
            return False
        await asyncio.sleep(TAKES)
        return True


async def _start_grpc(dependency):
    async def ask(request, context):
        if not await dependency.serves(request.decode()):
            await context.abort(grpc.StatusCode.UNAVAILABLE)
        return b""

    methods = {"Ask": grpc.unary_unary_rpc_method_handler(ask)}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("bench.Live", methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    return server, port


async def _start_http(dependency):
    async def ask(request):
        return web.Response(status=200 if await dependency.serves(request.path[1:]) else 503)

    runner = web.ServerRunner(web.Server(ask, access_log=None))
    await runner.setup()
    listener = socket.create_server(("127.0.0.1", 0))
    await web.SockSite(runner, listener, backlog=2048).start()
    return runner, listener.getsockname()[1]


async def _main(protocol):
    _server, port = await {"gRPC": _start_grpc, "HTTP": _start_http}[protocol](_Dependency())
    print(port, flush=True)
    await asyncio.to_thread(sys.stdin.read)  # It ends if the parent dies.


if __name__ == "__main__":
    asyncio.run(_main(sys.argv[1]))
