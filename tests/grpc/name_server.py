"""A DNS server on loopback, which gives one IPv4 address for every name."""

import socket
import socketserver
import struct
import threading

HEADER_SIZE, TYPE_A = 12, b"\0\1"


class NameServer(socketserver.UDPServer):
    def __init__(self, address):
        super().__init__(("127.0.0.1", 0), None)
        self.address = address

    def target(self, port):
        """A gRPC target whose name is looked up here, and nowhere else."""
        return f"dns://127.0.0.1:{self.server_address[1]}/shop.test:{port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def finish_request(self, request, client):
        query, connection = request
        question = query[HEADER_SIZE : query.index(b"\0", HEADER_SIZE) + 5]
        answers = []
        if question[-4:-2] == TYPE_A and self.address:
            # The question's name, type A, class IN, no time to live, and four bytes of address.
            answers = [struct.pack("!HHHIH", 0xC00C, 1, 1, 0, 4) + socket.inet_aton(self.address)]
        header = query[:2] + struct.pack("!5H", 0x8180, 1, len(answers), 0, 0)
        connection.sendto(b"".join([header, question, *answers]), client)
