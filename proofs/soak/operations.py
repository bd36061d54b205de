"""What goes on around the service: workers come and go, Prometheus scrapes, an operator steers."""

import subprocess
import sys
from collections import Counter
from http.client import HTTPConnection

from prometheus_client.parser import text_string_to_metric_families

from proofs.soak import worker


class Operations:
    def __init__(self, port, ledger):
        self._port, self._ledger = port, ledger
        self.scraped = Counter()

    def replace_workers(self, stopping):
        command = [sys.executable, "-m", worker.__name__, str(self._port)]
        while not stopping.is_set():
            self._ledger.count("bad workers" if subprocess.call(command) else "workers")

    def keep_scraping(self, stopping):
        while not stopping.wait(5):
            self.scrape()

    def scrape(self):
        """Note each breaker's total of calls over all workers, and whether one has fallen."""
        connection = HTTPConnection("127.0.0.1", self._port, timeout=20)
        connection.request("GET", "/metrics")
        lines = connection.getresponse().read().decode().splitlines()
        connection.close()
        calls = (line for line in lines if line.startswith("circuit_breaker_calls_total"))
        totals = Counter()
        for family in text_string_to_metric_families("\n".join(calls)):
            for sample in family.samples:
                totals[sample.labels["circuit_breaker_name"]] += sample.value
        self._ledger.count("bad scrapes" if self.scraped - totals else "scrapes")
        self.scraped = totals

    def steer(self, breakers, rng, stopping):
        """Each override must be in force when its command returns."""
        while not stopping.wait(rng.uniform(10, 30)):
            breaker = rng.choice(breakers)
            for action in (rng.choice(["open", "close"]), "reset"):
                command = [sys.executable, "-m", "tripwatch", action, breaker.name]
                done = subprocess.run([*command, "--service", "soak"], stdout=subprocess.DEVNULL)
                obeyed = (breaker.snapshot().mode == "forced") == (action != "reset")
                self._ledger.count("commands" if obeyed and not done.returncode else "bad commands")
