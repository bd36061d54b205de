"""Every state that the real machine can reach: `python -m proofs.explore`.

The search is breadth-first and has no limit on depth, so a fault comes with its shortest story.
"""

import argparse
import io
import pickle
import sys
from collections import deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, get_args

from benchmarks.table import print_table
from proofs.scripted import ScriptedAdaptive
from proofs.world import TICK, Caller, Scenario, Step, Violation, World
from tripwatch.core.backoff import Backoff
from tripwatch.core.latency import LatencyAverage
from tripwatch.core.machine import Machine
from tripwatch.core.phases import CallRecord, Outage, Phase
from tripwatch.core.policy import Policy
from tripwatch.core.rules import NetFailures
from tripwatch.core.states import State

PLAIN = Policy(
    trip=NetFailures(2),
    open_for=TICK,
    probes=1,
    probe_timeout=TICK,
    slow_after=None,
    ramp_up=None,
    shadow=False,
)


def scenario(name: str, callers: int, *changes: dict[str, Any]) -> Scenario:
    return Scenario(name, callers, tuple(replace(PLAIN, **change) for change in changes))


def scenarios(callers: int) -> list[Scenario]:
    """Costly features get a caller fewer. Probes hang past their cap at 2 * probes + 1 callers."""
    # Overdue after two ticks, when its slot has already expired; and after one, before that.
    slow, slower = {"slow_after": TICK / 2, "probe_timeout": 2 * TICK}, {"slow_after": TICK}
    backoff = Backoff(TICK, factor=2, limit=2 * TICK, jitter=0)
    default = {"trip": ScriptedAdaptive(), "open_for": None, "probes": None}
    fewer = callers - 1
    return [
        scenario("the defaults", fewer, default),
        scenario("the defaults, reconfigured", fewer - 1, default, default | slower, {}),
        scenario("one probe", callers, {}),
        scenario("two probes", callers, {"probes": 2}),
        scenario("overdue before the slot expires", fewer, slow | {"probes": 2}),
        scenario("overdue after the slot expires", fewer, slower),
        scenario("backoff", fewer, {"open_for": backoff}),
        scenario("ramp, switched on and off", fewer - 1, {"ramp_up": TICK}, {}),
        scenario("reconfigured", fewer, {}, {"probes": 2}, slower | {"trip": NetFailures(1)}),
    ]


@dataclass
class Graph:
    numbers: dict[Hashable, int] = field(default_factory=dict)
    """Each state's fingerprint, numbered as found."""
    successors: list[list[int]] = field(default_factory=list)
    """Where each of a state's steps leads."""
    longest_recovery: int = 0


def _save(world: World, shared: list[object]) -> bytes:
    """Pickling is the quickest deep copy. What never changes is `shared` and not copied."""
    places = {id(each): place for place, each in enumerate(shared)}
    pickler = pickle.Pickler(file := io.BytesIO())
    pickler.persistent_id = lambda value: places.get(id(value))  # type: ignore[method-assign]
    pickler.dump(world)
    return file.getvalue()


def _load(saved: bytes, shared: list[object]) -> Any:
    unpickler = pickle.Unpickler(io.BytesIO(saved))
    unpickler.persistent_load = shared.__getitem__  # type: ignore[method-assign]
    return unpickler.load()


def explore(scenario: Scenario) -> Graph:
    """Raises `Violation`, with the steps that lead to it."""
    start = World(scenario.policies[0])
    graph = Graph({start.fingerprint(): 0})
    classes = (*get_args(Phase), World, Caller, CallRecord, Machine, LatencyAverage, Outage)
    shared = [*scenario.policies, *State, *classes]
    queue: deque[tuple[bytes, tuple[Step, ...]]] = deque([(_save(start, shared), ())])
    while queue:
        saved, path = queue.popleft()
        story, successors = path, []
        try:
            world = _load(saved, shared)
            steps = world.steps(scenario)
            graph.longest_recovery = max(graph.longest_recovery, world.recover())
            for step in steps:
                world, story = _load(saved, shared), (*path, step)
                world.take(step)
                known = len(graph.numbers)
                successors.append(graph.numbers.setdefault(world.fingerprint(), known))
                if successors[-1] == known:
                    queue.append((_save(world, shared), story))
        except Violation as broken:
            told = ", ".join(" ".join(map(str, step)) for step in story)
            raise Violation(f"It is not true that {broken}, after: {told}") from None
        graph.successors.append(successors)
    return graph


def rows(callers: int) -> Iterator[tuple[str, int, int, int, int]]:
    for each in scenarios(callers):
        print(f"Exploring: {each.name}", file=sys.stderr)
        graph = explore(each)
        steps = sum(map(len, graph.successors))
        yield each.name, each.callers, len(graph.numbers), steps, graph.longest_recovery


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--callers", type=int, choices=range(3, 9), default=5)
    try:
        found = list(rows(parser.parse_args().callers))
    except Violation as broken:
        sys.exit(str(broken))
    _, callers, states, steps, ticks = zip(*found, strict=True)
    print_table(
        "Every invariant holds in every state",
        ["scenario", "callers", "states", "transitions", "most ticks to recover"],
        [*found, ("all", max(callers), sum(states), sum(steps), max(ticks))],
    )


if __name__ == "__main__":
    main()
