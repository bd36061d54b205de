"""What local control and the shared Prometheus port cost, with four workers.

python -m benchmarks.control
"""

import os
import tempfile
import time
from contextlib import ExitStack

import httpx

from benchmarks.table import print_table
from tests.control.program import Program
from tests.support import free_port
from tripwatch.control.local import LocalService

WORKERS = 4
WATCHED = 10


def best_of(rounds, action):
    def timed():
        began = time.perf_counter()
        action()
        return time.perf_counter() - began

    return min(timed() for _ in range(rounds))


def measure(breakers):
    port = free_port()
    code = f"""
        setup_telemetry("shop{breakers}", prometheus_port={port})
        many = [make(f"b{{n}}") for n in range({breakers})]
        for each in many:
            call(each)
    """
    with ExitStack() as stack:
        workers = [stack.enter_context(Program(code)) for _ in range(WORKERS)]
        url, pages = f"http://127.0.0.1:{port}/metrics", []
        scrape = best_of(3, lambda: pages.append(httpx.get(url, trust_env=False, timeout=60).text))
        late = sum(line.endswith(" 0") for line in pages[-1].splitlines() if "_up{" in line)
        status = best_of(4, LocalService(f"shop{breakers}").circuits)
        # One call in each second makes the worker save as often as it ever does.
        cpu = workers[0].do(f"""
            began = time.process_time()
            for _ in range({WATCHED}):
                call(many[0]), time.sleep(1)
            result = (time.process_time() - began) / {WATCHED}
        """)
    samples = pages[-1].count("\n")
    return breakers, samples, scrape, late, status * 1000, f"{cpu:.1%}"


if __name__ == "__main__":
    header = "breakers", "lines", "scrape, s", "late workers", "status, ms", "CPU between scrapes"
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TRIPWATCH_RUN_DIR"] = folder
        print_table("Four workers on one port", header, map(measure, (10, 200, 2000)))
