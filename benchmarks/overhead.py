"""CPU time for one call through tripwatch, as a ratio to a peer doing the same job."""

import itertools
import time
from contextlib import suppress

import interlock
import pybreaker
from interlock.integrations.otel import OTelEventListener
from opentelemetry import trace

from benchmarks import sdk
from benchmarks.table import print_table
from benchmarks.timing import cpu_times, repeat
from tripwatch import CircuitBreaker, CircuitOpenError, Telemetry


def work():
    return None


def broken():
    raise ConnectionError


def by_hand(telemetry):
    """pybreaker with the span, histogram, counter and log call that a careful user would add."""
    guarded = pybreaker.CircuitBreaker()(work)
    tracer = telemetry.tracer_provider.get_tracer("by_hand")
    meter = telemetry.meter_provider.get_meter("by_hand")
    durations, calls = meter.create_histogram("duration"), meter.create_counter("calls")
    labels = {"name": "peer", "outcome": "success"}

    def call():
        with tracer.start_as_current_span("call peer", attributes=labels):
            started = time.monotonic()
            result = guarded()
            durations.record(time.monotonic() - started, labels)
            calls.add(1, labels)
            telemetry.logger.debug("call", **labels)
            return result

    return call


def under_parent(operation, sampled):
    flags = trace.TraceFlags(trace.TraceFlags.SAMPLED if sampled else trace.TraceFlags.DEFAULT)
    parent = trace.NonRecordingSpan(trace.SpanContext(1, 1, False, flags))

    def batch(times):
        with trace.use_span(parent):
            repeat(operation)(times)

    return batch


def rejections(breaker, rejection):
    for _ in range(20):
        with suppress(ConnectionError, rejection):
            breaker(broken)()
    guarded = breaker(work)

    def batch(times):
        for _ in range(times):
            try:
                guarded()
            except rejection:
                continue
            raise AssertionError("the circuit is not open")

    return batch


def rows():
    """Each row: what is measured, ours, the peers, the ratio to reach, the goal."""
    yield (
        "telemetry=None",
        repeat(CircuitBreaker("bare", telemetry=None)(work)),
        {"pybreaker": repeat(pybreaker.CircuitBreaker()(work))},
        (0.8, 0.5),
    )
    yield (
        "defaults, no SDK",
        repeat(CircuitBreaker("defaults")(work)),
        {"interlock-cb": repeat(interlock.CircuitBreaker(name="peer")(work))},
        (0.4, 0.2),
    )
    slow_clock = itertools.count(0.0, 0.05).__next__
    yield (
        "the same, at a few calls a second",
        repeat(CircuitBreaker("sparse", clock=slow_clock)(work)),
        {"interlock-cb": repeat(interlock.CircuitBreaker(name="peer")(work))},
        (0.4, 0.2),
    )
    yield (
        "slow_after, no SDK",
        repeat(CircuitBreaker("slow", slow_after=2)(work)),
        {"interlock-cb": repeat(interlock.CircuitBreaker(name="peer")(work))},
        (0.5, 0.25),
    )
    meters, _ = sdk.meter_provider()
    listener = OTelEventListener(meters.get_meter("peer"))
    peer = interlock.CircuitBreaker(name="peer", listener=listener)
    yield (
        "metrics SDK only",
        repeat(CircuitBreaker("metrics", telemetry=Telemetry(meter_provider=meters))(work)),
        {"interlock-cb with its listener": repeat(peer(work))},
        (0.7, 0.55),
    )
    telemetry = sdk.all_signals()
    for label, sampled, targets in (
        ("all signals, parent not sampled", False, (0.35, 0.28)),
        ("all signals, sampled", True, (0.78, 0.68)),
    ):
        yield (
            label,
            under_parent(CircuitBreaker("all", telemetry=telemetry)(work), sampled),
            {"by hand": under_parent(by_hand(telemetry), sampled)},
            targets,
        )
    yield (
        "a rejection, no SDK",
        rejections(CircuitBreaker("open", open_for=3600), CircuitOpenError),
        {
            "pybreaker": rejections(pybreaker.CircuitBreaker(), pybreaker.CircuitBreakerError),
            "interlock-cb": rejections(
                interlock.CircuitBreaker(name="open"), interlock.CircuitOpenError
            ),
        },
        (1.0, 0.5),
    )


def main():
    sdk.configure_logging()
    table = []
    for label, ours, peers, targets in rows():
        costs = cpu_times({"ours": ours, **peers}, times=2_000, rounds=31)
        peer = min(peers, key=costs.get)
        ratio = costs["ours"] / costs[peer]
        table.append((label, costs["ours"], peer, costs[peer], ratio, *targets))
    header = ("tripwatch with", "µs", "against", "µs", "ratio", "must reach", "goal")
    print_table("Overhead: CPU time for one call of a decorated function", header, table)


if __name__ == "__main__":
    main()
