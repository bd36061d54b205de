"""One more worker of the service, which makes a fixed number of calls and ends."""

import sys
import time
from contextlib import suppress

import tripwatch

NAME, CALLS = "worker", 300

if __name__ == "__main__":
    tripwatch.setup_telemetry("soak", prometheus_port=int(sys.argv[1]), log_level="error")
    breaker = tripwatch.CircuitBreaker(NAME)
    for _ in range(CALLS):
        with suppress(tripwatch.RejectedError):
            breaker.call(time.sleep, 0.1)
