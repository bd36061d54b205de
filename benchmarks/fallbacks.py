"""What a fallback adds to a call: while the circuit is closed, and while it answers."""

import itertools
from functools import partial

from benchmarks.table import print_table
from benchmarks.timing import cpu_times, repeat
from tripwatch import CircuitBreaker, fallback
from tripwatch.fallbacks import Default, LastGood

SHARED = partial(LastGood, shared=True)


def rows(count):
    return [{"sku": f"sku-{n}", "price": n, "tags": ["new"]} for n in range(count)]


def calls(handler, result=1, keys=1):
    """One function whose circuit is closed and one whose circuit is open, both with warm caches."""
    for is_open in (False, True):
        breaker = CircuitBreaker("bench")
        guarded = breaker(lambda key: result)
        if handler is not None:
            guarded = fallback(handler())(guarded)
        for key in range(keys):
            guarded(key)
        if is_open:
            breaker.force_open()
        yield repeat(partial(call, guarded, itertools.cycle(range(keys)), handler is None))


def call(guarded, keys, may_raise):
    try:
        guarded(next(keys))
    except Exception:
        if not may_raise:
            raise


def main():
    cases = {
        "no fallback": calls(None),
        "function": calls(lambda: lambda error, key: 0),
        "Default": calls(lambda: Default(0)),
        "LastGood, a number": calls(SHARED),
        "LastGood, 10 rows": calls(SHARED, rows(10)),
        "LastGood, 100 rows": calls(SHARED, rows(100)),
        "LastGood, 10,000 keys": calls(partial(SHARED, max_size=10_000), keys=10_000),
        "LastGood, 100,000 keys": calls(partial(SHARED, max_size=100_000), keys=100_000),
    }
    states = ("closed", "open")
    batches = {
        f"{name} {state}": batch
        for name, pair in cases.items()
        for state, batch in zip(states, pair, strict=True)
    }
    times = cpu_times(batches, times=1_000, rounds=9)
    print_table(
        "Fallbacks: CPU µs a call, breaker included, no SDK set up",
        ["handler", *states],
        [[name, *(times[f"{name} {state}"] for state in states)] for name in cases],
    )


if __name__ == "__main__":
    main()
