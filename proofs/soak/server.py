"""The demo's gRPC service as a process that can be killed. Each line of input sets its health."""

import sys

from tripwatch.demo.script import Health
from tripwatch.demo.service import Inventory

service = Inventory(time_scale=0.2)
with service.serving(sys.argv[1]):
    for line in sys.stdin:
        service.health = Health[line.strip()]
