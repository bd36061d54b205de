"""How soon the manual's streaming chat gives its first text when the first provider is down."""

import statistics
from collections.abc import Callable, Iterator
from time import perf_counter

from benchmarks.table import print_table
from tests.http.providers import MESSAGES, recipes, refuses

CALLS = 300


def first_text_after(answer: Callable[[], Iterator[str]]) -> float:
    started = perf_counter()
    pieces = answer()
    next(pieces)
    took = perf_counter() - started
    list(pieces)
    return took * 1000


def main() -> None:
    direct, tried, rejected = times = [], [], []
    with recipes() as page:
        list(page.ask_second(None, MESSAGES))  # An SDK's first call loads much of it.
        list(page.chat(MESSAGES))
        page.first_server.answer = refuses(503)
        for _ in range(CALLS):
            direct.append(first_text_after(lambda: page.ask_second(None, MESSAGES)))
            requests = len(page.first_server.peers)
            took = first_text_after(lambda: page.chat(MESSAGES))
            (rejected if len(page.first_server.peers) == requests else tried).append(took)
    cases = (
        "the second provider, called directly",
        "failover after a 503 from the first",
        "failover while the circuit is open",
    )
    print_table(
        "LLM failover: wall-clock time to the first text, with real SDKs and servers on loopback",
        ["case", "calls", "median, ms", "slowest, ms"],
        [
            [case, len(each), statistics.median(each), max(each)]
            for case, each in zip(cases, times, strict=True)
        ],
    )


if __name__ == "__main__":
    main()
