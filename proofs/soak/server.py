"""The demo's gRPC service as a process that can be killed. Each line of input sets its health."""

import sys
from concurrent.futures import ThreadPoolExecutor

import grpc

from tripwatch.demo.inventory_pb2_grpc import add_InventoryServicer_to_server
from tripwatch.demo.script import Health
from tripwatch.demo.service import Inventory

service, server = Inventory(time_scale=0.2), grpc.server(ThreadPoolExecutor(64))
add_InventoryServicer_to_server(service, server)
server.add_insecure_port(sys.argv[1])
server.start()
for line in sys.stdin:
    service.health = Health[line.strip()]
server.stop(0)
