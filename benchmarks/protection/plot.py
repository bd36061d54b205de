"""One dependency that half works, is overloaded, fails and hangs, under three breakers."""

import random
from collections import Counter

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.protection.contenders import Throttling, classic, ours
from benchmarks.protection.overload import TokenBucket
from benchmarks.protection.scenarios import Spell, arrivals, down, fate
from benchmarks.protection.simulation import Simulation

RATE = 100
WELL, QUOTA = Spell(15), Spell(25)
STORY = [
    ("", Spell(8)),
    ("35% fail", Spell(25, errors=0.35)),
    ("", WELL),
    ("serves a third", QUOTA),
    ("", WELL),
    ("all fail", down(20)),
    ("", WELL),
    ("calls hang", down(15, fails_after=30.0)),
    ("", Spell(25)),
]
CONTENDERS = {
    "tripwatch, with no settings": ours(),
    "a classic breaker (5 in a row, wait 2 s)": classic(5, 2),
    "client-side throttling": Throttling,
}
COLOURS = {
    "served": "#8fd0a0",
    "sent, and failed": "#c0392b",
    "rejected, but could have been served": "#f39c12",
    "rejected, and spared a failure": "#dddddd",
}
SERVED, FAILED, LOST, SPARED = COLOURS


def _calls_each_second(contender, seed):
    rng, simulation, calls = random.Random(seed), Simulation(contender, seed), Counter()
    quota, start = TokenBucket(RATE, WELL.latency), 0
    for _, spell in STORY:
        for at in arrivals(RATE, start, start := start + spell.seconds, rng):
            takes, succeeds = fate(spell, rng)
            simulation.run_until(at)
            if (finish := simulation.admit()) is None:
                if spell is QUOTA:  # A call is lost only if its token could not be saved.
                    quota.fill(at)
                    succeeds = quota.tokens >= quota.size
                    quota.tokens -= succeeds
                calls[int(at), LOST if succeeds else SPARED] += 1
                continue
            if spell is QUOTA:
                takes, succeeds = quota.answer(at, takes, rng)
            simulation.send(finish, takes, succeeds)
            calls[int(at), SERVED if succeeds else FAILED] += 1
    return calls


def draw(path, seed):
    seconds = range(sum(spell.seconds for _, spell in STORY))
    figure = Figure(figsize=(9, 5.6), layout="constrained")
    panels = figure.subplots(len(CONTENDERS), sharex=True)
    for panel, (label, contender) in zip(panels, CONTENDERS.items(), strict=True):
        calls, floor = _calls_each_second(contender, seed), [0] * len(seconds)
        totals = [sum(calls[second, kind] for kind in COLOURS) for second in seconds]
        for kind, colour in COLOURS.items():
            heights = [100 * calls[second, kind] / totals[second] for second in seconds]
            panel.bar(seconds, heights, 1, floor, align="edge", color=colour, antialiased=False)
            floor = [low + height for low, height in zip(floor, heights, strict=True)]
        failed, lost = (sum(calls[second, kind] for second in seconds) for kind in (FAILED, LOST))
        panel.set_title(f"{label}: {failed:,} failed, {lost:,} lost", loc="left", fontsize=10)
        panel.set(xlim=(0, len(seconds)), ylim=(0, 100), ylabel="% of calls")
    start, middles = 0, {}
    for name, spell in STORY:
        middles[name], start = start + spell.seconds / 2, start + spell.seconds
    del middles[""]
    panels[-1].set_xticks(list(middles.values()), list(middles))
    panels[-1].set_xlabel(f"what the dependency does, over {start} s at {RATE} calls a second")
    legend = [Patch(color=colour, label=kind) for kind, colour in COLOURS.items()]
    figure.legend(handles=legend, loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    figure.savefig(path, dpi=100, metadata={"Software": None})
