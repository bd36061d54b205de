"""A gRPC server in a process of its own, so that it can be killed and its CPU is not counted."""

import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc

ECHO, REPEAT, JOIN = "/bench.Echo/Echo", "/bench.Echo/Repeat", "/bench.Echo/Join"


@contextmanager
def running_server(port: int = 0) -> Iterator[int]:
    """Gives the port once it listens, and kills the process at the end."""
    command = [sys.executable, __file__, str(port)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield int(process.stdout.readline())
        finally:
            process.kill()


def main() -> None:
    methods = {
        "Echo": grpc.unary_unary_rpc_method_handler(lambda request, _: request),
        "Repeat": grpc.unary_stream_rpc_method_handler(lambda times, _: iter([b"x"] * int(times))),
        "Join": grpc.stream_unary_rpc_method_handler(lambda requests, _: b"".join(requests)),
    }
    handler = grpc.method_handlers_generic_handler("bench.Echo", methods)
    server = grpc.server(ThreadPoolExecutor(2), [handler])
    port = server.add_insecure_port(f"127.0.0.1:{sys.argv[1]}")
    server.start()
    print(port, flush=True)
    sys.stdin.read()  # Ends if the parent dies.
    server.stop(None)


if __name__ == "__main__":
    main()
