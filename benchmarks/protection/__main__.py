import argparse
import logging

from benchmarks.protection import (
    cold_restart,
    half_working,
    limits,
    live,
    outages,
    overload,
    plot,
    workloads,
)

PARTS = ("outages", "half_working", "overload", "workloads", "limits", "cold_restart", "live")

# None of these rates, latencies or seeds was used in tuning the defaults.
parser = argparse.ArgumentParser(description="How well the defaults protect, beside the peers'.")
parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
parser.add_argument("--seed", type=int, default=100_000, help="tuning used seeds under 70,000")
parser.add_argument("--rates", type=float, nargs="+", default=(1.5, 15, 150), help="calls a second")
parser.add_argument(
    "--latencies",
    type=float,
    nargs="+",
    default=(0.025, 0.8, 12),
    help="median seconds for a good call; outages use the first",
)
parser.add_argument("--plot", metavar="FILE", help="only draw the default rule, into this file")
arguments = parser.parse_args()
if unknown := set(arguments.parts) - set(PARTS):
    parser.error(f"there is no part {unknown.pop()!r}; give any of {', '.join(PARTS)}")

logging.disable(logging.WARNING)
seed, rates, latencies = arguments.seed, arguments.rates, arguments.latencies
if arguments.plot:
    plot.draw(arguments.plot, seed)
    raise SystemExit
reports = {
    "outages": lambda: outages.report(seed, rates, latencies[0]),
    "half_working": lambda: half_working.report(seed, rates, latencies),
    "overload": lambda: overload.report(seed, rates, latencies),
    "workloads": lambda: workloads.report(seed),
    "limits": lambda: limits.report(seed),
    "cold_restart": lambda: cold_restart.report(seed),
    "live": lambda: live.report(seed),
}
for part in arguments.parts or PARTS:
    reports[part]()
