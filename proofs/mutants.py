"""Mutation testing of the core: `python -m proofs.mutants`.

mutmut breaks a temporary copy of the core in one small way at a time, and runs the core's unit
tests. This fails if they catch under 95%, if `survivors.toml` does not explain a mutant that they
miss, or if it explains one that is gone.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.table import print_table

ROOT = Path(__file__).parent.parent
ACCOUNTS = Path(__file__).with_name("survivors.toml")
LEAST_KILLED = 0.95
# A mutant that loops for ever is caught too.
CAUGHT = {"killed", "timeout"}

# The slower proofs are left out, so the unit tests must earn the score alone.
CONFIG = """
[tool.mutmut]
source_paths = ["src"]
only_mutate = ["src/tripwatch/core/*"]
timeout_multiplier = 5.0
pytest_add_cli_args = ["--noconftest", "--assert=plain", "--tb=no", "-p", "no:cacheprovider"]
pytest_add_cli_args_test_selection = [
    "tests/core", "--ignore=tests/core/proofs", "--ignore=tests/core/test_gobreaker_traces.py"
]

[tool.pytest.ini_options]
pythonpath = ["."]
"""


class Survivor(NamedTuple):
    """Known by its function and its text, which stay the same as lines move."""

    function: str
    change: str


def mutmut(folder: Path, *arguments: str) -> str:
    done = subprocess.run(
        [sys.executable, "-m", "mutmut", *arguments],
        cwd=folder,
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        sys.exit(f"mutmut {arguments[0]} failed:\n{done.stdout[-4000:]}{done.stderr[-4000:]}")
    return done.stdout


def run_mutants(folder: Path, jobs: int) -> dict[str, str]:
    """Each mutant's name, with what became of it."""
    for part in ("src", "tests/core"):
        shutil.copytree(ROOT / part, folder / part, ignore=shutil.ignore_patterns("__pycache__"))
    (folder / "tests/__init__.py").touch()
    (folder / "pyproject.toml").write_text(CONFIG)
    mutmut(folder, "run", f"--max-children={jobs}")
    lines = mutmut(folder, "results", "--all=true").splitlines()
    return dict(line.strip().split(": ") for line in lines)


def describe(folder: Path, mutant: str) -> Survivor:
    # A name reads like tripwatch.core.ramp.xǁRampǁshare__mutmut_3 or ...checks.x_name__mutmut_3.
    module, function = mutant.partition("__mutmut_")[0].split(".")[2:]
    diff = mutmut(folder, "show", mutant).partition("\n@@")[2].splitlines()
    old, new = (" ".join(line[1:].strip() for line in diff if line[:1] == sign) for sign in "-+")
    return Survivor(f"{module}.{function[2:].replace('ǁ', '.')}", f"{old}  =>  {new}")


def explained() -> set[Survivor]:
    accounts = tomllib.loads(ACCOUNTS.read_text())["survivors"]
    return {Survivor(*mutant) for account in accounts for mutant in account["mutants"]}


def complaints(survivors: list[Survivor], total: int, known: set[Survivor]) -> list[str]:
    found = [f"Kill or explain: {list(each)}" for each in survivors if each not in known]
    found += [f"No longer survives: {list(each)}" for each in sorted(known - set(survivors))]
    if total - len(survivors) < max(1, LEAST_KILLED * total):
        found.append(f"Fewer than {LEAST_KILLED:.0%} of the mutants were killed.")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1, help="how many cores to use")
    jobs = parser.parse_args().jobs
    print("Testing every mutant of the core. This takes a few minutes.", flush=True)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(jobs) as pool:
        fates = run_mutants(Path(folder), jobs)
        missed = [mutant for mutant, fate in fates.items() if fate not in CAUGHT]
        survivors = list(pool.map(partial(describe, Path(folder)), missed))
    rows = [(fate, n, f"{n / len(fates):.1%}") for fate, n in Counter(fates.values()).most_common()]
    print_table(f"{len(fates):,} mutants of the core", ["fate", "mutants", "share"], rows)
    sys.exit("\n".join(complaints(survivors, len(fates), explained())) or None)


if __name__ == "__main__":
    main()
