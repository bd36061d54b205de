"""What one refresh of the dashboard costs Prometheus, with 100 breakers on 20 instances.

Each dashboard is drawn once, to learn its queries. They are then sent again one after another.
Give the paths of other dashboards to measure them side by side with ours.
"""

import argparse
import logging
import statistics
import tempfile
import time
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.grafana import drawing, scenarios

ROUNDS = 5


def cpu_seconds(prometheus: httpx.Client) -> float:
    families = text_string_to_metric_families(prometheus.get("/metrics").text)
    return next(each for each in families if each.name == "process_cpu_seconds").samples[0].value


def refresh(prometheus: httpx.Client, queries: list[dict]) -> tuple[float, float]:
    """The seconds that the queries take, and the CPU seconds that Prometheus spends on them."""
    cpu, began = cpu_seconds(prometheus), time.perf_counter()
    for query in queries:
        prometheus.post(f"/api/v1/{query['path']}", data=query["params"]).raise_for_status()
    return time.perf_counter() - began, cpu_seconds(prometheus) - cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("others", nargs="*", type=Path, metavar="DASHBOARD.json")
    others = parser.parse_args().others
    logging.disable()
    with (
        tempfile.TemporaryDirectory() as folder,
        drawing.viewing(scenarios.large_fleet(durations=True), Path(folder)) as viewer,
        httpx.Client(base_url=viewer.url, trust_env=False, timeout=120) as prometheus,
    ):
        screens = {"as it opens": viewer.draw(), "every row open": viewer.draw("--expand")}
        screens |= {path.name: viewer.draw(dashboard=path.resolve()) for path in others}
        rounds = [
            [refresh(prometheus, screen["queries"]) for screen in screens.values()]
            for _ in range(ROUNDS)
        ]
    print("| dashboard | queries | longest, in characters | seconds | CPU seconds |")
    print("|---|---|---|---|---|")
    for (name, screen), times in zip(screens.items(), zip(*rounds, strict=True), strict=True):
        lengths = [len(query["params"]["query"]) for query in screen["queries"]]
        wall, cpu = map(statistics.median, zip(*times, strict=True))
        print(f"| {name} | {len(lengths)} | {max(lengths)} | {wall:.1f} | {cpu:.1f} |")


if __name__ == "__main__":
    main()
