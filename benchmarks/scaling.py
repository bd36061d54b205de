"""Whether cost stays flat as windows, calls in flight, breakers, threads and traffic grow."""

import gc
import itertools
import logging
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import interlock

from benchmarks import sdk
from benchmarks.overhead import broken, work
from benchmarks.table import print_table
from benchmarks.timing import cpu_times, repeat
from tripwatch import BreakerGroup, CircuitBreaker, FailureRate, RejectedError, Telemetry

SIZES = (100, 1_000, 10_000)


def with_window(**window):
    guarded = CircuitBreaker("window", trip=FailureRate(0.5, **window))(work)
    repeat(guarded)(20_000)
    return repeat(guarded)


def with_calls_in_flight(count, max_concurrent=10**6, shadow=False):
    breaker = CircuitBreaker("busy", slow_after=3600, max_concurrent=max_concurrent, shadow=shadow)
    permits = [breaker.admit() for _ in range(count)]
    return repeat(lambda held=permits: breaker.call(work))


def in_turn(make):
    """Past a few hundred, each call finds its breaker gone from the processor's cache."""

    def among(count):
        turns = itertools.cycle([make(name=f"many-{number}")(work) for number in range(count)])
        return repeat(lambda: next(turns)())

    return among


def beside_others_row():
    """The others exist for the whole process, so these sizes cannot be interleaved."""
    batch, others, costs = repeat(CircuitBreaker("one")(work)), [], []
    for size in SIZES:
        others += [CircuitBreaker(f"other-{number}") for number in range(len(others), size)]
        costs.append(cpu_times({"one": batch})["one"])
    return "other breakers", *costs


def with_new_keys(size):
    group, keys = BreakerGroup("hosts", max_size=size), itertools.count()
    batch = repeat(lambda: group[next(keys)].call(work))
    batch(size)
    return batch


def sizes_row(label, make, times=2_000):
    return label, *cpu_times({size: make(size) for size in SIZES}, times=times).values()


def collection_row():
    costs = []
    for count in (10, 100, 300):
        provider, reader = sdk.meter_provider()
        telemetry = Telemetry(meter_provider=provider)
        breakers = [CircuitBreaker(f"b{number}", telemetry=telemetry) for number in range(count)]
        cost = cpu_times({"collect": repeat(reader.get_metrics_data)}, times=1, rounds=7)
        costs.append(cost["collect"] / len(breakers))
    return costs


def threads_row(threads, calls=400_000):
    breaker = CircuitBreaker("threads")
    started = time.process_time()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(repeat(breaker(work)), [calls // threads] * threads))
    cost = (time.process_time() - started) / calls * 1e6
    return threads, cost, calls, breaker.snapshot().calls["success"]


def memory_rows():
    """Mostly successes, with outages that trip the circuit."""
    breaker = CircuitBreaker("memory", slow_after=1, open_for=0.001)
    good, bad, made = breaker(work), breaker(broken), 0
    for mark in (100_000, 1_000_000, 10_000_000):
        for number in range(made, mark):
            with suppress(ConnectionError, RejectedError):
                bad() if number % 10_000 < 20 else good()
        made = mark
        gc.collect()
        yield sum(breaker.snapshot().calls.values()), sys.getallocatedblocks()


def bytes_for_each_breaker(count=1_000):
    tracemalloc.start()
    breakers = [CircuitBreaker(f"sized-{number}") for number in range(count)]
    for breaker in breakers:
        breaker.call(work)
    size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return size // count


def main():
    logging.disable(logging.WARNING)
    size = bytes_for_each_breaker()
    print_table(
        "µs for each call, as things grow",
        ("what grows", *(f"{size:,}" for size in SIZES)),
        [
            sizes_row("window, calls", lambda size: with_window(last=size)),
            sizes_row("window, seconds", lambda size: with_window(within=size)),
            sizes_row("calls in flight", with_calls_in_flight),
            sizes_row(
                "the same, past a shadow limit", lambda size: with_calls_in_flight(size, 10, True)
            ),
            beside_others_row(),
            sizes_row("breakers, all used in turn", in_turn(CircuitBreaker)),
            sizes_row("the same, with interlock-cb", in_turn(interlock.CircuitBreaker)),
            sizes_row("a full group, with a new key each call", with_new_keys, times=200),
        ],
    )
    header = ("10 breakers", "100 breakers", "300 breakers")
    print_table("A metric collection: µs for each breaker", header, [collection_row()])
    header = ("threads", "µs for each call", "calls made", "calls counted")
    print_table("Threads on one breaker", header, [threads_row(count) for count in (1, 8, 80)])
    header = ("after calls", "blocks allocated in the process")
    print_table(f"Memory (a default breaker takes {size:,} bytes)", header, list(memory_rows()))


if __name__ == "__main__":
    main()
