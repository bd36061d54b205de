import argparse
import logging

from benchmarks.protection import harm, limits, live, overload, plot
from benchmarks.protection.scenarios import cases_at

PARTS = ("harm", "limits", "overload", "live")

parser = argparse.ArgumentParser(description="How well the defaults protect, beside the peers'.")
parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
parser.add_argument("--seed", type=int, default=1000, help="the defaults were tuned on 0 to 59")
parser.add_argument("--rates", type=float, nargs="+", default=(1, 20, 200), help="calls a second")
parser.add_argument("--plot", metavar="FILE", help="only draw one outage, into this file")
arguments = parser.parse_args()
if unknown := set(arguments.parts) - set(PARTS):
    parser.error(f"there is no part {unknown.pop()!r}; give any of {', '.join(PARTS)}")

logging.disable(logging.WARNING)
if arguments.plot:
    plot.draw(arguments.plot, arguments.seed)
    raise SystemExit
reports = {
    "harm": lambda seed: harm.report(seed, cases_at(arguments.rates)),
    "limits": limits.report,
    "overload": overload.report,
    "live": live.report,
}
for part in arguments.parts or PARTS:
    reports[part](arguments.seed)
