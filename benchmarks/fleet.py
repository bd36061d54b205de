"""What sharing through Redis gains and costs, with real processes and a real redis-server.

python -m benchmarks.fleet [spread] [outage] [mishaps] [overhead] [traffic] [memory]
"""

import logging
import random
import statistics
import sys
import time
from collections import Counter
from contextlib import ExitStack
from itertools import product

from benchmarks.table import print_table
from benchmarks.timing import cpu_times, repeat
from tests.fleet.member import members
from tests.redis_server import RedisServer
from tests.support import eventually
from tripwatch import CircuitBreaker
from tripwatch.control.overrides import Override
from tripwatch.fleet import RedisStore
from tripwatch.fleet.service import FleetService

HOSTS = "aabbccdd"
OUTAGE = 60


def first_change(member, name, state, since):
    log = member.ask("read", "log")
    return next((at for at, *what, _, _ in log if what == [name, state] and at > since), None)


def when_each_became(group, name, state, since, pause=0.4):
    time.sleep(pause)  # Asking would take the processor from those being timed.
    return [eventually(lambda each=each: first_change(each, name, state, since)) for each in group]


def spread(redis, rounds=20):
    trips, orders = [], []
    service = FleetService(redis.url, "default")
    with members(redis.url, HOSTS, open_for=600) as group:
        eventually(lambda: [each.processes for each in service.circuits()] == [{"closed": 8}])
        for _ in range(rounds):
            since, voters = time.monotonic(), [group[0], group[2]]
            for voter in voters:
                voter.ask("break_down")
            opened = when_each_became(group, "api", "open", since)
            trips.append(max(opened) - max(opened[0], opened[2]))
            for voter in voters:
                voter.ask("recover")
            since = time.monotonic()
            service.override("api", Override.new("close", 600, "", "benchmark"))
            orders.append(max(when_each_became(group, "api", "closed", since)) - since)
            service.override("api", Override.new("reset", None, "", "benchmark"))
            time.sleep(0.3)
    print_table(
        f"Time to reach all 8 processes, in ms, over {rounds} rounds",
        ["news", "median", "worst"],
        [
            [name, statistics.median(times) * 1e3, max(times) * 1e3]
            for name, times in (("a quorum's trip", trips), ("an override", orders))
        ],
    )


def outcome(group, ends):
    """Calls wasted and seconds to recover, over the outages that ended at `ends`."""
    wasted = Counter(name for member in group for _, name in member.ask("read", "wasted"))
    calls = [wasted[name] for name in ends]
    delays = [
        [at - end for at in when_each_became(group, name, "closed", end, pause=0)]
        for name, end in ends.items()
    ]
    each, last = statistics.mean(map(statistics.mean, delays)), list(map(max, delays))
    return statistics.mean(calls), max(calls), each, statistics.mean(last), max(last)


def outage(redis, circuits=20):
    """Each circuit is a trial of its own, and both kinds of fleet meet the same outages."""
    names = {rate: [f"api{rate}-{number}" for number in range(circuits)] for rate in (100, 20, 2)}
    with members(None, HOSTS, names=()) as alone, members(redis.url, HOSTS, names=()) as shared:
        for member, rate in product(alone + shared, names):
            member.ask("add", names[rate], rate)
        now = time.monotonic()
        ends = {
            rate: {name: now + random.uniform(4, 7) + OUTAGE for name in names[rate]}
            for rate in names
        }
        for member, rate in product(alone + shared, names):
            for name, end in ends[rate].items():
                member.ask("break_down", name, end - OUTAGE, end)
        time.sleep(now + 7 + OUTAGE + 6 - time.monotonic())
        rows = [
            [rate, kind, *outcome(group, ends[rate])]
            for rate in names
            for kind, group in (("unshared", alone), ("fleet", shared))
        ]
    print_table(
        f"A {OUTAGE} s outage with 8 processes and default settings, over {circuits} trials",
        [
            "calls/s a process",
            "breakers",
            "calls sent to it",
            "at worst",
            "a process recovers, s",
            "all recover, s",
            "at worst",
        ],
        rows,
    )


def p99s(breakers, seconds):
    """Each breaker's 99th percentile and worst call, by the wall clock, in microseconds."""
    times, end = [[] for _ in breakers], time.monotonic() + seconds
    while time.monotonic() < end:
        for breaker, took in zip(breakers, times, strict=True):
            for _ in range(200):
                started = time.perf_counter()
                breaker.call(int)
                took.append(time.perf_counter() - started)
    return [(sorted(took)[len(took) * 99 // 100] * 1e6, max(took) * 1e6) for took in times]


def mishaps(redis, rounds=3):
    """A failed call would end the benchmark. Rounds are interleaved, and the median is given."""
    troubles = {
        "healthy": (int, int),
        "emptied": (redis.empty, int),
        "filled with garbage": (redis.fill_with_garbage, int),
        "paused": (redis.pause, redis.resume),
        "killed": (redis.kill, redis.restart),
    }
    results = {name: [] for name in troubles}
    with RedisStore(redis.url, "default") as store:
        breakers = [CircuitBreaker("shared", store=store), CircuitBreaker("alone")]
        for _ in range(rounds):
            for name, (cause, cure) in troubles.items():
                eventually(lambda: store.connected)
                cause()
                results[name].append(p99s(breakers, 3.5))
                cure()
    rows = [
        [
            name,
            statistics.median(shared[0] for shared, _ in samples),
            statistics.median(shared[0] / alone[0] for shared, alone in samples),
            max(shared[1] for shared, _ in samples) / 1e3,
            max(alone[1] for _, alone in samples) / 1e3,
        ]
        for name, samples in results.items()
    ]
    header = ["Redis", "p99, µs", "over p99 with no store", "worst, ms", "worst with no store, ms"]
    print_table("A call while Redis is in trouble", header, rows)


def overhead(redis):
    rows = []
    with RedisStore(redis.url, "default") as store:
        for label, options in (("default", {}), ("telemetry=None", {"telemetry": None})):
            breakers = {
                "alone": CircuitBreaker("alone", **options),
                "shared": CircuitBreaker("shared", store=store, **options),
            }
            batches = {name: repeat(each(int)) for name, each in breakers.items()}
            took = cpu_times(batches, times=20_000, rounds=41)
            rows.append([label, *took.values(), took["shared"] / took["alone"]])
    print_table("A call, in µs of CPU", ["telemetry", "no store", "store", "ratio"], rows)
    rows = [[count, background_cost(redis, count)] for count in (10, 100, 1000)]
    print_table("The store's threads", ["breakers", "CPU ms/s"], rows)


def background_cost(redis, count, seconds=5):
    with RedisStore(redis.url, "default") as store:
        breakers = [CircuitBreaker(f"api{number}", store=store) for number in range(count)]
        for breaker in breakers:
            breaker.call(int)
        time.sleep(1)
        started = time.process_time()
        time.sleep(seconds)
        return (time.process_time() - started) / seconds * 1e3


def totals(redis):
    info = redis.client.info("all")
    return [
        info["cmdstat_evalsha"]["calls"],
        info["total_net_input_bytes"] + info["total_net_output_bytes"],
        info["cmdstat_evalsha"]["usec"],
        (info["used_cpu_sys"] + info["used_cpu_user"]) * 1e6,
    ]


def dependencies(count):
    return [f"dependency-{number}" for number in range(count)]


def traffic(_, seconds=40):
    """The fleets run side by side, for two of the refreshes that a process makes every 20 s."""
    cases = (10, 2, 0), (10, 200, 0), (100, 2, 0), (100, 20, 0), (10, 20, 1), (10, 20, 10)
    with ExitStack() as stack:
        servers = [stack.enter_context(RedisServer()) for _ in cases]
        for redis, (count, rate, broken) in zip(servers, cases, strict=True):
            names = dependencies(count)
            group = stack.enter_context(members(redis.url, HOSTS, names=names, rate=rate))
            for member, name in product(group, names[:broken]):
                member.ask("break_down", name)
        time.sleep(3)
        before = list(map(totals, servers))
        time.sleep(seconds)
        after = list(map(totals, servers))
    rows = []
    for (count, rate, broken), *readings in zip(cases, before, after, strict=True):
        used = [(late - early) / seconds / 8 for early, late in zip(*readings, strict=True)]
        rows.append([count, broken, count * rate, *used])
    header = ["requests/s", "bytes/s", "script µs/s", "Redis CPU µs/s"]
    print_table(
        "Redis traffic for each of 8 processes", ["breakers", "open", "calls/s", *header], rows
    )


def memory(redis, processes=1000):
    """Each process is only the introduction that it would send."""
    client, rows = FleetService(redis.url, "default").client, []
    for count, hosts in product((10, 100), (processes // 4, processes)):
        redis.empty()
        empty, names = redis.client.info("memory")["used_memory"], dependencies(count)
        beat = {"states": dict.fromkeys(names, "closed"), "present": dict.fromkeys(names, True)}
        for number in range(processes):
            process = f"web-{number % hosts}/{number}-a1b2c3"
            client.ask(process=process, introduction=True, **beat)
            redis.client.persist(f"{client.prefix}process:{process}")  # It sends no heartbeat.
        rows.append([count, hosts, (redis.client.info("memory")["used_memory"] - empty) / 1e6])
    print_table(f"Redis's memory for {processes:,} processes", ["breakers", "hosts", "MB"], rows)


if __name__ == "__main__":
    logging.getLogger("tripwatch").setLevel(logging.ERROR)
    parts = {part.__name__: part for part in (spread, outage, mishaps, overhead, traffic, memory)}
    for chosen in sys.argv[1:] or parts:
        with RedisServer() as running:
            parts[chosen](running)
